"""What field-of-view and colour handling do to real images, and what they cost.

    python benchmarks/images/decoding.py DATA_DIRECTORY MODEL_DIRECTORY [--step N]

MODEL_DIRECTORY is an export. Every N-th image under DATA_DIRECTORY is altered in each way, and compared with
the original. "Uncorrected" is the central square of the frame, with any colour profile ignored.
"""

import argparse
import io
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageDraw, ImageOps

from otoflow.images.colour import get_code_point_profile
from otoflow.images.decode import SUFFIXES, Pixels, decode_image, find_field_of_view
from otoflow.model.directory import ModelDirectory
from otoflow.model.predictor import Predictor

DISPLAY_P3 = get_code_point_profile(12).icc_bytes
TEXT_COLOUR = (90, 255, 255)


def encode_image(image: Image.Image, image_format: str = "JPEG", **options: object) -> bytes:
    file = io.BytesIO()
    image.save(file, image_format, quality=92, **options)
    return file.getvalue()


def reframe_image(
    image: Image.Image, random: np.random.Generator, fraction: float, noise: float = 0
) -> bytes:
    """Place `image` anywhere in a dark 16:9 or 3:4 frame, at `fraction` of the frame's shorter side."""
    short_side = round(min(image.size) / fraction)
    width, height = random.choice([(short_side * 16 // 9, short_side), (short_side, short_side * 4 // 3)])
    frame = Image.new("RGB", (width, height))
    frame.paste(image, tuple(random.integers(0, np.subtract(frame.size, image.size) + 1).tolist()))
    if noise:
        sensor_noise = 12 + noise * random.standard_normal((height, width, 1), np.float32)
        frame = Image.fromarray(np.maximum(np.asarray(frame), sensor_noise).astype(np.uint8))
    return encode_image(frame)


def shrink_image(image: Image.Image, _: np.random.Generator, fraction: float) -> bytes:
    """Keep the frame's size, so that the ear also loses resolution."""
    shrunk = ImageOps.scale(image, fraction, Image.Resampling.LANCZOS)
    frame = Image.new("RGB", image.size)
    frame.paste(shrunk, ((image.width - shrunk.width) // 2, (image.height - shrunk.height) // 2))
    return encode_image(frame)


def convert_to_p3(image: Image.Image, _: np.random.Generator) -> bytes:
    converted = ImageCms.profileToProfile(image, ImageCms.createProfile("sRGB"), io.BytesIO(DISPLAY_P3))
    return encode_image(converted, icc_profile=DISPLAY_P3)


def burn_in_text(image: Image.Image, _: np.random.Generator) -> bytes:
    labelled = image.copy()
    ImageDraw.Draw(labelled).text((4, 4), "ID 1234567\n1961-03-02", TEXT_COLOUR, font_size=image.height // 36)
    return encode_image(labelled)


ALTERATIONS = {
    "Saved again as JPEG (control)": lambda image, _: encode_image(image),
    "Reframed to 40%": partial(reframe_image, fraction=0.4),
    "Reframed to 40%, noisy surround": partial(reframe_image, fraction=0.4, noise=3),
    "Shrunk to 40%, with no frame (control)": lambda image, _: encode_image(
        ImageOps.scale(image, 0.4, Image.Resampling.LANCZOS)
    ),
    "Shrunk to 40% in the same frame": partial(shrink_image, fraction=0.4),
    "Reframed to 70%": partial(reframe_image, fraction=0.7),
    "Saved as Display P3": convert_to_p3,
    "Text in a corner": burn_in_text,
}


def decode_uncorrected(data: bytes, size: int) -> Pixels:
    image = Image.open(io.BytesIO(data))
    factor = next((factor for factor in (8, 4, 2) if min(image.size) >= factor * size), 1)
    image.draft("RGB", (image.width // factor, image.height // factor))
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR))


def measure_cpu_milliseconds(functions: list[Callable[[bytes], object]], files: list[bytes]) -> np.ndarray:
    """Return the time of each function on each file, interleaved, as the median of five passes."""
    seconds = np.zeros((5, len(functions), len(files)))
    for repetition in range(5):
        for file_index, data in enumerate(files):
            for index in np.roll(range(len(functions)), repetition + file_index):
                start = time.thread_time()
                functions[index](data)
                seconds[repetition, index, file_index] = time.thread_time() - start
    return 1000 * np.median(seconds, axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("model_directory", type=Path)
    parser.add_argument("--step", type=int, default=1)
    arguments = parser.parse_args()
    predictor = Predictor(ModelDirectory.open(arguments.model_directory))
    size = predictor.spec.recipe.encoder.image_size
    paths = sorted(path for path in arguments.data_directory.rglob("*") if path.suffix.lower() in SUFFIXES)
    files = [path.read_bytes() for path in paths]

    changed_count = sum(
        not np.array_equal(decode_image(data, size), decode_uncorrected(data, size)) for data in files
    )
    print(f"{changed_count} of {len(files)} unaltered images decode differently with the corrections.")
    files = files[:: arguments.step]
    decoders = [partial(decode_uncorrected, size=size), partial(decode_image, size=size)]
    images = [Image.open(io.BytesIO(data)).convert("RGB") for data in files]
    timed_files = {
        "as they are": files,
        "720x720": [encode_image(ImageOps.fit(image, (720, 720))) for image in images[::2]],
        "4032x3024": [encode_image(ImageOps.fit(image, (4032, 3024))) for image in images[::12]],
    }
    for name, encoded in timed_files.items():
        uncorrected_ms, corrected_ms = measure_cpu_milliseconds(decoders, encoded)
        total_change = corrected_ms.sum() / uncorrected_ms.sum() - 1
        median_change = np.median(corrected_ms / uncorrected_ms) - 1
        print(
            f"Decoding, {name}: {uncorrected_ms.mean():.2f} ms uncorrected, "
            f"{corrected_ms.mean():.2f} ms corrected "
            f"({total_change:+.1%}; median image {median_change:+.1%})."
        )

    def get_top_label(pixels: Pixels) -> int:
        return int(predictor.spec.compute_scores(predictor.run_inference(pixels).logits).argmax())

    expected_labels = np.array([get_top_label(decode_image(data, size)) for data in files])
    print(f"\n| {len(files)} images | Same top label | Uncorrected | Stored cropped |\n|---|---|---|---|")
    for name, alter in ALTERATIONS.items():
        rng = np.random.default_rng(0)
        rows = []
        for image, expected in zip(images, expected_labels, strict=True):
            data = alter(image, rng)
            corrected, uncorrected = decode_image(data, size), decode_uncorrected(data, size)
            is_cropped = find_field_of_view(data, is_exhaustive=True) is not None
            uncorrected_label = get_top_label(uncorrected)
            label = uncorrected_label if np.array_equal(corrected, uncorrected) else get_top_label(corrected)
            rows.append([label == expected, uncorrected_label == expected, is_cropped])
        print(
            f"| {name} | {' | '.join(f'{fraction:.1%}' for fraction in np.mean(rows, axis=0))} |", flush=True
        )


if __name__ == "__main__":
    main()
