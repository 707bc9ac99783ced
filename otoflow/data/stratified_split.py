"""Assignment of whole groups to the 80/10/10 split, stratified by source and label."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from otoflow.data.dataset import LabelledImage, Split

SPLIT_FRACTIONS: dict[Split, float] = {"train": 0.8, "validation": 0.1, "test": 0.1}


def split_groups_stratified(
    groups: Mapping[str, Sequence[LabelledImage]],
    assigned: Iterable[tuple[LabelledImage, Split]] = (),
    fractions: Mapping[Split, float] = SPLIT_FRACTIONS,
) -> dict[str, Split]:
    """Return a split for each of `groups`, keeping the fractions within each source and label.

    Each group is assigned to the split with the lowest fill ratio for its rarest label (Sainte-Laguë's
    rule), so the first few examples of a label go to training and the next ones to validation and test.

    Args:
        groups: The images of each new group, by group name.
        assigned: The images that already have a split. They count towards the fractions.
        fractions: The target fraction of each split.
    """
    counts: dict[tuple[str, str], Counter[Split]] = defaultdict(Counter)

    def list_strata(image: LabelledImage) -> list[tuple[str, str]]:
        return [(image.source, label) for label in ("", *image.present)]

    def count_images(images: Iterable[LabelledImage], split: Split) -> None:
        for image in images:
            for stratum in list_strata(image):
                counts[stratum][split] += 1

    for image, split in assigned:
        count_images([image], split)
    strata = {
        name: [key for image in images for key in list_strata(image)] for name, images in groups.items()
    }
    sizes = Counter(stratum for group_strata in strata.values() for stratum in group_strata)
    rarest = {name: min((sizes[stratum], stratum) for stratum in strata[name]) for name in groups}
    splits: dict[str, Split] = {}
    for name in sorted(groups, key=lambda name: (rarest[name], name)):
        _, stratum = rarest[name]
        half_size = len(groups[name]) / 2
        # A tie for this label is broken by the fill ratio over the whole source.
        fill_ratios = {
            split: ((counts[stratum][split] + half_size) / fraction, counts[stratum[0], ""][split] / fraction)
            for split, fraction in fractions.items()
        }
        splits[name] = min(fill_ratios, key=fill_ratios.__getitem__)
        count_images(groups[name], splits[name])
    return splits
