"""The adaptation pipeline: from one site's labelled images to a registered challenger."""

from kfp import dsl

from otoflow_components.adapt import adapt
from otoflow_components.register import register
from otoflow_pipelines.cluster import configure_pod


@dsl.pipeline(name="otoflow-adapt")
def adaptation(
    sources: list[str],
    site: str,
    labels: str = "",
    model: str = "champion",
    mapping: str = "",
    rater: str = "",
    corrections: str = "",
) -> str:
    """Adapt a version to one site, and register the result in MLflow as challenger.

    Args:
        sources: Where the site's labelled images are, such as ["s3://images/east"].
        site: The site's name, as in its token.
        labels: A label file's address. Leave it empty for class directories or each source's labels.csv.
        model: The version to adapt: champion, challenger or a version's number.
        mapping: What unknown label names mean, as YAML, such as "Cholestatoma: cholesteatoma".
        rater: Whose labels to use. Leave it empty for the consensus.
        corrections: The address of a label file that overlays those labels, or empty.

    Returns:
        The number of the registered version.
    """
    adaptation_task = adapt(
        sources=sources,
        site=site,
        base_model=model,
        labels=labels,
        mapping=mapping,
        rater=rater,
        corrections=corrections,
    )
    return configure_pod(register(model=configure_pod(adaptation_task).outputs["model"])).output
