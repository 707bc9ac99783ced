from kfp import dsl

from otoflow_components.definition import component


@component
def adapt(
    sources: list[str],
    site: str,
    base_model: str,
    model: dsl.Output[dsl.Model],
    metrics: dsl.Output[dsl.Metrics],
    report: dsl.Output[dsl.HTML],
    labels: str = "",
    mapping: str = "",
    rater: str = "",
    corrections: str = "",
) -> None:
    """Store a site's labelled images as a data set, and fit the site's adaptation to a version.

    Args:
        sources: Directories, zip archives or s3://bucket/prefix addresses.
        site: The site's name, as in its token.
        base_model: The version to adapt: champion, challenger or a version's number.
        model: The adapted model.
        metrics: The cross-validated figures at the site.
        report: The evidence before and after adapting.
        labels: A label file's address, or empty for class directories and each source's own labels.csv.
        mapping: What unknown names in the labels mean, as YAML.
        rater: Whose labels to use, or empty for the consensus.
        corrections: The address of a label file that overlays those labels, or empty.
    """
    from pathlib import Path

    from otoflow.model.adaptation import ADAPTATION_REPORT_FILE
    from otoflow.operations.adaptation_run import AdaptationRequest, adapt_model
    from otoflow.registry.lookup import open_model
    from otoflow_components.task import log_task

    with log_task():
        request = AdaptationRequest(
            site, sources, labels or None, mapping, rater, corrections_file=corrections or None
        )
        outcome = adapt_model(open_model(base_model), request, Path(model.path))
        for name, estimate in outcome.adaptation.evidence.overall.metrics.items():
            metrics.log_metric(name, round(estimate.value, 4))
        Path(report.path).write_bytes(outcome.model.read(ADAPTATION_REPORT_FILE))
