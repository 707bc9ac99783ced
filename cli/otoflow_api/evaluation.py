"""Scoring a finished model on labelled images."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from otoflow_api.central import read_mapping
from otoflow_api.paths import (
    Address,
    to_address_list,
    to_model_reference,
    to_optional_address,
    to_optional_path,
)
from otoflow_api.process import run_in_dedicated_process

if TYPE_CHECKING:
    from otoflow.evaluation.external import Evaluation


@run_in_dedicated_process
def evaluate(
    sources: Address | Iterable[Address],
    *,
    labels: Address | None = None,
    corrections: Address | None = None,
    model: Address | int = "champion",
    site: str | None = None,
    mapping: Address | None = None,
    rater: str = "",
    report: Address | None = None,
) -> "Evaluation":
    """Count a model's served answers on labelled images, and write an HTML report. No image is stored.

    Args:
        model: champion, challenger, a version's number or a model's directory.
        site: The site whose answers to count, with its adaptation if the model has one.
        report: The HTML file to write. By default, a new one in the home.

    The other arguments are those of `ingest`.
    """
    from otoflow.evaluation.external import evaluate_sources
    from otoflow.storage.store import open_store

    return evaluate_sources(
        open_store(),
        to_model_reference(model),
        to_address_list(sources),
        label_file=to_optional_address(labels),
        corrections_file=to_optional_address(corrections),
        mapping=read_mapping(mapping),
        rater=rater,
        site=site,
        report=to_optional_path(report),
    )
