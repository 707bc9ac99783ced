"""Each rater's labels for an image, and the consensus labels that are used for training."""

from collections import Counter
from collections.abc import Iterable, Sequence

from otoflow.data.dataset import Rating
from otoflow.labels.row_parser import LabelAnswer, LabelRow

UNNAMED_RATER = "(unnamed)"


def canonicalize_rater_names(rows: Iterable[LabelRow]) -> dict[str, str]:
    """Return the canonical name for each spelling of a rater. Letter case is insignificant."""
    spellings = sorted({row.rater for row in rows if row.answer != LabelAnswer()})
    names: dict[str, str] = {}
    return {
        spelling: names.setdefault(spelling.casefold(), spelling or UNNAMED_RATER) for spelling in spellings
    }


def collect_ratings(
    rows: Sequence[LabelRow], names: dict[str, str], label_ids: frozenset[str]
) -> tuple[list[Rating], frozenset[str]]:
    """Return a rating for each rater who assessed a label, and the labels that a rater contradicts.

    Args:
        rows: The rows about one image.
        names: The canonical name of each rater, by spelling.
        label_ids: All labels of the taxonomy.
    """
    assessments: dict[str, LabelAnswer] = {}
    for row in rows:
        if (rater := names.get(row.rater)) is not None:
            assessments[rater] = assessments[rater] | row.answer if rater in assessments else row.answer
    ratings, contradicted = [], frozenset[str]()
    for rater, assessment in sorted(assessments.items()):
        if assessment.present or assessment.absent or assessment.complete:
            conflicting = assessment.present & assessment.absent
            not_assessed = (
                (assessment.queried if assessment.complete else label_ids)
                - assessment.present
                - assessment.absent
            )
            ratings.append(create_rating(rater, assessment.present - conflicting, not_assessed | conflicting))
            contradicted |= conflicting
    return ratings, contradicted


def create_rating(rater: str, present: Iterable[str], not_assessed: Iterable[str]) -> Rating:
    return Rating(rater=rater, present=tuple(sorted(present)), not_assessed=tuple(sorted(not_assessed)))


def compute_consensus(ratings: Sequence[Rating]) -> Rating:
    """Return each label's majority among the raters who assessed it. A tie is not assessed."""
    if len(ratings) == 1:
        return ratings[0]
    votes = Counter(label for item in ratings for label in item.present)
    abstentions = Counter(label for item in ratings for label in item.not_assessed)
    margins = {label: 2 * votes[label] - (len(ratings) - abstentions[label]) for label in votes | abstentions}
    present = [label for label, margin in margins.items() if margin > 0]
    tied = [label for label, margin in margins.items() if margin == 0]
    return create_rating("consensus", present, tied)
