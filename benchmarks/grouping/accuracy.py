"""How well ingestion groups the real images, and what its audit finds in them.

    python benchmarks/grouping/accuracy.py DATA

DATA contains `chile/`, `turkey/` and `benchmark.csv`. Ingestion reads only the two directories; the table's
groups are used to score it. Features are cached in $OTOFLOW_HOME, whose data sets are not modified.
"""

import argparse
import io
import tempfile
from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from benchmarks.monitoring.real_images import HOSPITALS, ImageTransform, load_real_frames
from otoflow import settings
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.dataset import LabelledImage, build_target_matrix, get_image_key
from otoflow.grouping import nearest_neighbors, similarity
from otoflow.grouping.descriptors import load_descriptors
from otoflow.grouping.split_registry import SplitRegistry, register_images
from otoflow.images.ood_generator import generate_ood_images
from otoflow.ingestion.audit_checks import audit_samples
from otoflow.ingestion.audit_probes import compute_out_of_fold_scores
from otoflow.ingestion.ingest import IngestionResult, ingest_sources
from otoflow.serialization import compute_sha256
from otoflow.storage.store import Store, open_store

INJECTED_IMAGE_COUNT = 40


def recompress_image(image: Image.Image) -> Image.Image:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=25)
    return Image.open(buffer)


COPY_TRANSFORMS: dict[str, ImageTransform] = {
    "mirrored": ImageOps.mirror,
    "turned 90°": lambda image: image.rotate(90, expand=True),
    "turned 17°": lambda image: image.rotate(17, Image.Resampling.BICUBIC),
    "mirrored and turned 130° on a larger canvas": lambda image: ImageOps.mirror(image).rotate(
        130, expand=True
    ),
    "JPEG quality 25": recompress_image,
    "halved and turned 180°": lambda image: image.reduce(2).rotate(180),
}
DEFECT_TRANSFORMS: dict[str, ImageTransform] = {
    "dark": lambda image: ImageEnhance.Brightness(image).enhance(0.15),
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(image.width / 40)),
}


