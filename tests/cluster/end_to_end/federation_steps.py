"""The end-to-end steps of the installation and its sites. Each returns a summary of what it observed."""

from functools import partial

from otoflow.cluster.bundles import get_site_namespace
from otoflow.cluster.installation import PLATFORM_NAMESPACE, SERVING_NAMESPACE
from otoflow.monitoring.federation_status import RUNS_PREFIX, RunProgress
from otoflow.storage.cached_reader import CachedDocumentReader
from otoflow.storage.store import open_store
from tests.cluster.end_to_end import environment
from tests.cluster.end_to_end.kubectl import require_condition, wait_until
from tests.cluster.end_to_end.scenario import copy_files, request_prediction

DRY_RUN_COMMAND = "otoflow federate --admin-kit=/kit --dry-run --epsilon=1"


def install_platform(scenario):
    scenario.run_otoflow("cluster", "init")
    for site in scenario.sites:
        options = ["--budget", 12, "--privacy-unit", "group" if scenario.real_sources else "patient"]
        if not scenario.get_bundle_directory(site).exists():
            scenario.run_otoflow(
                "site", "add", site, *options, *["--predictor"] * (site == scenario.sites[0])
            )
        scenario.kubectl.apply_directory(scenario.get_bundle_directory(site) / "storage")
    scenario.kubectl.apply_directory(scenario.installation_directory)
    scenario.kubectl.wait_until_ready(PLATFORM_NAMESPACE, "minio", "postgres", "mlflow", "flare")
    scenario.kubectl.wait_until_ready(SERVING_NAMESPACE, "deployer")
    return "SeaweedFS, PostgreSQL, MLflow, the federation server and the deployer are ready"


def migrate_store(scenario):
    """Upload the second site's images to MinIO, and then apply its bundle over that Deployment."""
    site = scenario.sites[1]
    source = scenario.get_site_source(site)
    with environment.run_minio(scenario.kubectl, get_site_namespace(site), "images") as bucket:
        file_count = copy_files(source, bucket)
    scenario.kubectl.apply_directory(scenario.get_bundle_directory(site))
    scenario.kubectl.wait_until_ready(get_site_namespace(site), "minio")
    with scenario.open_bucket(site, "upload", "s3://images") as bucket:
        require_condition(bucket.keys() == open_store(source).keys(), "the migration changed the keys")
    return f"applying {site}'s bundle replaced its MinIO, and migrated all {file_count} files"


def enrol_sites(scenario):
    kubectl, site = scenario.kubectl, scenario.sites[0]
    namespace = get_site_namespace(site)
    kubectl.apply_directory(scenario.get_bundle_directory(site))
    for name in ("site", "predictor"):  # Until they have files, these would only poll or restart.
        kubectl.scale_deployment(namespace, name, 0)
    source = scenario.get_site_source(site)
    kubectl.wait_until_ready(namespace, "minio")
    file_count = scenario.upload_files(site, source, "s3://images")
    kubectl.scale_deployment(namespace, "site", 1)
    for name in scenario.sites:
        kubectl.wait_until_ready(get_site_namespace(name), "site")
        scenario.run_in_site(name, "otoflow", "site", "check")
    return f"both sites are enrolled, {site} from {file_count} uploads, and pass `otoflow site check`"


