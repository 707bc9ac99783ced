import ssl
import subprocess
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

from otoflow.cluster.installation import InstallationOptions
from otoflow.config.recipe import Recipe
from otoflow.errors import OtoflowError
from otoflow.federation.protocol.plan import FederationSettings
from otoflow_cli.main import app


def run_submit(host, *arguments, **environment):
    """Run the command in this process, and return its result."""
    environment = {
        "KF_PIPELINES_TOKEN": "right",
        "OTOFLOW_CLUSTER": None,
        "KF_PIPELINES_CA_FILE": None,
    } | environment
    command = ["submit", "--host", host, *map(str, arguments)]
    return CliRunner().invoke(app, command, env=environment, catch_exceptions=False)


def get_submitted_run(server):
    """Return the last run's pipeline spec and arguments, after checking that the spec declares each one."""
    body = server.request_bodies["runs"]
    spec, arguments = body["pipeline_spec"]["pipeline_spec"], body["runtime_config"]["parameters"]
    types = {"STRING": str, "LIST": list, "STRUCT": dict, "BOOLEAN": bool}
    for name, value in arguments.items():
        assert isinstance(value, types[spec["root"]["inputDefinitions"]["parameters"][name]["parameterType"]])
    return spec, arguments


def get_pod_settings(server):
    """Return the distinct (image, pull secrets, pull policy) of the last run's tasks."""
    document = server.request_bodies["runs"]["pipeline_spec"]
    pods = document["platform_spec"]["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
    return {
        (
            executor["container"]["image"],
            *(secret["secretName"] for secret in pods[name].get("imagePullSecret", [])),
            pods[name].get("imagePullPolicy"),
        )
        for name, executor in document["pipeline_spec"]["deploymentSpec"]["executors"].items()
    }


def test_a_submitted_run_includes_the_pipeline_and_its_gpu_settings(cli, start_kubeflow):
    server = start_kubeflow()
    options = ["--recipe", "method-a", "--gpus", 2, "--node", "pool=gpu", "--namespace", "team"]
    result = cli("submit", "s3://images/clinic", "--host", server.host, *options, KF_PIPELINES_TOKEN="right")
    assert result.stdout == f"{server.host}/#/runs/details/r1\n"
    assert server.request_bodies["experiments"]["namespace"] == "team"
    spec, arguments = get_submitted_run(server)
    assert (arguments["accelerator_count"], arguments["node_selector"]) == ("2", {"pool": "gpu"})
    assert spec["pipelineInfo"]["name"] == "otoflow-central-gpu"
    assert Recipe.parse(arguments["recipe"]) == Recipe.load("method-a")


def test_a_schedule_makes_a_recurring_run(start_kubeflow):
    server = start_kubeflow()
    run_submit(server.host, "s3://images/clinic", "--schedule", "0 2 * * 0")
    assert server.request_bodies["recurringruns"]["trigger"]["cron_schedule"]["cron"] == "0 0 2 * * 0"
    assert server.request_bodies["recurringruns"]["no_catchup"]
    result = run_submit(server.host, "--upgrade-schedules", "--images", "registry.example")
    assert result.stdout == f"{server.host}/#/recurringrun/details/s2\n"


def test_tasks_use_the_installations_images_and_never_a_public_registry(start_kubeflow, tmp_path):
    server = start_kubeflow()
    (tmp_path / "kustomization.yaml").touch()
    (tmp_path / "choices.json").write_bytes(
        InstallationOptions(images="a.example/ent", pull_secret="registry").to_json()
    )
    image = f"components:{version('otoflow')}"

    assert "No registry is known" in run_submit(server.host, "s3://images").stderr
    assert get_pod_settings(server) == {(f"otoflow/{image}", "Never")}
    run_submit(server.host, "s3://images", "--gpus", 1, OTOFLOW_CLUSTER=str(tmp_path))
    assert get_pod_settings(server) == {
        (f"a.example/ent/{image}{suffix}", "registry", None) for suffix in ("", "-cuda")
    }
    run_submit(server.host, "s3://images", "--folder", tmp_path, OTOFLOW_IMAGE="b.example/custom:1")
    assert get_pod_settings(server) == {("b.example/custom:1", "registry", None)}
    run_submit(server.host, "s3://images", "--images", "c.example", "--pull-secret", "other")
    assert get_pod_settings(server) == {(f"c.example/{image}", "other", None)}


def test_sites_select_the_federated_pipeline(start_kubeflow, tmp_path):
    server = start_kubeflow()
    (tmp_path / "settings.yaml").write_text("{epsilon: 5, rounds: 12}")
    options = ["--epsilon", 3, "--settings", tmp_path / "settings.yaml", "--purpose", "A trial"]
    run_submit(server.host, "--site", "North", "--site", "south", *options)
    spec, arguments = get_submitted_run(server)
    assert spec["pipelineInfo"]["name"] == "otoflow-federated"
    assert (arguments["sites"], arguments["purpose"]) == (["north", "south"], "A trial")
    settings = FederationSettings.from_yaml(arguments["settings"], "settings")
    assert (settings.epsilon, settings.rounds) == (3, 12) and arguments["requester"]


def test_a_private_certificate_authority_is_trusted_only_when_named(start_kubeflow, find_program, tmp_path):
    certificate_path, key_path = tmp_path / "ca.pem", tmp_path / "key.pem"
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    options += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [find_program("openssl"), "req", *options.split(), "-keyout", key_path, "-out", certificate_path],
        check=True,
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate_path, key_path)
    server = start_kubeflow(context)

    with pytest.raises(OtoflowError, match=r"is not trusted.*--ca-file"):
        run_submit(server.host, "s3://images")
    with pytest.raises(OtoflowError, match="not a readable PEM certificate"):
        run_submit(server.host, "s3://images", "--ca-file", key_path)
    assert run_submit(server.host, "s3://images", "--ca-file", certificate_path).stdout.endswith("/r1\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["images"], "a pod cannot read your disk"),
        ([], "give a SOURCE"),
        (["s3://images", "--site", "north"], "SOURCE cannot be used with --site"),
        (["s3://images", "--epsilon", "3"], "--epsilon cannot be used with SOURCE"),
        (["--site", "north=images"], "north=images"),
        (["--site", "north", "--schedule", "0 2 * * 0"], "--new-cohorts-only"),
        (["s3://images", "--upgrade-schedules"], "cannot be used with --upgrade-schedules"),
        (["s3://images", "--folder", "misspelt"], "holds no installation"),
    ],
)
def test_invalid_arguments_submit_nothing(start_kubeflow, arguments, cause):
    server = start_kubeflow()
    with pytest.raises(OtoflowError, match=cause):
        run_submit(server.host, *arguments)
    assert not server.request_bodies


def test_a_wrong_token_and_a_wrong_endpoint_are_reported(start_kubeflow):
    server = start_kubeflow()
    with pytest.raises(OtoflowError, match=r"401.*create token default-editor"):
        run_submit(server.host, "s3://images", KF_PIPELINES_TOKEN="wrong")
    for argument in ("s3://images", "--upgrade-schedules"):
        with pytest.raises(OtoflowError, match="not as the Pipelines API does"):
            run_submit(f"{server.host}/login", argument)
    assert not server.request_bodies
