"""The time per image of each preset's encoder, against that preset's encoder in release 0.2.0."""

import statistics
import time
from collections.abc import Iterator

from benchmarks.harness import BenchmarkContext, BenchmarkResult
from otoflow.config.recipe import Encoder, Recipe
from otoflow.data.synthetic import render_ear_image
from otoflow.features.extraction import compute_embedding
from otoflow.images.decode import decode_image

PRESETS = {
    "default": (Encoder(backbone="efficientnet_b0", image_size=224), None, 2),
    "accurate": (Encoder(backbone="convnext_tiny", image_size=224), 3, 6),
}
"""For each preset: its encoder in release 0.2.0, and the required and target ratios."""
ROUND_COUNT = 9
IMAGES_PER_ROUND = 4


def measure_rate(encoder: Encoder) -> float:
    """Return the images per CPU second of `encoder`, after one image of warm-up."""
    pixels = decode_image(render_ear_image(["normal"], ear=0), encoder.image_size)
    compute_embedding(encoder, pixels)
    started_at = time.thread_time()
    for _ in range(IMAGES_PER_ROUND):
        compute_embedding(encoder, pixels)
    return IMAGES_PER_ROUND / (time.thread_time() - started_at)


def measure_row(bench: BenchmarkContext) -> Iterator[BenchmarkResult]:
    for preset, (previous_encoder, must, aim) in PRESETS.items():
        encoder = Recipe.load(preset).encoder
        rounds = [(measure_rate(encoder), measure_rate(previous_encoder)) for _ in range(ROUND_COUNT)]
        rate, previous_rate = map(statistics.median, zip(*rounds, strict=True))
        yield BenchmarkResult(
            work=f"The encoder of `{preset}`, on one core",
            unit="images/s",
            measured=rate,
            measured_mb=0,
            must=must,
            aim=aim,
            peer=previous_rate,
            peer_name="the same preset in release 0.2.0",
            note=f"{1000 / rate:.1f} ms an image, against {1000 / previous_rate:.1f} ms",
        )
