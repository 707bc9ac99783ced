from kfp import dsl

from otoflow_components.definition import component


@component
def ingest(
    sources: list[str],
    labels: str,
    taxonomy: str,
    dataset: dsl.Output[dsl.Dataset],
    summary: dsl.Output[dsl.Artifact],
    audit: dsl.Output[dsl.HTML],
    mapping: str = "",
    rater: str = "",
    corrections: str = "",
    dataset_id: str = "",
) -> None:
    """Check images and labels, store them as a grouped and split data set, and audit it.

    Args:
        sources: Directories, zip archives or s3://bucket/prefix addresses.
        labels: A label file's address, or empty for class directories and each source's labels.csv.
        taxonomy: A taxonomy as YAML, or empty for the built-in one.
        dataset: The data set's manifest.
        summary: Counts, and the rejected files, as JSON.
        audit: Duplicates, leaks, doubtful labels, poor images and shortcuts, with thumbnails.
        mapping: What unknown names in the labels mean, as YAML.
        rater: Whose labels to use, or empty for the consensus.
        corrections: The address of a label file that overlays those labels, or empty.
        dataset_id: A stored data set's id, to use instead of sources, which must then be [].
    """
    import json
    from dataclasses import replace
    from pathlib import Path

    from otoflow.config.taxonomy import Taxonomy
    from otoflow.errors import OtoflowError
    from otoflow.ingestion.image_import import redact_withdrawn_paths
    from otoflow.ingestion.ingest import ingest_sources
    from otoflow.ingestion.stored_dataset import reopen_dataset
    from otoflow.networks.devices import use_gpus
    from otoflow.storage.store import open_store
    from otoflow_components.task import log_task

    with log_task(), use_gpus(0):
        store = open_store()
        if dataset_id:
            if sources or labels or taxonomy or mapping or rater or corrections:
                raise OtoflowError("dataset_id has its own images and labels; leave the other inputs empty")
            stored = reopen_dataset(store, dataset_id)
            Path(dataset.path).write_bytes(stored.to_json())
            Path(summary.path).write_text("{}")
            Path(audit.path).write_text(f"<p>Data set {stored.id} was not ingested or audited again.</p>")
            dataset.metadata.update(version=stored.id, images=len(stored.samples))
            return
        result = ingest_sources(
            store,
            sources,
            Taxonomy.load(taxonomy),
            labels or None,
            mapping,
            rater,
            lambda report: print(report.format_text()),
            corrections_file=corrections or None,
        )
        Path(dataset.path).write_bytes(result.dataset.to_json())
        redacted_result = replace(result, rejected=redact_withdrawn_paths(store, result.rejected))
        Path(summary.path).write_text(json.dumps(redacted_result.to_summary()))
        Path(audit.path).write_bytes(store.read(result.audit_key))
        dataset.metadata.update(version=result.dataset.id, images=len(result.dataset.samples))
