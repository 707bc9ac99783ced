"""Labelled images, grouped as `ingest` groups them and scored by a model, without storing any."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from otoflow import progress
from otoflow.config.recipe import Encoder
from otoflow.data.dataset import Sample
from otoflow.data.provenance import get_or_create_pseudonym_key
from otoflow.data.sources import RejectedFile, open_sources
from otoflow.errors import OtoflowError
from otoflow.features.extraction import compute_embedding, get_encoder_session
from otoflow.grouping.descriptors import DESCRIPTOR_DTYPE, DescriptorTable, describe_image, load_descriptors
from otoflow.grouping.split_assignment import SplitAssignment, assign_splits
from otoflow.grouping.split_registry import SplitRegistry, find_links
from otoflow.images.clips import is_clip
from otoflow.images.decode import decode_image
from otoflow.ingestion.file_copies import read_still
from otoflow.ingestion.image_import import import_images, merge_copies
from otoflow.ingestion.source_import import load_source_labels
from otoflow.labels.loader import Entry
from otoflow.labels.report import log_report
from otoflow.model.prediction import Prediction
from otoflow.model.predictor import Predictor
from otoflow.parallel import map_in_threads
from otoflow.storage.overlay_store import OverlayStore
from otoflow.storage.store import Store

_CROSS_SPLIT_REASON = "it would join stored groups that are in different splits"
_GROUPING_REMEDY = (
    "Give patient ids in a label file, or install otoflow[train] and the weights of efficientnet_b0."
)
_APPROXIMATE_GROUPING_NOTE = (
    "New images without a patient id are grouped by this model's features, which match fewer frames of one "
    f"ear than those of `otoflow ingest`. {_GROUPING_REMEDY}"
)
_NO_GROUPING_NOTE = (
    "New images without a patient id are grouped only with their copies, so frames of one ear count as "
    f"separate evidence. {_GROUPING_REMEDY}"
)


@dataclass(frozen=True)
class LabelledImages:
    samples: list[Sample]
    """One for each distinct image. `split` has no meaning for an image that the store lacks."""
    assignments: Mapping[str, SplitAssignment]
    """The group of each of these images and of each stored one, by image hash."""
    files: Mapping[str, Sequence[Entry]]
    predictions: Mapping[str, Prediction]
    """The answers that were computed while grouping, by image hash."""
    rejected: list[RejectedFile]
    notes: list[str]
    synthetic: bool

    def predict(self, predictor: Predictor, samples: Sequence[Sample], site: str | None) -> list[Prediction]:
        """Return the prediction for each of `samples`, read from its source file."""
        predictions = map_in_threads(
            lambda sample: predictor.predict(_read_file(self.files[sample.image]), site), samples
        )
        return list(progress.track_progress(predictions, "Scoring images", len(samples))) if samples else []


def load_labelled_images(
    base_store: Store,
    predictor: Predictor,
    uris: Sequence[str],
    label_file: str | None = None,
    mapping: str = "",
    rater: str = "",
    site: str | None = None,
    *,
    corrections_file: str | None = None,
    keep_clip_frames: bool = False,
) -> LabelledImages:
    """Read the sources at `uris` in the model's taxonomy. `base_store` is only read, and need not exist.

    A clip is one sample, which is scored as an exam, unless `keep_clip_frames` is set.
    """
    if not uris:
        raise OtoflowError(
            "no sources were given; name at least one directory, zip archive or s3://bucket/prefix"
        )
    store = OverlayStore(base_store)
    sources, taxonomy = open_sources(uris), predictor.spec.taxonomy
    labels = load_source_labels(
        sources, label_file, taxonomy, mapping, rater, corrections_file=corrections_file, report=log_report
    )
    imported = import_images(store, labels.entries)
    rejected = imported.rejected + labels.rejected
    notes = list(labels.notes)
    if not imported.files:
        raise OtoflowError(f"there is no usable labelled image; {rejected[0].path}: {rejected[0].reason}")
    hash_key = get_or_create_pseudonym_key(store)
    images = [merge_copies(image, copies, hash_key) for image, copies in imported.files.items()]
    stored_assignments = SplitRegistry.read(store).places
    predictions: dict[str, Prediction] = {}
    encoder = predictor.spec.recipe.encoder
    is_frozen = not predictor.spec.recipe.fine_tunes
    has_grouping_encoder = is_frozen and encoder == Encoder()
    runs_grouping_encoder = not has_grouping_encoder and _load_grouping_encoder()
    has_ear_features = is_frozen and encoder.replace(image_size=Encoder().image_size) == Encoder()
    if not (has_grouping_encoder or runs_grouping_encoder or all(image.patients for image in images)):
        notes.append(_APPROXIMATE_GROUPING_NOTE if has_ear_features else _NO_GROUPING_NOTE)

    def describe_new_image(image: str) -> tuple:
        data = _read_file(imported.files[image])
        still = read_still(data, image)
        output = predictor.run_inference(predictor.decode_image(still))
        if not is_clip(data):
            predictions[image] = predictor.postprocess_output(output, site)
        if runs_grouping_encoder:
            pixels = decode_image(still, Encoder().image_size)
            return describe_image(image, pixels, compute_embedding(Encoder(), pixels))
        return describe_image(image, output.pixels, output.embedding if has_ear_features else None)

    def describe_images(hashes: Sequence[str]) -> DescriptorTable:
        table = np.zeros(len(hashes), DESCRIPTOR_DTYPE)
        is_stored = np.array([image in stored_assignments for image in hashes])
        if is_stored.any():
            table[is_stored] = load_descriptors(
                store, [image for image in hashes if image in stored_assignments]
            )
        rows = np.flatnonzero(~is_stored).tolist()
        records = map_in_threads(describe_new_image, [hashes[row] for row in rows])
        for row, record in zip(
            rows, progress.track_progress(records, "Scoring images", len(rows)), strict=True
        ):
            table[row] = record
        return table

    assignments, conflicting_images = assign_splits(
        images, stored_assignments, find_links(images, stored_assignments, describe_images, imported.clips)
    )
    for image in sorted(conflicting_images):
        rejected += [
            RejectedFile(path=entry.location, reason=_CROSS_SPLIT_REASON) for entry in imported.files[image]
        ]
    omitted_images = set(conflicting_images)
    for frames in () if keep_clip_frames else imported.clips:
        omitted_images.update(sorted(set(frames) - conflicting_images)[1:])
    samples = [
        assignments[image.image].to_sample(image) for image in images if image.image not in omitted_images
    ]
    return LabelledImages(
        samples, assignments, imported.files, predictions, rejected, notes, imported.synthetic
    )


def _load_grouping_encoder() -> bool:
    """Load the encoder with which `ingest` groups images, and return whether this machine can.

    Unless its graph is cached, that needs the `train` extra and the weights, which an export lacks.
    """
    try:
        get_encoder_session(Encoder())
    except ImportError, OtoflowError:
        return False
    return True


def _read_file(copies: Sequence[Entry]) -> bytes:
    return copies[0].source.files.read(copies[0].path)
