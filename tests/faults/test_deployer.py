"""The deployer killed during a rollout, against a real API server. The test simulates KServe's controller."""

import threading
from contextlib import contextmanager

import pytest

from otoflow.promotion.history import PromotionHistory
from otoflow.promotion.promote import promote_version
from otoflow_serving.deployer.namespace import NamespaceClient
from otoflow_serving.deployer.rollout import Deployer, DeployerSettings
from otoflow_serving.deployer.service import InferenceServiceClient
from tests.faults.crashes import requires_fault_sweep, run_in_child, run_to_completion, sample_crash_points
from tests.serving.test_deployer import SimulatedCluster, get_predictor_version

pytest_plugins = ["tests.plugins.mlflow_registry"]


def run_first_reconciliation(namespace, kubeconfig, template, ready_timeout):
    """Run the first reconciliation of a newly started deployer."""
    settings = DeployerSettings(interval=0.2, canary_seconds=0.1, ready_timeout=ready_timeout)
    Deployer(
        InferenceServiceClient(NamespaceClient.connect(namespace, kubeconfig), template), settings
    ).reconcile(reapply=True)


@contextmanager
def run_controller(cluster):
    stop = threading.Event()

    def run_controller_loop():
        while not stop.wait(0.2):
            cluster.run_controller_step()

    thread = threading.Thread(target=run_controller_loop)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize(
    "broken", [pytest.param(False, marks=requires_fault_sweep), True], ids=["sound", "broken"]
)
def test_the_next_deployer_finishes_the_rollout_or_its_reversal(kube_apiserver, home_registry, broken):
    cluster = SimulatedCluster(kube_apiserver, "Standard")
    cluster.reconcile()
    arguments = (
        cluster.admin.name,
        cluster.kubeconfig,
        cluster.deployer.service.template,
        0.3 if broken else 300,
    )

    def roll_out(crash_point):
        served_version = home_registry.champion
        new_version = home_registry.add_version(served_version)
        promote_version(new_version)
        cluster.broken_versions |= {new_version} if broken else set()
        with run_controller(cluster):
            result = (
                run_to_completion(run_first_reconciliation, *arguments)
                if crash_point is None
                else run_in_child(run_first_reconciliation, *arguments, crash_point=crash_point)
            )
        for _ in ("the rollout", "the reversal"):
            cluster.reconcile()
        champion = served_version if broken else new_version
        assert (home_registry.champion, get_predictor_version(cluster.spec["predictor"])) == (
            champion,
            champion,
        )
        assert "canary" not in cluster.spec
        states = [home_registry.get_tags(version)["deployment"] for version in (served_version, new_version)]
        if broken:
            assert states[0] == "serving" and states[1].startswith("not ready")
            actions = [event.action for event in PromotionHistory.read(home_registry.client).events[-2:]]
            assert actions == ["promoted", "reverted"]
        else:
            assert states == [f"replaced by version {new_version}", "serving"]
        return result

    for crash_point in sample_crash_points(roll_out(None).effect_count, 1, 6):
        roll_out(crash_point)
