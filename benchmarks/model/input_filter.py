"""How often `needs_review` flags out-of-distribution images, and how often it flags real ears.

Images flagged only as unfamiliar are not counted here; see abstention.py.

    python benchmarks/model/input_filter.py DATA IMAGES... [--model DIRECTORY]... [--tuning]

DATA holds benchmark.csv. IMAGES are directories of anything but ears; each file is tested unchanged, and with
a round aperture. References come from folds 0 to 2, and ears from folds 3 and 4 unless --tuning is given.
"""

import argparse
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.monitoring.real_images import (
    HOSPITALS,
    REPORTING_FOLDS,
    TUNING_FOLDS,
    FrozenEncoder,
    RealFrame,
    create_blur_transform,
    encode_jpeg,
    group_frames_by_ear,
    load_real_frames,
    read_frame_bytes,
)
from otoflow.data.synthetic import CAMERAS, PREVALENCE, render_ear_image
from otoflow.images.decode import SUFFIXES, decode_image
from otoflow.model.directory import ModelDirectory
from otoflow.model.inference_output import InferenceOutput
from otoflow.model.input_filter import InputFilter, ReviewReason
from otoflow.model.predictor import Predictor

IMAGE_SIZE = 448
NOISE_DRAW_COUNT = 8


def create_ood_images(directories: Sequence[Path]) -> dict[str, list[bytes]]:
    rng = np.random.default_rng(0)
    radius = np.hypot(*np.mgrid[-1 : 1 : IMAGE_SIZE * 1j, -1 : 1 : IMAGE_SIZE * 1j])[..., None]
    files = sorted(
        file for directory in directories for file in directory.rglob("*") if file.suffix in SUFFIXES
    )
    plain = [decode_image(file.read_bytes(), IMAGE_SIZE) for file in files]
    apertures = ((rng.uniform(0.85, 1) - radius) / rng.choice([0.005, 0.1]) for _ in plain)
    masked = [
        (pixels * aperture.clip(0, 1)).astype(np.uint8)
        for pixels, aperture in zip(plain, apertures, strict=True)
    ]
    return {
        "other": [encode_jpeg(Image.fromarray(pixels)) for pixels in plain],
        "masked": [encode_jpeg(Image.fromarray(pixels)) for pixels in masked],
    }


def generate_ear_images(first_ear: int, ear_count: int) -> list[bytes]:
    rng, cameras = np.random.default_rng(first_ear), list(CAMERAS.values())
    images = []
    for ear in range(first_ear, first_ear + ear_count):
        labels = [label for label, prevalence in PREVALENCE.items() if rng.random() < prevalence]
        images.append(render_ear_image(labels, ear, 0, cameras[ear % 3]))
    return images


def create_input_filters(
    encoder: FrozenEncoder, frames: Sequence[RealFrame], sigma: float
) -> Iterator[tuple[str, list[InputFilter]]]:
    """Yield the name and filters of each kind of model. A private one has a filter for each noise draw."""
    ears = {}
    for site in HOSPITALS:
        site_ears = group_frames_by_ear(frame for frame in frames if frame.site == site)
        ears[site] = [[encoder.run_inference(read_frame_bytes(frame)) for frame in ear] for ear in site_ears]

    def create_filters(sites: dict[str, list[list[InferenceOutput]]], sigma: float = 0) -> list[InputFilter]:
        spec = encoder.spec.replace(synthetic=not set(sites) & set(HOSPITALS))
        if not sigma:
            return [InputFilter(spec, encoder.create_reference(sites))]
        return [
            InputFilter(spec, encoder.create_reference(sites, sigma, seed, signature_version=2))
            for seed in range(NOISE_DRAW_COUNT)
        ]

    yield "both hospitals", create_filters(ears)
    yield "both, private", create_filters(ears, sigma)
    yield "both, private, 8 times the noise", create_filters(ears, 8 * sigma)
    for site, training_ears in ears.items():
        yield site, create_filters({site: training_ears})
        yield f"{site}, 10 ears", create_filters({site: training_ears[:: len(training_ears) // 10][:10]})
        yield f"{site}, private", create_filters({site: training_ears}, sigma)
    synthetic_ears = [[encoder.run_inference(image)] for image in generate_ear_images(0, 240)]
    yield "generated", create_filters({"generated": synthetic_ears})
    yield (
        "generated, private",
        create_filters({name: synthetic_ears[index::3] for index, name in enumerate(CAMERAS)}, sigma),
    )


def print_row(
    name: str, input_filters: Sequence[InputFilter], output_sets: Iterable[list[InferenceOutput]]
) -> None:
    cells = []
    for outputs in output_sets:
        percentages = [
            100
            * np.mean(
                [
                    input_filter.find_review_reason(output) not in (None, ReviewReason.UNFAMILIAR)
                    for output in outputs
                ]
            )
            for input_filter in input_filters
        ]
        spread = (
            f" ({min(percentages):.0f}–{max(percentages):.0f})"
            if max(percentages) - min(percentages) > 1
            else ""
        )
        cells.append(f"{np.mean(percentages):.1f}{spread}")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("images", type=Path, nargs="+")
    parser.add_argument(
        "--model", type=Path, action="append", default=[], help="also test this model directory"
    )
    parser.add_argument("--sigma", type=float, default=2.7, help="the noise on a private site's sum")
    parser.add_argument("--tuning", action="store_true")
    arguments = parser.parse_args()

    frames = load_real_frames(arguments.data)
    test_frames = [
        frame for frame in frames if frame.fold in (TUNING_FOLDS if arguments.tuning else REPORTING_FOLDS)
    ]
    image_sets = create_ood_images(arguments.images)
    image_sets |= {
        f"blur {radius}": [
            read_frame_bytes(frame, create_blur_transform(radius)) for frame in test_frames[::6]
        ]
        for radius in (5, 8)
    }
    image_sets |= {
        site: [read_frame_bytes(frame) for frame in test_frames if frame.site == site] for site in HOSPITALS
    }
    image_sets["generated"] = generate_ear_images(1000, 150)
    headings = [f"{name} ({len(images)})" for name, images in image_sets.items()]
    print(f"| Percent flagged | {' | '.join(headings)} |")
    print("|---" * (1 + len(image_sets)) + "|")

    encoder = FrozenEncoder()
    outputs = {name: list(map(encoder.run_inference, images)) for name, images in image_sets.items()}
    for name, input_filters in create_input_filters(
        encoder, [frame for frame in frames if frame.fold in TUNING_FOLDS], arguments.sigma
    ):
        print_row(name, input_filters, outputs.values())
    for directory in arguments.model:
        predictor = Predictor(ModelDirectory.open(directory))
        model_outputs = (
            [predictor.run_inference(predictor.decode_image(image)) for image in images]
            for images in image_sets.values()
        )
        print_row(directory.name, [predictor.input_filter], model_outputs)

    uncached_outputs = [
        InferenceOutput(output.pixels, output.logits, output.embedding) for output in outputs["chile"]
    ]
    start_time = time.process_time()
    for output in uncached_outputs:
        input_filters[0].find_review_reason(output)
    milliseconds = (time.process_time() - start_time) / len(uncached_outputs) * 1e3
    print(f"\nThe check takes {milliseconds:.2f} ms an image.")


if __name__ == "__main__":
    main()
