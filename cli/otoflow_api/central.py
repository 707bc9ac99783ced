"""Ingesting images, and central training on them."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from otoflow.errors import OtoflowError
from otoflow.labels.report import LabelReport
from otoflow_api.paths import Address, to_address_list, to_optional_address, to_optional_path
from otoflow_api.process import log, run_in_dedicated_process
from otoflow_api.results import Ingested, Rejected, Version


@dataclass(frozen=True)
class IngestPreview:
    """The fields are the keys of `otoflow ingest --dry-run --json`. Copies and damaged files still count."""

    images: int
    label_counts: dict[str, int]
    rejected: list[Rejected]
    notes: list[str]
    label_reports: list[LabelReport]


@run_in_dedicated_process
def ingest(
    sources: Address | Iterable[Address],
    *,
    labels: Address | None = None,
    corrections: Address | None = None,
    taxonomy: Address | None = None,
    mapping: Address | None = None,
    rater: str = "",
    export_suspects: Address | None = None,
) -> Ingested:
    """Check images and labels, store them as a data set, and audit it.

    Args:
        sources: Directories, zip archives or s3://bucket/prefix addresses.
        labels: A label file. Without it: class directories, or each source's labels.csv.
        corrections: A label file that overlays those labels.
        taxonomy: A YAML file of your own labels.
        mapping: A YAML file that says what unknown names mean.
        rater: Whose labels to use, instead of the consensus.
        export_suspects: A new .csv or .xlsx file for the likely label errors, as a corrections file.
    """
    from otoflow.config.taxonomy import Taxonomy
    from otoflow.ingestion import audit_export
    from otoflow.ingestion.ingest import ingest_sources
    from otoflow.labels.export import check_output_path
    from otoflow.storage.store import open_store

    suspects_path = to_optional_path(export_suspects)
    if suspects_path:
        check_output_path(suspects_path)
    loaded_taxonomy = Taxonomy.from_file(to_optional_path(taxonomy))
    result = ingest_sources(
        open_store(),
        to_address_list(sources),
        loaded_taxonomy,
        to_optional_address(labels),
        read_mapping(mapping),
        rater,
        corrections_file=to_optional_address(corrections),
    )
    if suspects_path:
        audit_export.export_suspects(result.audit, suspects_path)
    return Ingested.from_summary(result.to_summary())


@run_in_dedicated_process
def preview_ingest(
    sources: Address | Iterable[Address],
    *,
    labels: Address | None = None,
    corrections: Address | None = None,
    taxonomy: Address | None = None,
    mapping: Address | None = None,
    rater: str = "",
) -> IngestPreview:
    """Read the labels as `ingest` would, without decoding an image or storing anything."""
    from otoflow.config.taxonomy import Taxonomy
    from otoflow.ingestion.ingest import read_labels

    loaded_taxonomy = Taxonomy.from_file(to_optional_path(taxonomy))
    reports: list[LabelReport] = []
    labelled = read_labels(
        to_address_list(sources),
        loaded_taxonomy,
        to_optional_address(labels),
        read_mapping(mapping),
        rater,
        reports.append,
        corrections_file=to_optional_address(corrections),
    )
    counts = Counter(label for entry in labelled.entries for label in entry.present)
    return IngestPreview(
        images=len(labelled.entries),
        label_counts={label: counts[label] for label in loaded_taxonomy.ids if counts[label]},
        rejected=[Rejected(file.path, file.reason) for file in labelled.rejected],
        notes=labelled.notes,
        label_reports=reports,
    )


@run_in_dedicated_process
def run(
    sources: Address | Iterable[Address] = (),
    *,
    labels: Address | None = None,
    corrections: Address | None = None,
    recipe: Address = "default",
    taxonomy: Address | None = None,
    mapping: Address | None = None,
    rater: str = "",
    gpus: int = 0,
    dataset: str | None = None,
    from_version: int | str | None = None,
) -> Version:
    """Ingest, train and evaluate, and register the model as challenger.

    Args:
        recipe: A preset's name, a YAML file, or YAML.
        gpus: GPUs for fine-tuning. One of them also extracts features.
        dataset: The id of a stored data set to train on, instead of `sources`.
        from_version: A version's number or alias, whose data set and recipe to train on again.

    The other arguments are those of `ingest`.
    """
    if from_version is not None:
        if dataset or recipe != "default":
            raise OtoflowError(
                "--from-version selects the data set and the recipe; remove --dataset and --recipe"
            )
        dataset, recipe = _read_training_inputs(str(from_version))
    arguments = build_central_arguments(
        sources, labels, recipe, taxonomy, mapping, rater, gpus, corrections=corrections, dataset=dataset
    )

    from otoflow.config.taxonomy import Taxonomy
    from otoflow.ingestion.ingest import read_labels
    from otoflow.ingestion.stored_dataset import reopen_dataset
    from otoflow.storage.store import open_store

    # The pipeline's output goes to its log, so its input is first read and reported here.
    if dataset:
        arguments["dataset_id"] = reopen_dataset(open_store(), dataset).id
        if arguments["dataset_id"] != dataset:
            log.warning(
                "Data set %s has had an erasure. The rest of it is %s.", dataset, arguments["dataset_id"]
            )
    else:
        read_labels(
            arguments["sources"],
            Taxonomy.load(arguments["taxonomy"]),
            arguments["labels"],
            arguments["mapping"],
            rater,
            corrections_file=to_optional_address(corrections),
        )

    from otoflow_pipelines.central import create_central_pipeline
    from otoflow_pipelines.local import run_pipeline_locally

    local_run = run_pipeline_locally(create_central_pipeline(), **arguments)
    summary = local_run.ingestion_summary
    return Version.from_registry(local_run.output, Ingested.from_summary(summary) if summary else None)


def _read_training_inputs(version: str) -> tuple[str, str]:
    """Return the data set id, and the recipe as YAML, of a registered version."""
    from otoflow.registry.lookup import load_version

    number, model = load_version(version)
    if not model.spec.dataset:
        raise OtoflowError(f"version {number} names no stored data set; repeat it with `otoflow federate`")
    return model.spec.dataset, model.spec.recipe.to_yaml()


def build_central_arguments(
    sources: Address | Iterable[Address],
    labels: Address | None,
    recipe: Address,
    taxonomy: Address | None,
    mapping: Address | None,
    rater: str,
    gpus: int,
    *,
    corrections: Address | None = None,
    dataset: str | None = None,
) -> dict[str, Any]:
    """Return the central pipeline's arguments. Files are validated and passed as text, for a pod to read."""
    from otoflow.config.recipe import Recipe
    from otoflow.config.taxonomy import Taxonomy

    if gpus < 0:
        raise OtoflowError(f"gpus is {gpus}; give 0 to train on the CPU, or more")
    addresses = to_address_list(sources)
    if dataset and (addresses or labels or corrections or taxonomy or mapping or rater):
        raise OtoflowError(
            "a stored data set has its own images and labels; remove SOURCE, --labels, --corrections, "
            "--taxonomy, --mapping and --rater"
        )
    optional_arguments = {"corrections": to_optional_address(corrections), "dataset_id": dataset}
    return {
        **{name: value for name, value in optional_arguments.items() if value},
        "sources": addresses,
        "labels": to_optional_address(labels) or "",
        "recipe": Recipe.load(os.fspath(recipe)).to_yaml(),
        "taxonomy": Taxonomy.from_file(to_optional_path(taxonomy)).to_yaml() if taxonomy else "",
        "mapping": read_mapping(mapping),
        "rater": rater,
        "accelerator_count": str(gpus),
    }


def read_mapping(file: Address | None) -> str:
    """Return the text of the label mapping `file`, or an empty string if it is None."""
    from otoflow.serialization import read_text

    path = to_optional_path(file)
    return read_text(path) if path else ""