def count_pairs(names: Sequence[Hashable]) -> int:
    return sum(count * (count - 1) // 2 for count in Counter(names).values())


def score_groups(data: Path, result: IngestionResult) -> None:
    groups_by_path = {
        path: sample.group for sample in result.dataset.samples for path in result.paths[sample.image]
    }
    frames = load_real_frames(data)
    for site in HOSPITALS:
        site_frames = [frame for frame in frames if frame.site == site]
        reference = [frame.group for frame in site_frames]
        inferred = [groups_by_path[str(frame.path)] for frame in site_frames]
        common_count = count_pairs(list(zip(reference, inferred, strict=True)))
        print(
            f"{site}: same-group pair recall {common_count / count_pairs(reference):.1%}, precision "
            f"{common_count / count_pairs(inferred):.1%}; {len(set(inferred))} groups, the largest "
            f"{max(Counter(inferred).values()) / len(inferred):.1%} of the site"
        )
    print("Across the supplied split:", dict(Counter(leak.kind for leak in result.audit.leaks)))
    print("Images with conflicting labels:", len(result.audit.conflicts))
    print(
        "Flagged unmodified:",
        {defect: len(images) for defect, images in result.audit.quality_defects.items()},
    )


def score_leakage(data: Path, store: Store, result: IngestionResult) -> None:
    """Print a linear probe's accuracy on Chile's video frames, for each grouping of the folds."""
    reference_groups = {str(frame.path): frame.group for frame in load_real_frames(data)}
    samples = [sample for sample in result.dataset.samples if sample.source == "chile"]
    features = load_descriptors(store, [sample.image for sample in samples])["ear"]
    target_matrix = build_target_matrix(
        samples, sorted({label for sample in samples for label in sample.present})
    )
    for name, groups in {
        "none": [sample.image for sample in samples],
        "the benchmark's": [reference_groups[result.paths[sample.image][0]] for sample in samples],
        "inferred": [sample.group for sample in samples],
    }.items():
        shuffles = ([compute_sha256(f"{seed}{group}".encode()) for group in groups] for seed in range(10))
        is_correct = [
            compute_out_of_fold_scores(features, target_matrix, keys).argmax(1) == target_matrix.argmax(1)
            for keys in shuffles
        ]
        print(f"Chile's cross-validated accuracy with groups {name}: {np.mean(is_correct):.3f}")


def score_additions(store: Store, result: IngestionResult) -> None:
    """Print how many images are rejected when a tenth are added after the others have their splits."""
    images = [
        LabelledImage(image=sample.image, source=sample.source, present=sample.present)
        for sample in result.dataset.samples
    ]
    saved, later = SplitRegistry.read(store), images[::10]
    SplitRegistry(places={}).save(store)
    register_images(store, [sample for sample in images if sample not in later])
    print(
        f"Of {len(later)} images added later, {len(register_images(store, images)[1])} would join two splits"
    )
    saved.save(store)


def score_index(store: Store, result: IngestionResult) -> None:
    """Print the recall of the inverted file search that large ingestions use, probing 7% of the cells."""
    samples = result.dataset.samples
    table, rows = load_descriptors(store, [sample.image for sample in samples]), np.arange(len(samples))

    def find_links() -> set[tuple[int, int]]:
        first, second, _ = similarity.find_same_ear_pairs(table, [sample.source for sample in samples], rows)[
            0
        ]
        return set(zip(np.minimum(first, second).tolist(), np.maximum(first, second).tolist(), strict=True))

    exact = find_links()
    with patch.multiple(nearest_neighbors, EXACT_UP_TO=0, CELL_SIZE=32, PROBE_COUNT=3):
        print(
            f"Search by cells finds {len(find_links() & exact) / len(exact):.1%} of the exact search's links"
        )


def score_label_errors(store: Store, result: IngestionResult) -> None:
    samples, rng = list(result.dataset.samples), np.random.default_rng(0)
    common = [label for label, count in result.dataset.count_labels().items() if count > 50]
    eligible = [row for row, sample in enumerate(samples) if sample.present and sample.present[0] in common]
    injected = set()
    for row in rng.choice(eligible, INJECTED_IMAGE_COUNT, replace=False):
        wrong = str(rng.choice([label for label in common if label not in samples[row].present]))
        samples[row] = samples[row].replace(present=(wrong,))
        injected.add(samples[row].image)
    audit = audit_samples(store, result.dataset.taxonomy, samples, result.audit.files)
    suspects = [suspect.image for suspect in audit.suspects]
    print(
        f"Label errors: {len(result.audit.suspects)} flagged as they are. Of {INJECTED_IMAGE_COUNT} planted, "
        f"{len(injected & set(suspects))} are among the {len(suspects)} then flagged, and "
        f"{len(injected & set(suspects[:20]))} among the first 20"
    )


def score_injected_images(store: Store, sources: list[str], result: IngestionResult, directory: Path) -> None:
    """Print how transformed copies and defective images in a later source are grouped or flagged."""
    rng, injected = np.random.default_rng(0), {}
    (directory / "Normal").mkdir(parents=True)
    for kind, transform in (COPY_TRANSFORMS | DEFECT_TRANSFORMS).items():
        for row in rng.choice(len(result.dataset.samples), INJECTED_IMAGE_COUNT, replace=False):
            original, path = result.dataset.samples[row], directory / "Normal" / f"{len(injected)}.jpg"
            transform(Image.open(io.BytesIO(store.read(get_image_key(original.image))))).save(
                path, quality=90
            )
            injected[str(path)] = kind, original.image
    for pixels in generate_ood_images(INJECTED_IMAGE_COUNT, 256):
        path = directory / "Normal" / f"{len(injected)}.jpg"
        Image.fromarray(pixels).save(path)
        injected[str(path)] = "not_otoscopic", ""
    second_result = ingest_sources(store, [*sources, str(directory)], Taxonomy.load())
    group = {sample.image: sample.group for sample in second_result.dataset.samples}
    images_by_path = {path: image for image, paths in second_result.paths.items() for path in paths}
    flagged = {image for images in second_result.audit.quality_defects.values() for image in images}
    outcomes: dict[str, Counter[str]] = {}
    for path, (kind, original) in injected.items():
        if path not in images_by_path:
            outcome = "rejected"
        elif kind in COPY_TRANSFORMS:
            outcome = "grouped" if group[images_by_path[path]] == group[original] else "missed"
        else:
            outcome = "flagged" if images_by_path[path] in flagged else "missed"
        outcomes.setdefault(kind, Counter())[outcome] += 1
    for kind, counts in outcomes.items():
        print(f"{kind}: {dict(counts)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as scratch:
        (features := settings.get_home_directory() / "store" / "features").mkdir(parents=True, exist_ok=True)
        Path(scratch, "store").mkdir()
        Path(scratch, "store", "features").symlink_to(features)
        store, sources = open_store(Path(scratch, "store")), [str(data / site) for site in HOSPITALS]
        result = ingest_sources(store, sources, Taxonomy.load())
        score_groups(data, result)
        score_leakage(data, store, result)
        score_additions(store, result)
        score_index(store, result)
        score_label_errors(store, result)
        score_injected_images(store, sources, result, Path(scratch, "planted").resolve())
