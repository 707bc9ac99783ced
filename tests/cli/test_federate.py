"""`otoflow federate` and `otoflow privacy`, with a real server and a process for each site."""

import getpass
import json
import os
import sys
import time
from contextlib import nullcontext, suppress
from unittest.mock import Mock

import psutil
import pytest
from mlflow import MlflowClient

from otoflow.config.recipe import Encoder, Recipe
from otoflow.data.synthetic import CAMERAS, generate_site
from otoflow.errors import OtoflowError
from otoflow.federation.client.ingestion import ingest_site
from otoflow.federation.client.request_handler import Site
from otoflow.federation.protocol.messages import SiteRequest, unpack_message
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.federation.server.checkpoint import FederatedCheckpoint
from otoflow.privacy.accounting import compute_mu_squared
from otoflow.storage.store import open_store

ROUNDS = 80


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("federate")
    for seed, name in enumerate(["north", "south"]):
        generate_site(directory / name, 16, CAMERAS[name], seed)
    (directory / "recipe.yaml").write_text("augmentation: {views: 0}")
    (directory / "settings.yaml").write_text("labels: [normal, earwax_plug]")
    return directory


@pytest.fixture(scope="module")
def command(work_directory):
    return [
        *(
            "federate",
            "--site",
            f"north={work_directory / 'north'}",
            "--site",
            f"South={work_directory / 'south'}",
        ),
        *("--recipe", work_directory / "recipe.yaml", "--settings", work_directory / "settings.yaml"),
        *("--rounds", ROUNDS, "--epsilon", 6),
    ]


@pytest.fixture(scope="module")
def otoflow(cli, work_directory):
    return lambda *arguments, **options: cli(*arguments, **options, OTOFLOW_HOME=work_directory / "home")


def create_expected_statuses(spent, budget):
    budget_status = {"epsilon_spent": spent, "epsilon_budget": budget, "delta": 1e-5}
    return {"north": budget_status, "south": budget_status}


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture(scope="module")
def dry_run_result(otoflow, command):
    completed_process = otoflow(*command, "--budget", 5, "--dry-run", status=1)
    return completed_process, json.loads(otoflow("privacy", "--json").stdout)


@pytest.fixture(scope="module")
def resumed_run(otoflow, command, work_directory, dry_run_result):
    """A run in which a site, then the server, then the command are killed, and which is then resumed."""
    store = open_store(work_directory / "home" / "store")
    arguments = [sys.executable, "-m", "otoflow_cli", *map(str, command), "--budget", "8"]
    environment = os.environ | {"OTOFLOW_HOME": str(work_directory / "home"), "TMPDIR": str(work_directory)}

    def count_completed_rounds():
        keys = [key for key in store.keys("federation/runs") if key.endswith("/checkpoint")]
        return FederatedCheckpoint.load(store, keys[0].split("/")[2]).metadata.rounds if keys else 0

    def wait_for_more_rounds():
        target, deadline = count_completed_rounds() + 3, time.monotonic() + 600
        while count_completed_rounds() < target:
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)

    def kill_member(member):
        children = process.children()
        next(
            child
            for child in children
            if any(argument.endswith(f"kits/{member}") for argument in child.cmdline())
        ).kill()

    with psutil.Popen(arguments, env=environment) as process:
        try:
            for member in ("north", "server"):
                wait_for_more_rounds()
                kill_member(member)
            wait_for_more_rounds()
            remaining_processes = process.children(recursive=True)
        finally:
            process.kill()
    deadline = time.monotonic() + 120
    remaining_processes = list(filter(is_running, remaining_processes))
    while remaining_processes and time.monotonic() < deadline:
        time.sleep(0.2)
        remaining_processes = list(filter(is_running, remaining_processes))
    interrupted_at = count_completed_rounds()
    return remaining_processes, interrupted_at, otoflow(*command, "--quorum", 2)


def test_a_dry_run_shows_the_cost_and_the_refusal_and_charges_nothing(dry_run_result):
    completed_process, ledgers = dry_run_result
    assert "would cost ε = 6 " in completed_process.stdout
    assert "budget_exhausted" in completed_process.stdout
    assert ledgers == create_expected_statuses(0, 5)


def test_a_run_resumes_after_site_server_and_command_crashes_and_is_charged_once(resumed_run, otoflow):
    orphaned_processes, interrupted_at, resumed = resumed_run
    assert orphaned_processes == []
    assert 9 <= interrupted_at < ROUNDS
    assert "Resuming run" in resumed.stderr
    assert "Privacy: ε = 6 at δ = 1e-05 for each patient" in resumed.stdout
    assert "Registered version 1 (synthetic) as challenger" in resumed.stdout
    assert json.loads(otoflow("privacy", "--json").stdout) == create_expected_statuses(6, 8)


def test_mlflow_has_the_rounds_and_their_epsilon(resumed_run, work_directory):
    uri = f"sqlite:///{work_directory / 'home' / 'mlflow.db'}"
    client = MlflowClient(uri, uri)
    run = client.get_model_version("otoflow", "1").run_id
    curves = {
        name: {point.step: point.value for point in client.get_metric_history(run, name)}
        for name in ("epsilon", "loss", "sites_present")
    }
    assert client.get_run(run).info.status == "FINISHED"
    # The command may have been killed between a round's checkpoint and its point.
    assert len(curves["loss"]) >= ROUNDS - 1
    assert 0 < curves["epsilon"][1] < curves["epsilon"][ROUNDS] <= 6
    assert curves["sites_present"][ROUNDS] == 2


