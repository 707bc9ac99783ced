"""`training_images.json`: lets an evaluation recognise a model's training images without its data set."""

from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar, Self

from otoflow.model.directory import ModelDirectory
from otoflow.serialization import VersionedDocument, compute_sha256

TRAINING_IMAGES_FILE = "training_images.json"


class TrainingImages(VersionedDocument):
    """Holds digests of image hashes, so testing for an image requires the image. Never in a private model."""

    FORMAT: ClassVar[str] = "otoflow.training-images"
    VERSION: ClassVar[int] = 1

    trained: tuple[str, ...] = ()
    """The images that weights, calibration, thresholds or an adaptation were fitted on."""
    held_out: tuple[str, ...] = ()
    """The test split. Empty if only the adaptations' images are known."""

    @classmethod
    def read(cls, model: ModelDirectory) -> Self:
        """Return the index of `model`, which is empty if the model has none."""
        return (
            model.read_document(cls, TRAINING_IMAGES_FILE)
            if TRAINING_IMAGES_FILE in model.spec.files
            else cls()
        )


def compute_image_digest(image_hash: str) -> str:
    return compute_sha256(f"{TrainingImages.FORMAT}:{image_hash}".encode())[:16]


def add_training_images(directory: Path, trained: Iterable[str], held_out: Iterable[str] = ()) -> None:
    """Add the image hashes `trained` and `held_out` to `directory`, before its manifest is written."""
    path = directory / TRAINING_IMAGES_FILE
    previous = TrainingImages.from_file(path) if path.exists() else TrainingImages()
    updated = TrainingImages(
        trained=tuple(sorted({*previous.trained, *map(compute_image_digest, trained)})),
        held_out=tuple(sorted({*previous.held_out, *map(compute_image_digest, held_out)})),
    )
    path.write_bytes(updated.to_json())