def run_federation(scenario):
    kubectl, interrupted_site = scenario.kubectl, scenario.sites[-1]
    command = f"otoflow federate --admin-kit=/kit --quorum=2 --site={' --site='.join(scenario.sites)}"
    environment.start_task(kubectl, "federate", command)

    def list_requests(site):
        environment.read_task_log(kubectl, "federate")
        return scenario.list_requests(site)

    for site in scenario.sites:
        (request,) = wait_until(f"the request at {site}", partial(list_requests, site), interval=10)
        require_condition(
            scenario.read_ledger_status(site) == (0, 0), f"{site} was charged before it approved the run"
        )
        scenario.run_in_site(site, "otoflow", "site", "approve", request["run"], "--by", "administrator")
    with scenario.open_bucket(None, "pipeline", "s3://store") as store:

        def get_progress():
            environment.read_task_log(kubectl, "federate")
            return next(
                (run for run in CachedDocumentReader(store, RUNS_PREFIX, RunProgress).read() if run.round),
                None,
            )

        wait_until("the first round", get_progress, interval=0.5)
        kubectl(
            "delete", "pod", "-n", get_site_namespace(interrupted_site), "-l", "app=site", "--grace-period=1"
        )
        progress_at_deletion = get_progress()
        require_condition(
            progress_at_deletion.round < progress_at_deletion.rounds,
            "the rounds were over before the pod was deleted",
        )
        output = wait_until("the run", lambda: environment.read_task_log(kubectl, "federate"), 1800)
        final_progress = get_progress()
    require_condition(
        final_progress.last_round[interrupted_site] == final_progress.rounds,
        f"{interrupted_site} did not come back: {final_progress}",
    )
    require_condition("Registered version 1" in output, output)
    ledgers = {site: scenario.read_ledger_status(site) for site in scenario.sites}
    require_condition(
        all(7.9 < spent <= 8 and runs == 1 for spent, runs in ledgers.values()), f"ledgers: {ledgers}"
    )
    print(output)
    return (
        f"version 1 is registered; {interrupted_site}'s pod, deleted in round "
        f"{progress_at_deletion.round + 1} of {progress_at_deletion.rounds}, answered the last, and its "
        f"ledger holds one run at ε = {ledgers[interrupted_site][0]:.4g}"
    )


def serve_at_site(scenario):
    site, export_directory = scenario.sites[0], scenario.kubectl.scratch_directory / "exported"
    namespace = get_site_namespace(site)
    if not export_directory.exists():
        scenario.run_with_registry("export", export_directory, "--model", "1")
    scenario.upload_files(site, export_directory, "s3://models/current")
    scenario.kubectl.scale_deployment(namespace, "predictor", 1)
    scenario.kubectl.wait_until_ready(namespace, "predictor")
    token = (scenario.get_bundle_directory(site) / "passwords/operator").read_text()
    with scenario.kubectl.forward_port(namespace, "service/predictor", 8080) as url:
        prediction = request_prediction(url, token, min(scenario.get_site_source(site).rglob("*.jp*g")))
    require_condition(prediction["scores"], f"no scores in {prediction}")
    return (
        f"{site}'s own predictor serves the private version 1, and scores {len(prediction['scores'])} labels"
    )


def renew_and_remove_sites(scenario):
    kubectl = scenario.kubectl
    renewed, removed = scenario.sites
    ledger_status = scenario.read_ledger_status(renewed)
    scenario.run_otoflow("site", "renew", renewed)
    scenario.run_otoflow("site", "remove", removed)
    for directory in (scenario.installation_directory, scenario.get_bundle_directory(renewed)):
        kubectl.apply_directory(directory)
    kubectl.wait_until_ready(PLATFORM_NAMESPACE, "flare")
    kubectl.wait_until_ready(get_site_namespace(renewed), "site")
    environment.run_task(kubectl, "contact-renewed", f"{DRY_RUN_COMMAND} --site={renewed}")
    require_condition(scenario.read_ledger_status(renewed) == ledger_status, "the renewal changed the ledger")
    # It fails after a timeout of four minutes, which the following steps overlap.
    environment.start_task(kubectl, "contact-removed", f"{DRY_RUN_COMMAND} --site={removed}")
    return f"{renewed} answers with its renewed kit and the same ledger"


def check_removed_site(scenario):
    removed = scenario.sites[1]
    read_log = partial(environment.read_task_log, scenario.kubectl, "contact-removed", "Failed")
    log = wait_until("the task contact-removed", read_log)
    require_condition(f"no line to {removed}" in log, log)
    require_condition(
        scenario.kubectl.get(get_site_namespace(removed), "pvc", "ledger"), "the removal lost the ledger"
    )
    return f"{removed}, removed, cannot join, and keeps its ledger"
