"""How soon drift is detected on real images, and how often it is reported where there is none.

    python benchmarks/monitoring/drift.py DATA [--tuning]

DATA holds benchmark.csv. Each of folds 3 and 4 is held out in turn (0 to 2 with --tuning), the reference
comes from the other ears, and the held-out ears are the traffic. Findings come from a logistic head on
the same features. Traffic arrives "by ear", all frames of an ear together, or "shuffled".
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.linear_model import LogisticRegression

from benchmarks.folds import LABELS
from benchmarks.monitoring.real_images import (
    HOSPITALS,
    REPORTING_FOLDS,
    TUNING_FOLDS,
    FrozenEncoder,
    ImageTransform,
    RealFrame,
    create_blur_transform,
    group_frames_by_ear,
    load_real_frames,
    read_frame_bytes,
)
from otoflow.model.inference_output import InferenceOutput
from otoflow.model.summary_features import DriftFeatures
from otoflow.monitoring.drift import DriftDetector
from otoflow.monitoring.window import RecentEarBuffer

STREAM_COUNT = 25
NOISE_DRAW_COUNT = 50
"""Per fold, for a private reference's false alerts. They depend more on the noise than on the stream."""
MAX_STREAM_IMAGES = 200
NOISE_STDDEV = 2.7

EarFeatures = list[list[DriftFeatures]]


def create_color_cast(*gains: float) -> ImageTransform:
    return lambda image: Image.fromarray((np.asarray(image) * gains).clip(0, 255).astype(np.uint8))


IMAGE_TRANSFORMS = {
    "blur of radius 2": create_blur_transform(2),
    "blur of radius 4": create_blur_transform(4),
    "red +15%, blue -15%": create_color_cast(1.15, 1, 0.85),
    "red -20%, blue +20%": create_color_cast(0.8, 1, 1.2),
}


class DriftFold:
    """One held-out fold."""

    def __init__(
        self,
        encoder: FrozenEncoder,
        training_frames: Sequence[RealFrame],
        held_out_frames: Sequence[RealFrame],
    ) -> None:
        self._encoder = encoder
        self._training_frames = training_frames
        self._held_out_frames = held_out_frames
        embeddings = np.array(
            [encoder.run_inference(read_frame_bytes(frame)).embedding for frame in training_frames]
        )
        self._head = LogisticRegression(C=30, tol=1e-3).fit(
            encoder.feature_extractor.compute_direction(embeddings),
            [frame.label for frame in training_frames],
        )
        self._label_columns = [list(self._head.classes_).index(label) for label in LABELS]

    def create_detector(self, sites: Sequence[str], sigma: float, seed: int) -> DriftDetector:
        ears = {site: self._infer_ears(self._training_frames, site) for site in sites}
        return DriftDetector(self._encoder.spec, self._encoder.create_reference(ears, sigma, seed))

    def iterate_private_detectors(self) -> Iterator[DriftDetector]:
        """Yield NOISE_DRAW_COUNT detectors of both hospitals, each with new noise in its reference."""
        ears = {site: self._infer_ears(self._training_frames, site) for site in HOSPITALS}
        sample_reference = self._encoder.create_reference_sampler(ears, signature_version=2)
        for draw in range(NOISE_DRAW_COUNT):
            seed = NOISE_DRAW_COUNT * self._held_out_frames[0].fold + draw
            yield DriftDetector(self._encoder.spec, sample_reference(NOISE_STDDEV, seed))

    def compute_traffic_features(self, site: str, transform: ImageTransform | None = None) -> EarFeatures:
        return [
            list(map(self._encoder.feature_extractor.extract_drift_features, ear))
            for ear in self._infer_ears(self._held_out_frames, site, transform)
        ]

    def _infer_ears(
        self, frames: Sequence[RealFrame], site: str, transform: ImageTransform | None = None
    ) -> list[list[InferenceOutput]]:
        ears = group_frames_by_ear(frame for frame in frames if frame.site == site)
        return [[self._infer_frame(frame, transform) for frame in ear] for ear in ears]

    def _infer_frame(self, frame: RealFrame, transform: ImageTransform | None) -> InferenceOutput:
        output = self._encoder.run_inference(read_frame_bytes(frame, transform))
        scores = self._head.predict_proba(
            self._encoder.feature_extractor.compute_direction(output.embedding)[None]
        )[0]
        return replace(output, logits=scores[self._label_columns] - 0.5)


def shuffle_stream(ears: EarFeatures, order: str, rng: np.random.Generator) -> list[DriftFeatures]:
    frames = [frame for index in rng.permutation(len(ears)) for frame in ears[index]]
    return frames if order == "by ear" else [frames[index] for index in rng.permutation(len(frames))]


