"""A site's ingestion, run as a subprocess so that an idle site does not retain its memory.

Its output is for the site's own administrator.
"""

import os
import sys
import traceback
from pathlib import Path

from otoflow import progress
from otoflow.config.recipe import Recipe
from otoflow.errors import OtoflowError
from otoflow.federation.client.ingestion import SiteIngestionResult, ingest_site
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.flare.lifetime import exit_with_parent
from otoflow.ingestion.image_import import redact_withdrawn_paths
from otoflow.privacy.ledger import LedgerRefusalError
from otoflow.storage.store import open_store, write_atomically


def enrol_site(
    site_name: str, policy_file: Path, recipe_text: str, ready_file: Path | None, gpus: int = 0
) -> str:
    """Ingest the images of site `site_name`, and return a summary.

    Args:
        site_name: The site name in the kit, which must match the policy's.
        policy_file: The site's policy.
        recipe_text: A preset name or the YAML of the recipe whose features are cached.
        ready_file: If given, progress and errors are written beside it, as `.progress` and `.error`.
        gpus: If not 0, one GPU computes the features.
    """
    policy = SitePolicy.load(policy_file)
    recipe = Recipe.parse(recipe_text)
    if policy.name != site_name:
        raise OtoflowError(
            f"{policy_file} is the policy of site {policy.name}, but the kit is that of {site_name}"
        )

    def report_progress(task: str, completed_count: int, total_count: int) -> None:
        if not completed_count:
            print(f"{task}...", file=sys.stderr, flush=True)
        if ready_file:
            write_atomically(
                ready_file.with_suffix(".progress"),
                str(completed_count / total_count).encode(),
                durable=False,
            )

    # Errors go to a file: logs are often collected off site, and a file name may identify a patient.
    try:
        with progress.listening(report_progress):
            ingestion_result = ingest_site(policy, recipe, gpus)
    except LedgerRefusalError:
        raise
    except Exception as error:
        error_text = str(error) if isinstance(error, OtoflowError | OSError) else traceback.format_exc()
        reason_file = policy.ledger.with_name("not-enrolled.txt")
        error_files = [reason_file]
        if ready_file:
            error_files.append(ready_file.with_suffix(".error"))
        for path in error_files:
            write_atomically(path, error_text.encode(errors="backslashreplace"), durable=False)
        raise OtoflowError(
            f"site {site_name} cannot enrol its images; the reason is in {reason_file}"
        ) from None
    summary = f"{ingestion_result.image_count} images of {ingestion_result.unit_count} {policy.privacy_unit}s"
    rejections_file = policy.ledger.with_name("set-aside.txt")
    if ingestion_result.rejected:
        rejected = redact_withdrawn_paths(open_store(policy.store), ingestion_result.rejected)
        lines = [f"{rejection.path!r}: {rejection.reason}\n" for rejection in rejected]
        write_atomically(rejections_file, "".join(lines).encode())
        summary += f"; {len(ingestion_result.rejected)} files set aside, listed in {rejections_file}"
    else:
        rejections_file.unlink(missing_ok=True)
    warnings = _list_warnings(policy, ingestion_result)
    if (
        ingestion_result.rejected or warnings
    ):  # The log gets no exact count, as it may be collected elsewhere.
        print(
            f"Enrolment needs review: see `otoflow site check` and {ingestion_result.audit_uri}.",
            file=sys.stderr,
        )
    return "; ".join([summary, *warnings])


def _list_warnings(policy: SitePolicy, ingestion_result: SiteIngestionResult) -> list[str]:
    warnings = [note.rstrip(".") for note in ingestion_result.label_notes]
    if ingestion_result.held_id_count:
        warnings.append(
            f"{ingestion_result.held_id_count} new patient ids are held back because they bring images "
            "that were charged under other ids (see `otoflow site merge-ids --help`)"
        )
    if ingestion_result.shared_image_count:
        warnings.append(
            f"{ingestion_result.shared_image_count} images are under more than one patient id "
            "(a person with two ids is charged as two patients)"
        )
    if policy.image_capacity and ingestion_result.image_count > policy.image_capacity:
        warnings.append(f"that is more than image_capacity, {policy.image_capacity}, so raise it")
    return warnings


def main(name: str, policy_file: str, recipe_text: str, gpus: str, ready_path: str = "") -> None:
    """Run the ingestion, and write its summary to the path `ready_path` unless that is empty."""
    exit_with_parent()
    ready_file = Path(ready_path) if ready_path else None
    try:
        summary = enrol_site(name, Path(policy_file), recipe_text, ready_file, int(gpus))
    except OtoflowError as error:
        print(error, file=sys.stderr)
        sys.exit(os.EX_CONFIG)
    if ready_file:
        write_atomically(ready_file, summary.encode(), durable=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
