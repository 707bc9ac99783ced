"""The evaluation pipeline: a registered version's answers on labelled images."""

from kfp import dsl

from otoflow_components.evaluate_version import evaluate_version
from otoflow_pipelines.cluster import configure_pod


@dsl.pipeline(name="otoflow-evaluate")
def evaluation(
    sources: list[str],
    labels: str = "",
    model: str = "champion",
    site: str = "",
    mapping: str = "",
    rater: str = "",
    corrections: str = "",
) -> None:
    """Score a version on labelled images. A challenger's result is stored as evidence for the gate.

    Args:
        sources: Where the images are, such as ["s3://images/clinic"].
        labels: A label file's address. Leave it empty for class directories or each source's labels.csv.
        model: champion, challenger or a version's number.
        site: The site whose answers to count, with its adaptation. Leave it empty for the base model's.
        mapping: What unknown label names mean, as YAML, such as "Cholestatoma: cholesteatoma".
        rater: Whose labels to use. Leave it empty for the consensus.
        corrections: The address of a label file that overlays those labels, or empty.
    """
    task = evaluate_version(
        sources=sources,
        labels=labels,
        model=model,
        site=site,
        mapping=mapping,
        rater=rater,
        corrections=corrections,
    )
    configure_pod(task)