def test_the_version_predicts(resumed_run, otoflow, work_directory):
    image = next((work_directory / "north" / "images").iterdir())
    prediction = json.loads(otoflow("predict", image, "--model", "challenger", "--json").stdout)
    assert prediction["scores"].keys() == {"normal", "earwax_plug"}


def test_a_finished_run_is_not_resumed_and_an_option_cannot_raise_a_budget(resumed_run, otoflow, command):
    refused = otoflow(*command, "--budget", 100, status=1).stderr
    assert "keeps its budget of 8" in refused
    assert "exceed its privacy budget" in refused
    assert json.loads(otoflow("privacy", "--json").stdout) == create_expected_statuses(6, 8)


def test_a_site_without_patient_ids_is_refused_and_its_log_names_no_file(cli, tmp_path, home, jpeg):
    (tmp_path / "clinic" / "Normal").mkdir(parents=True)
    (tmp_path / "clinic" / "Normal" / "ann-smith.jpg").write_bytes(jpeg)
    refused = cli("federate", "--site", f"clinic={tmp_path / 'clinic'}", "--budget", 12, status=1)
    assert "--privacy-unit group" in refused.stderr
    assert "ann-smith" not in (home / "logs" / "clinic.log").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--site", "north"], "needs a name and a path"),
        (["--site", "a=.", "--site", "A=.."], "names a twice"),
        (["--site", "a=no-such-folder"], "does not exist"),
        (["--site", "a=.", "--epsilon", "0"], "epsilon"),
        (["--site", "a=."], "--budget"),
        (["--site", "a=.", "--statistics", "--rounds", "3"], "--rounds cannot be used with --statistics"),
        (["--site", "a=.", "--secure-aggregation"], "gains nothing"),
        (["--close", "../run"], "no federated run"),
    ],
)
def test_invalid_arguments_are_reported(cli, arguments, message):
    assert message in cli("federate", *arguments, status=1).stderr


@pytest.mark.parametrize(("backbone", "warned"), [("efficientnet_b0", False), ("fenet5", True)])
def test_only_a_backbone_change_triggers_the_batch_normalisation_warning(backbone, warned, monkeypatch):
    from otoflow.operations import federated_run as run
    from otoflow_api import federated

    first = Mock(spec=["spec"])
    first.spec.recipe, first.spec.privacy = Recipe(encoder=Encoder(pool="last_stage")), None
    monkeypatch.setattr(run, "_open_initial_model", lambda _: None if warned else first)
    monkeypatch.setattr(run, "estimate_run_cost", lambda *_: {})
    monkeypatch.setattr(federated, "log", Mock())
    federated.federate.__wrapped__(
        ["north"],
        admin_kit="kit",
        dry_run=True,
        first_model=1,
        settings={"public_first_model": True},
        recipe=f"encoder: {{backbone: {backbone}}}",
    )
    assert federated.log.warning.called == warned


def test_a_statistics_run_resumes_until_it_ends_and_can_be_closed(home, work_directory, monkeypatch, capsys):
    from otoflow.operations import federated_run as run
    from otoflow_api.federated import close_run
    from otoflow_api.federated_queries import collect_statistics
    from otoflow_cli.commands.federate_output import show_statistics

    recipe = "{encoder: {image_size: 64, pool: last_stage}, augmentation: {views: 0}}"
    policy = SitePolicy(
        name="north",
        source=str(work_directory / "north"),
        store=str(home / "north"),
        ledger=home / "north.db",
        epsilon_budget=12,
        image_capacity=None,
    )
    ingest_site(policy, Recipe.parse(recipe))
    site = Site(policy)
    dropped_steps = {"census"}

    class LossyTransport:
        def exchange_messages(self, requests, timeout):
            step = unpack_message(SiteRequest, requests["north"], "request")[0].task.step
            return {} if step in dropped_steps else {"north": site.handle_request(requests["north"])}

    def run_statistics_query():
        return collect_statistics.__wrapped__(["north"], admin_kit="kit", recipe=recipe, purpose="planning")

    monkeypatch.setattr(run, "_connect_to_sites", lambda *_: nullcontext(LossyTransport()))
    for _ in range(2):
        with pytest.raises(OtoflowError, match="paused"):
            run_statistics_query()
    [paused] = policy.open_ledger().get_statement().runs
    assert (paused.requester, paused.purpose) == (getpass.getuser(), "planning")
    assert close_run.__wrapped__(paused.name, admin_kit="kit")["north"].epsilon_spent == 0

    dropped_steps.clear()
    first, second = run_statistics_query(), run_statistics_query()
    assert first.cost.epsilon == 1 and first.statistics != second.statistics
    assert policy.open_ledger().get_spent_cost() == pytest.approx(2 * compute_mu_squared(1, 1e-5))
    show_statistics(first.statistics)
    assert "Patients or groups" in capsys.readouterr().out