def iterate_drift_flags(
    detector: DriftDetector,
    site: str,
    warmup_traffic: Sequence[DriftFeatures],
    traffic: Sequence[DriftFeatures],
) -> Iterator[bool]:
    """Yield whether the site has drifted, after each image of `traffic`."""
    recent = RecentEarBuffer()
    for features in warmup_traffic:
        recent.add_frame(features, 0)
    for features in traffic[:MAX_STREAM_IMAGES]:
        recent.add_frame(features, 0)
        yield detector.assess_window(site, recent.get_window()).status == "drifted"


def measure_detection_delay(
    detector: DriftDetector,
    site: str,
    warmup_traffic: Sequence[DriftFeatures],
    traffic: Sequence[DriftFeatures],
) -> float:
    """Return the number of images of `traffic` until drift is detected, or infinity."""
    return next(
        (
            image_count
            for image_count, drifted in enumerate(
                iterate_drift_flags(detector, site, warmup_traffic, traffic), 1
            )
            if drifted
        ),
        np.inf,
    )


def measure_private_false_alerts(trial: DriftFold, order: str) -> dict[str, list[list[bool]]]:
    """Return each site's drift flags on unchanged traffic, with one stream for each draw of the noise."""
    traffic = {site: trial.compute_traffic_features(site) for site in HOSPITALS}
    rng, flags_by_site = np.random.default_rng(0), defaultdict(list)
    for detector in trial.iterate_private_detectors():
        for site, ears in traffic.items():
            stream = shuffle_stream(ears, order, rng)
            flags_by_site[site].append(list(iterate_drift_flags(detector, site, [], stream)))
    return flags_by_site


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tuning", action="store_true")
    arguments = parser.parse_args()
    frames = [
        frame
        for frame in load_real_frames(arguments.data)
        if frame.fold in TUNING_FOLDS or not arguments.tuning
    ]
    encoder, rng = FrozenEncoder(), np.random.default_rng(0)
    delays: dict[tuple[str, ...], list[float]] = defaultdict(list)
    alarms: dict[tuple[str, ...], list[list[bool]]] = defaultdict(list)

    for fold in TUNING_FOLDS if arguments.tuning else REPORTING_FOLDS:
        trial = DriftFold(
            encoder,
            [frame for frame in frames if frame.fold != fold],
            [frame for frame in frames if frame.fold == fold],
        )
        unchanged = {site: trial.compute_traffic_features(site) for site in HOSPITALS}
        changed = {
            (site, name): trial.compute_traffic_features(site, transform)
            for site in HOSPITALS
            for name, transform in IMAGE_TRANSFORMS.items()
        }
        for order in ("by ear", "shuffled"):
            for site, streams in measure_private_false_alerts(trial, order).items():
                alarms[site, "private", order] += streams
        for kind, sigma in (("exact", 0), ("private", NOISE_STDDEV)):
            for seed in range(5):  # A private reference has new noise for every fifth of the streams.
                if sigma or not seed:
                    shared_detector = trial.create_detector(HOSPITALS, sigma, seed)
                    site_detectors = {site: trial.create_detector([site], sigma, seed) for site in HOSPITALS}
                for site, other_site in (HOSPITALS, HOSPITALS[::-1]) * (STREAM_COUNT // 5):
                    for order in ("by ear", "shuffled"):
                        own_stream, other_stream = (
                            shuffle_stream(unchanged[site], order, rng),
                            shuffle_stream(unchanged[other_site], order, rng),
                        )
                        if not sigma:
                            alarms[site, kind, order].append(
                                list(iterate_drift_flags(shared_detector, site, [], own_stream))
                            )
                        for name, history in (("from the start", []), ("after its own", own_stream)):
                            key = (f"{other_site}'s images, {name}", site, kind)
                            delays[key].append(
                                measure_detection_delay(site_detectors[site], site, history, other_stream)
                            )
                    for name in IMAGE_TRANSFORMS:
                        shifted = shuffle_stream(changed[site, name], "by ear", rng)
                        delays[name, site, kind].append(
                            measure_detection_delay(shared_detector, site, [], shifted)
                        )

    print(
        "| Change | Site | Reference | Detected | Median images | 90% | Most |\n|---|---|---|---|---|---|---|"
    )
    for key, values in sorted(delays.items()):
        quantiles = np.quantile(values, [0.5, 0.9, 1], method="higher")
        cells = [
            *key,
            f"{np.isfinite(values).mean():.0%}",
            *(f"{quantile:.0f}".replace("inf", "never") for quantile in quantiles),
        ]
        print(f"| {' | '.join(cells)} |")
    print("\n| Site | Reference | Order | Windows in alert | Streams ever in alert |\n|---|---|---|---|---|")
    for key, streams in sorted(alarms.items()):
        windows = np.concatenate([flags[19:] for flags in streams])
        alerted_stream_rate = np.mean(list(map(any, streams)))
        print(f"| {' | '.join(key)} | {windows.mean():.2%} of {len(windows)} | {alerted_stream_rate:.0%} |")


if __name__ == "__main__":
    main()
