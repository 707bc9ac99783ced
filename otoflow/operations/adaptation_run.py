"""Adaptation of a version to one site, from sources of labelled images to a model directory."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from otoflow import progress, settings
from otoflow.adaptation.fitting import check_samples, fit_adaptation
from otoflow.adaptation.report import render_card, render_report
from otoflow.data.dataset import Sample, get_image_key
from otoflow.data.sources import RejectedFile
from otoflow.errors import OtoflowError
from otoflow.evaluation.labelled_images import load_labelled_images
from otoflow.ingestion.file_copies import read_still
from otoflow.ingestion.ingest import ingest_sources
from otoflow.model.adaptation import (
    ADAPTATION_REPORT_FILE,
    SITE_NAME_PATTERN,
    Adaptation,
    Adaptations,
    LocalAdaptationError,
    check_registrable,
    read_adaptations,
)
from otoflow.model.directory import ADAPTATIONS_FILE, CARD_FILE, ModelDirectory
from otoflow.model.leaked_ids import describe_patient_id_leak
from otoflow.model.predictor import Predictor
from otoflow.model.training_images import TrainingImages, add_training_images, compute_image_digest
from otoflow.monitoring.federation_status import BUDGETS_PREFIX, SiteBudget
from otoflow.parallel import map_in_threads
from otoflow.registry.export import ORIGIN_FILE
from otoflow.storage.store import Store, open_store, write_atomically


@dataclass(frozen=True)
class AdaptationRequest:
    site: str
    sources: Sequence[str]
    label_file: str | None = None
    mapping: str = ""
    rater: str = ""
    is_local: bool = False
    """Whether the result stays at the site. If so no data set is stored, and it can never be registered."""
    corrections_file: str | None = None


@dataclass(frozen=True)
class AdaptationOutcome:
    model: ModelDirectory
    adaptation: Adaptation
    rejected: list[RejectedFile]
    notes: list[str]


@dataclass(frozen=True)
class _LoadedImages:
    samples: Sequence[Sample]
    read_bytes: Callable[[Sample], bytes]
    dataset: str | None
    synthetic: bool
    rejected: list[RejectedFile]
    notes: list[str]


def adapt_model(
    base: ModelDirectory, request: AdaptationRequest, output_directory: Path
) -> AdaptationOutcome:
    """Write `base` into the empty `output_directory`, adding or replacing the site's adaptation."""
    if not re.fullmatch(SITE_NAME_PATTERN, request.site):
        raise OtoflowError(
            f"{request.site!r:.80} is not a site name; use up to 63 letters, digits, dots, - and _, as in "
            "the site's token"
        )
    base.verify_checksums()
    leak = describe_patient_id_leak(base)
    if leak:
        raise OtoflowError(f"the model in {base.path} cannot be adapted: {leak}")
    if not request.is_local:
        other_adaptations = read_adaptations(base)
        other_adaptations.pop(request.site.casefold(), None)
        check_registrable(base.spec, other_adaptations.values())
        _check_site_is_not_private(open_store(), request)
    predictor = Predictor(base)
    images = _load_images(predictor, request)
    check_samples(images.samples, base.spec.taxonomy)

    outputs = map_in_threads(
        lambda sample: predictor.run_inference(predictor.decode_image(images.read_bytes(sample))),
        images.samples,
    )
    adaptation = fit_adaptation(
        predictor,
        request.site,
        images.samples,
        list(progress.track_progress(outputs, "Scoring images", len(images.samples))),
        dataset=images.dataset,
        synthetic=images.synthetic,
    )
    image_hashes = [sample.image for sample in images.samples]
    reused_images = set(TrainingImages.read(base).trained) & set(map(compute_image_digest, image_hashes))
    adaptation = adaptation.model_copy(update={"reused_image_count": len(reused_images)})
    model = write_adapted_model(base, adaptation, image_hashes, output_directory)
    return AdaptationOutcome(model, adaptation, images.rejected, images.notes)


def write_adapted_model(
    base: ModelDirectory, adaptation: Adaptation, image_hashes: Sequence[str], output_directory: Path
) -> ModelDirectory:
    """Write the files of `base` with `adaptation`, which was fitted on the images `image_hashes`."""
    adaptations_by_site = read_adaptations(base) | {adaptation.site.casefold(): adaptation}
    adaptations = tuple(adaptations_by_site.values())
    files = {name: base.read(name) for name in base.spec.files if name != ORIGIN_FILE}
    files[ADAPTATIONS_FILE] = Adaptations(sites=adaptations).to_json()
    files[CARD_FILE] = render_card(files.get(CARD_FILE, b"").decode(), base.spec, adaptations).encode()
    files[ADAPTATION_REPORT_FILE] = render_report(base.spec, adaptations).encode()
    for name, data in files.items():
        write_atomically(output_directory / name, data)
    add_training_images(output_directory, image_hashes)
    return ModelDirectory.write_manifest(output_directory, base.spec)


def _load_images(predictor: Predictor, request: AdaptationRequest) -> _LoadedImages:
    store = open_store()
    label_options = (request.label_file, request.mapping, request.rater)
    if request.is_local:
        images = load_labelled_images(
            store,
            predictor,
            request.sources,
            *label_options,
            corrections_file=request.corrections_file,
            keep_clip_frames=True,
        )

        def read_source_file(sample: Sample) -> bytes:
            entry = images.files[sample.image][0]
            return read_still(entry.source.files.read(entry.path), sample.image)

        return _LoadedImages(
            images.samples, read_source_file, None, images.synthetic, images.rejected, images.notes
        )
    ingestion = ingest_sources(
        store,
        request.sources,
        predictor.spec.taxonomy,
        *label_options,
        corrections_file=request.corrections_file,
    )
    dataset = ingestion.dataset
    return _LoadedImages(
        samples=dataset.samples,
        read_bytes=lambda sample: store.read(get_image_key(sample.image)),
        dataset=dataset.id,
        synthetic=dataset.synthetic,
        rejected=ingestion.rejected,
        notes=ingestion.notes,
    )


def _check_site_is_not_private(store: Store, request: AdaptationRequest) -> None:
    """Raise LocalAdaptationError if the site's name or a source is that of a private federated site."""
    budgets = [SiteBudget.from_json(store.read(key), key) for key in store.keys(BUDGETS_PREFIX)]
    private_sites = [budget.site for budget in budgets if budget.epsilon_spent is not None]
    matched_sites = [name for name in private_sites if name.casefold() == request.site.casefold()]
    if (settings.get_home_directory() / "sites").is_dir():
        from otoflow.operations.local_sites import load_local_policies  # It needs the federate extra.

        paths = [Path(source).expanduser().resolve() for source in request.sources]
        for name, policy in load_local_policies().items():
            has_source = any(path.is_relative_to(policy.source) for path in paths)
            is_site = (
                has_source or policy.source in request.sources or name.casefold() == request.site.casefold()
            )
            if is_site and not policy.allow_no_privacy:
                matched_sites.append(name)
    if matched_sites:
        raise LocalAdaptationError(
            f"{matched_sites[0]} is a private federated site, and an adaptation is not differentially private"
        )
