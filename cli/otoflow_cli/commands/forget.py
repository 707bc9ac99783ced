import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from otoflow import settings
from otoflow.errors import OtoflowError
from otoflow_cli.options import Json
from otoflow_cli.terminal import escape_control_characters, print_note, print_table

if TYPE_CHECKING:
    from otoflow.operations.erasure_workflow import ErasureReport
    from otoflow.operations.patient_erasure import PatientErasure
    from otoflow.storage.store import Store

PolicyFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="At a hospital's own site: its policy file.")
]


def forget(
    patient: Annotated[str, typer.Argument(help="The id, as in the label file or the DICOM files.")],
    source: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose patient it is, if several sources use the id.")
    ] = None,
    everywhere: Annotated[bool, typer.Option("--everywhere", help="Erase the id in every source.")] = False,
    in_advance: Annotated[
        bool, typer.Option("--in-advance", help="Blocklist an id that is not ingested yet.")
    ] = False,
    policy: PolicyFile = None,
    feedback_store: Annotated[
        str | None,
        typer.Option(metavar="STORE", help="The endpoint's OTOFLOW_STORE, if it is not this command's."),
    ] = None,
    runs: Annotated[
        str | None, typer.Option(metavar="s3://BUCKET/PREFIX", help="On Kubeflow: the pipeline root.")
    ] = None,
    no_kubeflow: Annotated[
        bool, typer.Option("--no-kubeflow", help="The store is a bucket, but Kubeflow never ran on it.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Erase a patient who withdrew consent, and list the models that were trained on them.

    The exit status is 1 if any of the patient's data may be left.
    """
    from otoflow.data.feedback import FeedbackStore
    from otoflow.federation.protocol.policy import SitePolicy
    from otoflow.operations import patient_erasure
    from otoflow.operations.erasure_workflow import ErasureReport, complete_erasure
    from otoflow.operations.local_sites import load_local_policies
    from otoflow.storage.store import open_store

    if source and everywhere:
        raise OtoflowError("give --source or --everywhere, not both")
    if runs and (policy or no_kubeflow):
        raise OtoflowError("--runs cannot be combined with --policy or --no-kubeflow")
    endpoint_store = open_store(feedback_store)
    if feedback_store and not FeedbackStore(endpoint_store).has_served_answers():
        raise OtoflowError(
            f"no endpoint has used {feedback_store}, so nothing was erased; check --feedback-store"
        )
    if policy:
        erasure = patient_erasure.erase_patient(
            patient, None, [SitePolicy.load(policy)], source, everywhere, in_advance, endpoint_store
        )
        report = ErasureReport(erasure.page_count, erasure.problems)
    else:
        _check_home_exists()
        store = open_store()
        pipeline_root = _open_pipeline_root(runs) if runs else None
        erasure = patient_erasure.erase_patient(
            patient,
            store,
            list(load_local_policies().values()),
            source,
            everywhere,
            in_advance,
            endpoint_store,
        )
        report = complete_erasure(erasure, store, pipeline_root)

    problems = list(report.problems)
    if "://" in settings.get_store_uri() and erasure.uses and not (policy or runs or no_kubeflow):
        problems.append(
            "Kubeflow's artifacts hold thumbnails and labels: run this again with --runs and the pipeline "
            "root, or with --no-kubeflow if it never ran on this store"
        )
    if as_json:
        _print_json(erasure, report, problems)
    else:
        _print_summary(erasure, report)
    for site in erasure.other_feedback_sites:
        print_note(
            f"Feedback of {site} has this id. If that is the same person, repeat with --source {site}."
        )
    for backup in report.unreachable_backups:
        print_note(
            f"The backup {backup} is not reachable. A restore on this machine will repeat the erasure."
        )
    if problems:
        listing = "".join(f"\n  {problem}" for problem in problems)
        raise OtoflowError(f"the erasure is incomplete; fix this and run the command again:{listing}")


def reapply_erasures(policy: PolicyFile = None) -> None:
    """Repeat every recorded erasure, after a store was restored from a backup."""
    from otoflow.data.provenance import Withdrawals
    from otoflow.federation.protocol.policy import SitePolicy
    from otoflow.ingestion.image_erasure import ErasureLog
    from otoflow.operations import restoration
    from otoflow.storage.store import open_store

    if policy:
        stores = [open_store(SitePolicy.load(policy).store)]
    else:
        _check_home_exists()
        stores = [open_store(), *restoration.list_stores(settings.get_home_directory())[1:]]
    log = ErasureLog()
    for store in stores:
        restoration.reapply_erasures(store, log, stores[0])
    if log.problems:
        raise OtoflowError(f"the erasure is incomplete: {'; '.join(log.problems)}")
    for store in stores:
        print(
            escape_control_characters(
                f"{store.uri}: {len(Withdrawals.read(store).uses)} blocklisted ids, none stored."
            )
        )


def _check_home_exists() -> None:
    store_uri = settings.get_store_uri()
    if not (
        "://" in store_uri or settings.get_home_directory().is_dir() or Path(store_uri).expanduser().is_dir()
    ):
        raise OtoflowError(
            f"there is no home at {settings.get_home_directory()}, so nothing was erased; set "
            "OTOFLOW_HOME to the right "
            "one, or create that directory to blocklist an id before the first ingestion"
        )


def _open_pipeline_root(uri: str) -> Store:
    """Return the store of Kubeflow's artifacts. RUNS_AWS_* variables override AWS_* for its server.

    Kubeflow displays its default root as `minio://...`, so any scheme here means an S3 bucket.
    """
    from otoflow.storage.s3 import BucketStore
    from otoflow.storage.store import open_store

    overrides = {
        name.removeprefix("RUNS_"): value
        for name, value in os.environ.items()
        if name.startswith("RUNS_AWS_")
    }
    return BucketStore(uri, os.environ | overrides) if "://" in uri else open_store(uri)


def _list_use_names(erasure: PatientErasure, kind: str) -> list[str]:
    return sorted({use.name for use in erasure.uses if use.kind == kind})


def _print_json(erasure: PatientErasure, report: ErasureReport, problems: list[str]) -> None:
    result = {
        "images": erasure.image_count,
        "pages": report.page_count,
        "feedback": erasure.feedback_count,
        "sources": erasure.sources,
        "datasets": _list_use_names(erasure, "data set"),
        "federated_runs": _list_use_names(erasure, "run"),
        "models": [model.model_dump() for model in report.models or ()],
        "stopped_runs": report.stopped_runs,
        "problems": problems,
    }
    print(json.dumps(result))


def _print_summary(erasure: PatientErasure, report: ErasureReport) -> None:
    if erasure.image_count:
        verb = "Partly erased" if erasure.problems else "Erased"
        print(
            escape_control_characters(
                f"{verb} {erasure.image_count} images and their features ({', '.join(erasure.sources)})."
            )
        )
    elif not erasure.problems:
        print("The store holds no image of this patient.")
    dataset_count = len(_list_use_names(erasure, "data set"))
    federated_runs = _list_use_names(erasure, "run")
    print(
        f"Data set versions that had them: {dataset_count}. Audits and previews deleted: {report.page_count}."
    )
    print(f"Verdicts deleted from feedback: {erasure.feedback_count}.")
    print("They will not be ingested again. The source's own files are untouched, and no ε is refunded.")
    for run in report.stopped_runs:
        print(f"Run {run} was using the patient, and has ended.")
    if federated_runs:
        print(f"\nThey took part in these federated runs; tell the coordinator: {', '.join(federated_runs)}")
    if report.models:
        print("\nThese versions still hold what they learnt. Train again to replace them:")
        rows = ((model.version, ", ".join(model.aliases), model.use) for model in report.models)
        print_table(["Version", "Alias", "Was"], rows)
        print("The gate refuses each one that was fitted to them. A champion is served until it is replaced.")
    elif report.models is None and erasure.uses and "://" in settings.get_store_uri() and not federated_runs:
        print("No registry was consulted; set MLFLOW_TRACKING_URI to list the versions that used them.")
    elif not (federated_runs or report.problems):
        print("No registered model used them.")
