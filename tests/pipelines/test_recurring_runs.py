import copy

import pytest

from otoflow.errors import OtoflowError
from otoflow_pipelines.compile import PIPELINES_BY_NAME
from otoflow_pipelines.recurring_runs import upgrade_recurring_runs
from otoflow_pipelines.submit import KubeflowClient
from otoflow_pipelines.task_images import TaskImages

NEW_IMAGE = "registry.example/components:9.0"


def create_client(server, image):
    return KubeflowClient(server.host, "team", TaskImages(image), "right")


@pytest.fixture
def server(start_kubeflow):
    """A server with a disabled recurring run s1 as release 0.2.0 created it, and another team's run."""
    server = start_kubeflow()
    create_client(server, "registry.example/components:0.2.0").submit_pipeline(
        PIPELINES_BY_NAME["otoflow-central-gpu"],
        {"sources": ["s3://images"], "accelerator_count": 2},
        "0 2 * * 0",
    )
    server.recurring_runs["s1"]["status"] = "DISABLED"
    server.recurring_runs["s1"]["trigger"]["cron_schedule"] |= {
        "start_time": "2020-01-01T00:00:00Z",
        "end_time": "2099-01-01T00:00:00Z",
    }
    other_run = {"recurring_run_id": "other", "pipeline_spec": {"pipelineInfo": {"name": "other"}}}
    server.recurring_runs = {"other": other_run} | server.recurring_runs
    return server


def test_an_old_recurring_run_is_replaced_once_and_keeps_its_settings(server):
    client = create_client(server, NEW_IMAGE)
    assert upgrade_recurring_runs(client) == [f"{server.host}/#/recurringrun/details/s2"]
    assert set(server.recurring_runs) == {"other", "s2"}
    run = server.recurring_runs["s2"]
    assert f"{NEW_IMAGE}-cuda" in str(run["pipeline_spec"]) and "components:0.2.0" not in str(run)
    assert run["runtime_config"]["parameters"] == {"sources": ["s3://images"], "accelerator_count": "2"}
    assert run["trigger"] == {
        "cron_schedule": {"cron": "0 0 2 * * 0", "end_time": "2099-01-01T00:00:00+00:00"}
    }
    assert (run["display_name"], run["status"]) == ("otoflow-central-gpu (0 2 * * 0)", "DISABLED")
    assert upgrade_recurring_runs(client) == []


def test_an_interrupted_upgrade_creates_no_duplicate(server):
    old_run = copy.deepcopy(server.recurring_runs["s1"])
    upgrade_recurring_runs(create_client(server, NEW_IMAGE))
    server.recurring_runs["s1"] = old_run
    upgrade_recurring_runs(create_client(server, NEW_IMAGE))
    assert set(server.recurring_runs) == {"other", "s2"}


def test_nothing_is_replaced_without_a_registry_or_with_an_unknown_parameter(server):
    with pytest.raises(OtoflowError, match="no registry is known"):
        upgrade_recurring_runs(create_client(server, "otoflow/components:9.0"))
    server.recurring_runs["s1"]["runtime_config"]["parameters"]["colour"] = "red"
    with pytest.raises(OtoflowError, match="parameter colour"):
        upgrade_recurring_runs(create_client(server, NEW_IMAGE))
    assert set(server.recurring_runs) == {"other", "s1"}
