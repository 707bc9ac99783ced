from kfp import dsl

from otoflow_components.definition import component


@component
def evaluate_version(
    sources: list[str],
    summary: dsl.Output[dsl.Artifact],
    metrics: dsl.Output[dsl.Metrics],
    report: dsl.Output[dsl.HTML],
    labels: str = "",
    model: str = "champion",
    site: str = "",
    mapping: str = "",
    rater: str = "",
    corrections: str = "",
) -> None:
    """Count a version's served answers on labelled images, with a verdict for each finding at each site.

    Args:
        sources: Directories, zip archives or s3://bucket/prefix addresses.
        summary: The counts and verdicts, as JSON.
        metrics: The headline counts.
        report: The evaluation report.
        labels: A label file's address, or empty for class directories and each source's labels.csv.
        model: champion, challenger or a version's number.
        site: The site whose answers to count, or empty for the base model's.
        mapping: What unknown names in the labels mean, as YAML.
        rater: Whose labels to use, or empty for the consensus.
        corrections: The address of a label file that overlays those labels, or empty.
    """
    from pathlib import Path

    from otoflow.evaluation.external import evaluate_sources
    from otoflow.storage.store import open_store
    from otoflow_components.task import log_task

    with log_task():
        evaluation = evaluate_sources(
            open_store(),
            model,
            sources,
            label_file=labels or None,
            corrections_file=corrections or None,
            mapping=mapping,
            rater=rater,
            site=site or None,
            report=Path(report.path),
        )
        # The names of rejected files may be patient ids, and `forget` cannot reach this artifact.
        Path(summary.path).write_text(evaluation.model_dump_json(exclude={"rejected", "report"}), "utf-8")
        for name in ("images", "needs_review", "abnormal_images", "abnormal_reported_normal", "trained_on"):
            metrics.log_metric(name, getattr(evaluation, name))
