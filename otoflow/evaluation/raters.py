"""`raters.json`: the model against each rater, beside the raters against each other."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from otoflow.array_types import Floats
from otoflow.data.dataset import Rating, Sample, build_target_matrix
from otoflow.metrics.agreement import Agreement, compute_agreement, compute_rater_agreements
from otoflow.model.spec import ModelSpec
from otoflow.serialization import VersionedDocument

RATERS_FILE = "raters.json"


class RaterAgreements(VersionedDocument):
    """Agreements on the test split, over the labels that the model assesses."""

    FORMAT: ClassVar[str] = "otoflow.raters"
    VERSION: ClassVar[int] = 1

    with_model: tuple[Agreement, ...]
    with_each_other: tuple[Agreement, ...]

    @classmethod
    def from_directory(cls, directory: Path) -> Self | None:
        """Return the agreements stored in `directory`, or None if it has none."""
        return cls.from_file(directory / RATERS_FILE) if (directory / RATERS_FILE).exists() else None


def write_rater_agreements(
    directory: Path, spec: ModelSpec, samples: Sequence[Sample], scores: Floats
) -> None:
    """Write `raters.json` to `directory` if `samples` have several raters. `scores` are [N, L]."""
    predicted = spec.select_findings(scores).astype(np.float32)
    ratings_by_rater: dict[str, dict[int, Rating]] = defaultdict(dict)
    for row, sample in enumerate(samples):
        for rating in sample.ratings:
            ratings_by_rater[rating.rater][row] = rating
    with_model = []
    for rater, ratings_by_row in sorted(ratings_by_rater.items()):
        rater_targets = build_target_matrix(list(ratings_by_row.values()), spec.labels)
        agreement = compute_agreement(
            ("Model", rater), predicted[list(ratings_by_row)], rater_targets, spec.labels
        )
        if agreement:
            with_model.append(agreement)
    if with_model:
        with_each_other = tuple(compute_rater_agreements([sample.ratings for sample in samples], spec.labels))
        document = RaterAgreements(with_model=tuple(with_model), with_each_other=with_each_other)
        (directory / RATERS_FILE).write_bytes(document.to_json())
