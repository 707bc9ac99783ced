"""Agreement between two raters, or a rater and the model, over the cells that both assessed."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

import numpy as np

from otoflow.data.dataset import Rating, Targets, build_target_matrix
from otoflow.errors import OtoflowError
from otoflow.labels.column_roles import NoteCallback
from otoflow.labels.consensus import canonicalize_rater_names, collect_ratings
from otoflow.labels.label_file import read_label_file
from otoflow.labels.name_resolver import Vocabulary
from otoflow.labels.path_matching import normalize_image_name
from otoflow.labels.table_parser import read_table
from otoflow.metrics.classification import compute_confusion_masks, compute_image_metrics
from otoflow.serialization import ImmutableModel


class LabelAgreement(ImmutableModel):
    """A table of Perry et al. The three fractions are of the images that either marked, and sum to 1."""

    marked: int
    both: float
    first_only: float
    second_only: float
    f1: float
    kappa: float | None
    """Cohen's, which does count the images that neither marked. None if both marked every image."""


class Agreement(ImmutableModel):
    first: str
    second: str
    images: int
    samples_jaccard: float
    samples_f1: float
    exact_match: float
    mean_kappa: float | None
    labels: dict[str, LabelAgreement]
    """Only the labels that at least one of the two marked."""


def compute_agreement(
    names: tuple[str, str], first: Targets, second: Targets, labels: Sequence[str]
) -> Agreement | None:
    """Return the agreement of the targets `first` and `second` [N, L], or None if no cell has both."""
    reference = np.where(np.isnan(second), np.nan, first)
    predicted = second == 1
    image_count = int((~np.isnan(reference)).any(1).sum())
    if not image_count:
        return None
    confusion_tables = zip(
        labels,
        *(cells.sum(0).tolist() for cells in compute_confusion_masks(reference, predicted)),
        strict=True,
    )
    by_label = {
        label: _compute_label_agreement(both, first_only, second_only, neither)
        for label, both, second_only, first_only, neither in confusion_tables
        if both + first_only + second_only
    }
    kappas = [agreement.kappa for agreement in by_label.values() if agreement.kappa is not None]
    return Agreement(
        first=names[0],
        second=names[1],
        images=image_count,
        **{
            name: float(np.nanmean(values))
            for name, values in compute_image_metrics(reference, predicted).items()
        },
        mean_kappa=float(np.mean(kappas)) if kappas else None,
        labels=by_label,
    )


def _compute_label_agreement(both: int, first_only: int, second_only: int, neither: int) -> LabelAgreement:
    marked_count = both + first_only + second_only
    chance_term = (both + first_only) * (first_only + neither) + (both + second_only) * (
        second_only + neither
    )
    return LabelAgreement(
        marked=marked_count,
        both=both / marked_count,
        first_only=first_only / marked_count,
        second_only=second_only / marked_count,
        f1=2 * both / (both + marked_count),
        kappa=2 * (both * neither - first_only * second_only) / chance_term if chance_term else None,
    )


def compute_rater_agreements(
    images: Sequence[Sequence[Rating]], labels: Sequence[str]
) -> Iterator[Agreement]:
    """Yield the agreement of each pair of raters who share an image. `images` holds each image's ratings."""
    ratings_by_pair: Mapping[tuple[str, str], list[tuple[Rating, Rating]]] = defaultdict(list)
    for ratings in images:
        for first, second in combinations(sorted(ratings, key=lambda rating: rating.rater), 2):
            ratings_by_pair[first.rater, second.rater].append((first, second))
    for names, pairs in sorted(ratings_by_pair.items()):
        first_ratings, second_ratings = zip(*pairs, strict=True)
        if agreement := compute_agreement(
            names,
            build_target_matrix(first_ratings, labels),
            build_target_matrix(second_ratings, labels),
            labels,
        ):
            yield agreement


def compute_file_agreements(
    uri: str, vocabulary: Vocabulary, note: NoteCallback = lambda _: None
) -> list[Agreement]:
    """Return the raters' agreement in the label file at `uri`. Rows are matched by image name alone."""
    rows = read_table(read_label_file(uri)[0], uri, vocabulary, note)
    names, by_image = canonicalize_rater_names(rows), defaultdict(list)
    for row in rows:
        by_image[normalize_image_name(row.image)].append(row)
    ratings = [collect_ratings(image_rows, names, vocabulary.ids)[0] for image_rows in by_image.values()]
    if agreements := list(compute_rater_agreements(ratings, vocabulary.taxonomy.ids)):
        return agreements
    raise OtoflowError(
        f'{uri}: no image was rated by two raters; give it a "rater" column, or a column for each rater'
    )
