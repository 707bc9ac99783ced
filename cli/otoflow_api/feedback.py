"""Turning clinicians' feedback into labels."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from otoflow_api.central import read_mapping
from otoflow_api.paths import Address, to_address_list, to_optional_address, to_optional_path
from otoflow_api.process import run_in_dedicated_process

if TYPE_CHECKING:
    from otoflow.ingestion.feedback_labels import FeedbackLabels


@run_in_dedicated_process
def export_feedback_labels(
    sources: Address | Iterable[Address],
    *,
    output: Address | None = None,
    labels: Address | None = None,
    taxonomy: Address | None = None,
    mapping: Address | None = None,
) -> "FeedbackLabels":
    """Return a label table for the files of `sources` that have feedback.

    Args:
        output: A new .csv or .xlsx file to write the table to.
        labels: The sources' own label file, from which patient ids, ears and sites are copied.

    The other arguments are those of `ingest`.
    """
    from otoflow.config.taxonomy import Taxonomy
    from otoflow.ingestion.feedback_labels import join_feedback
    from otoflow.labels.export import check_output_path, write_label_table
    from otoflow.storage.store import open_store

    output_path = to_optional_path(output)
    if output_path:
        check_output_path(output_path)
    result = join_feedback(
        open_store(),
        to_address_list(sources),
        Taxonomy.from_file(to_optional_path(taxonomy)),
        to_optional_address(labels),
        read_mapping(mapping),
    )
    if output_path:
        write_label_table(result.table, output_path)
    return result
