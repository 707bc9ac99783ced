"""A site's record of its privacy units, with their images and splits."""

import operator
from typing import ClassVar, Literal, Self

from pydantic import Field

from otoflow.config.recipe import Augmentation, Encoder
from otoflow.data.dataset import LabelledImage, Split
from otoflow.serialization import VersionedDocument
from otoflow.storage.store import Store

Unit = Literal["patient", "group"]
SITE_MANIFEST_KEY = "site/roster.json"


class SiteManifest(VersionedDocument):
    """The units, images and splits of a site. It is never sent to the coordinator."""

    FORMAT: ClassVar[str] = "otoflow.roster"
    VERSION: ClassVar[int] = 1

    unit: Unit
    taxonomy: str
    not_assessed: tuple[str, ...]
    synthetic: bool
    pictures: dict[str, tuple[LabelledImage, ...]]
    """The images of each unit that is currently enrolled."""
    splits: dict[str, Split]
    """The split of every unit ever enrolled."""
    groups: dict[str, str]
    """The unit of every image that was ever put in an inferred group."""

    owners: dict[str, str] = Field(default_factory=dict)
    """The unit that each image was last enrolled under, by a keyed hash of the image."""
    held: dict[str, str] = Field(default_factory=dict, exclude_if=operator.not_)
    """For each unit that is held back, the earlier unit whose charged images it duplicates."""
    declared_labels: tuple[str, ...] = Field((), exclude_if=operator.not_)
    cached_features: tuple[Encoder, Augmentation] | None = Field(None, exclude_if=operator.not_)
    """The recipe settings whose features enrolment caches for every image."""

    @classmethod
    def read(cls, store: Store) -> Self | None:
        """Return the manifest in `store`, or None before the first enrolment."""
        return (
            cls.from_json(store.read(SITE_MANIFEST_KEY), SITE_MANIFEST_KEY)
            if store.exists(SITE_MANIFEST_KEY)
            else None
        )
