"""The end-to-end scenario, on a disposable cluster that has the built images. It leaves its pods running."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from tests.cluster.end_to_end import environment, federation_steps, serving_steps
from tests.cluster.end_to_end.kubectl import Kubectl, ScenarioError, require_condition
from tests.cluster.end_to_end.scenario import ClusterScenario

# The private version is served at a site only. Its noise can make the gate inconclusive by chance.
STEPS = (
    federation_steps.install_platform,
    federation_steps.migrate_store,
    federation_steps.enrol_sites,
    federation_steps.run_federation,
    federation_steps.serve_at_site,
    federation_steps.renew_and_remove_sites,
    serving_steps.train_centrally,
    serving_steps.serve_champion,
    serving_steps.scrape_metrics,
    serving_steps.detect_drift,
    serving_steps.serve_adaptation,
    federation_steps.check_removed_site,
)
STEP_NAMES = [step.__name__ for step in STEPS]


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.cluster.end_to_end", description=__doc__)
    parser.add_argument("--kubeconfig", type=Path, required=True, help="never taken from the environment")
    parser.add_argument("--crds", type=Path, help="a directory of schemas to install first")
    parser.add_argument(
        "--images", type=Path, nargs=2, help="the federated sites' images (default: generated)"
    )
    parser.add_argument("--volumes", type=Path, help="a new directory for volumes, on a local node")
    parser.add_argument("--scratch", type=Path, help="the installation's parent (default: a new directory)")
    parser.add_argument(
        "--resume", choices=STEP_NAMES, help="the step to resume from, with the same --scratch"
    )
    parser.add_argument("--until", choices=STEP_NAMES, default=STEP_NAMES[-1], help="the last step to run")
    return parser.parse_args()


def prepare_cluster(kubectl, options):
    require_condition(
        not kubectl.get("default", "namespace", "otoflow"), "this cluster has otoflow already; use a new one"
    )
    if options.crds:
        environment.install_schemas(kubectl, options.crds)
    if options.volumes:
        environment.create_volumes(kubectl, options.volumes, 6)


def main():
    options = parse_arguments()
    require_condition(
        options.kubeconfig.is_file(),
        f"{options.kubeconfig} is not a file; name the kubeconfig of a disposable cluster",
    )
    scratch_directory = (options.scratch or Path(tempfile.mkdtemp(prefix="otoflow-end-to-end-"))).resolve()
    scratch_directory.mkdir(parents=True, exist_ok=True)
    print(f"The installation is in {scratch_directory}/cluster", flush=True)
    kubectl = Kubectl(options.kubeconfig, scratch_directory)
    if not options.resume:
        prepare_cluster(kubectl, options)
    scenario = ClusterScenario(kubectl, tuple(options.images or ()))
    first_index = STEP_NAMES.index(options.resume or STEP_NAMES[0])
    for step in STEPS[first_index : STEP_NAMES.index(options.until) + 1]:
        start = time.monotonic()
        try:
            summary = step(scenario)
        except BaseException:
            print(kubectl("get", "pods", "--all-namespaces", check=False))
            print(f"To continue, add: --scratch {scratch_directory} --resume {step.__name__}", flush=True)
            raise
        print(f"ok {step.__name__:<23}{time.monotonic() - start:4.0f} s  {summary}", flush=True)


try:
    main()
except ScenarioError as failure:
    sys.exit(f"FAILED: {failure}")
