"""Adapting a version to one site."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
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
from otoflow_api.results import Rejected

if TYPE_CHECKING:
    from otoflow.model.adaptation import Adaptation


@dataclass(frozen=True)
class Adapted:
    """An adapted model. `number` is its registered version, or None if it was written to `output`."""

    number: int | None
    directory: Path
    report: Path
    adaptation: "Adaptation" = field(repr=False)
    rejected: list[Rejected]
    notes: list[str]


@run_in_dedicated_process
def adapt(
    sources: Address | Iterable[Address],
    *,
    site: str,
    labels: Address | None = None,
    corrections: Address | None = None,
    model: Address | int = "champion",
    output: Address | None = None,
    mapping: Address | None = None,
    rater: str = "",
) -> Adapted:
    """Fit a site's adaptation from about 50 labelled ears, and register the result as challenger.

    Args:
        site: The site's name, as in its token.
        model: The version to adapt: champion, challenger, a version's number or a model's directory.
        output: A new directory for the adapted model. With it nothing is registered, and no image is stored.

    The other arguments are those of `ingest`.
    """
    from otoflow.model.adaptation import ADAPTATION_REPORT_FILE
    from otoflow.operations.adaptation_run import AdaptationRequest, adapt_model
    from otoflow.registry.lookup import load_version, open_model
    from otoflow.storage.store import create_directory_atomically

    directory = to_optional_path(output)
    number = None
    request = AdaptationRequest(
        site,
        to_address_list(sources),
        to_optional_address(labels),
        read_mapping(mapping),
        rater,
        bool(directory),
        to_optional_address(corrections),
    )
    base_model = open_model(to_model_reference(model))
    if directory:
        with create_directory_atomically(directory) as staging_directory:
            outcome = adapt_model(base_model, request, staging_directory)
    else:
        from otoflow.data.withdrawals import guard_registration
        from otoflow.registry.register import register_version
        from otoflow.storage.store import open_store

        with tempfile.TemporaryDirectory() as temporary_directory:
            outcome = adapt_model(base_model, request, Path(temporary_directory))
            with guard_registration(open_store(), [outcome.adaptation.dataset]):
                number = register_version(outcome.model)
        directory = load_version(number)[1].path
    return Adapted(
        number=int(number) if number else None,
        directory=directory,
        report=directory / ADAPTATION_REPORT_FILE,
        adaptation=outcome.adaptation,
        rejected=[Rejected(rejected.path, rejected.reason) for rejected in outcome.rejected],
        notes=outcome.notes,
    )
