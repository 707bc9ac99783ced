"""The real commands: with each step of both pipelines killed, on a full disk, and run concurrently."""

import itertools
import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from otoflow.data.synthetic import generate_site
from otoflow.promotion.overview import list_versions_and_events
from otoflow.registry.lookup import load_version
from tests.faults.crashes import SEED, requires_fault_sweep

pytestmark = requires_fault_sweep

RECIPE = "{encoder: {image_size: 64, pool: last_stage}, augmentation: {views: 1}}"


class CommandProcess:
    """A running `otoflow` command. Its processes are identified by a marker in their environment."""

    def __init__(self, arguments, scratch_directory):
        self._marker = uuid.uuid4().hex
        self._runs_directory = Path(os.environ["OTOFLOW_HOME"], "runs")
        self._earlier_logs = set(self._runs_directory.glob("*/run.log"))
        self._output_path = scratch_directory / f"{self._marker}.txt"
        with self._output_path.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "otoflow_cli", *map(str, arguments)],
                env=os.environ | {"OTOFLOW_TEST_MARK": self._marker, "TMPDIR": str(scratch_directory)},
                stdout=output,
                stderr=output,
            )

    def list_processes(self):
        all_processes = psutil.process_iter(["environ", "cmdline"])
        return [
            process for process in all_processes if self._marker in (process.info["environ"] or {}).values()
        ]

    def find_process(self, suffix):
        """Return the process with an argument that ends with `suffix`, or None."""
        for process in self.list_processes():
            if any(argument.endswith(suffix) for argument in process.info["cmdline"] or ()):
                return process
        return None

    def wait_for_step(self, step, cpu_seconds):
        """Return the step's process once it has used `cpu_seconds` more, or None if it ends sooner."""
        while self.process.poll() is None and not any(
            re.search(f"Executing task .*'{step}'", log.read_text())
            for log in set(self._runs_directory.glob("*/run.log")) - self._earlier_logs
        ):
            time.sleep(0.1)
        with suppress(psutil.NoSuchProcess):
            if task := self.find_process(step.replace("-", "_")):
                cpu_deadline = sum(task.cpu_times()[:2]) + cpu_seconds
                while task.status() != psutil.STATUS_ZOMBIE:
                    if sum(task.cpu_times()[:2]) >= cpu_deadline:
                        return task
                    time.sleep(0.03)
        return None

    def wait_for_exit(self):
        """Return the exit status and output. Assert that there is no traceback and no orphan process."""
        try:
            self.process.wait(900)
            deadline = time.monotonic() + 120
            while self.list_processes() and time.monotonic() < deadline:
                time.sleep(0.2)
        finally:
            orphans = self.list_processes()
            for process in orphans:
                process.kill()
        output = self._output_path.read_text()
        assert [process.info["cmdline"] for process in orphans] == []
        assert "Traceback" not in output, output
        return self.process.returncode, output


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return generate_site(tmp_path_factory.mktemp("pipelines") / "north", 24)


@pytest.fixture
def start_central_run(source, tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    return lambda: CommandProcess(["run", source, "--recipe", tmp_path / "recipe.yaml"], tmp_path)


@pytest.fixture
def start_federated_run(small_source, tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    (tmp_path / "settings.yaml").write_text("{labels: [normal, earwax_plug], rounds: 20, epsilon: 6}")
    arguments = [
        "federate",
        "--site",
        f"north={small_source}",
        "--budget",
        6,
        "--recipe",
        tmp_path / "recipe.yaml",
    ]
    return lambda: CommandProcess([*arguments, "--settings", tmp_path / "settings.yaml"], tmp_path)


def count_verified_versions():
    version_infos = list_versions_and_events()[0]
    for version_info in version_infos:
        load_version(version_info.version)[1].verify_checksums()
    return len(version_infos)


def read_spent_epsilon(cli):
    return json.loads(cli("privacy", "--json").stdout)["north"]["epsilon_spent"]


def kill_during_step(command, step, cpu_seconds, kill_command):
    """Kill the step's process, or the command if `kill_command` is set or the step has already ended."""
    task = command.wait_for_step(step, cpu_seconds)
    assert task or step == "register" or command.process.poll() is None, command.wait_for_exit()
    (command.process if kill_command or not task else task).kill()
    status, output = command.wait_for_exit()
    print(
        f"{step} after {cpu_seconds:.2f} s, {'in' if task else 'past'} the step: {output.splitlines()[-1:]}"
    )
    if task and not kill_command and status:
        assert re.search(f"error: .*{step.replace('-', '.')}.*killed", output), output


def test_each_central_step_is_killed(start_central_run):
    rng = random.Random(SEED)
    kill_modes = itertools.cycle(rng.sample([False, True], 2))
    for step, max_cpu_seconds in {
        "ingest": 2,
        "augment": 0.2,
        "train": 0.2,
        "evaluate": 0.5,
        "register": 0.5,
    }.items():
        kill_during_step(
            start_central_run(), step, rng.uniform(0, max_cpu_seconds), kill_command=next(kill_modes)
        )
        assert count_verified_versions() == 0 or step == "register"
    before = count_verified_versions()
    assert start_central_run().wait_for_exit()[0] == 0
    assert load_version("challenger")[0] == str(count_verified_versions()) == str(before + 1)


def test_each_federated_step_and_member_is_killed_and_the_run_is_charged_once(start_federated_run, cli):
    rng = random.Random(SEED)
    for step in ("federate-plan", "federate-rounds"):
        kill_during_step(start_federated_run(), step, rng.uniform(0, 1), kill_command=rng.random() < 0.5)

    command = start_federated_run()
    for member in ("north", "server"):
        assert command.wait_for_step("federate-rounds", rng.uniform(0, 0.3))
        command.find_process(f"kits/{member}").kill()
    kill_during_step(command, "federate-evaluate", rng.uniform(0, 0.5), kill_command=False)
    assert read_spent_epsilon(cli) == 6

    kill_during_step(start_federated_run(), "register", rng.uniform(0, 0.5), kill_command=rng.random() < 0.5)
    if not count_verified_versions():
        status, output = start_federated_run().wait_for_exit()
        assert status == 0, output
    assert (count_verified_versions(), read_spent_epsilon(cli)) == (1, 6)


def test_concurrent_runs_both_register(start_central_run):
    assert [command.wait_for_exit()[0] for command in (start_central_run(), start_central_run())] == [0, 0]
    assert count_verified_versions() == 2
    assert load_version("1")[1].spec.dataset == load_version("2")[1].spec.dataset


def test_concurrent_federations_share_one_budget(start_federated_run, cli):
    (first_status, _), (second_status, output) = sorted(
        command.wait_for_exit() for command in (start_federated_run(), start_federated_run())
    )
    assert (first_status, second_status) == (0, 1) and "budget_exhausted" in output
    assert (count_verified_versions(), read_spent_epsilon(cli)) == (1, 6)


def run_with_full_disk(start_command, disk, free_sizes):
    for free_bytes in free_sizes:
        disk.set_free_space(free_bytes)
        status, output = start_command().wait_for_exit()
        print(f"{free_bytes} bytes: {output.splitlines()[-1]}")
        assert status == 1 and re.search("No space left|disk is full", output) and str(disk.path) in output, (
            output
        )
        shutil.rmtree(disk.path / "home/runs", ignore_errors=True)
    disk.set_free_space(200 << 20)
    status, output = start_command().wait_for_exit()
    assert status == 0, output
    assert count_verified_versions() == 1


def test_a_run_recovers_from_a_full_disk(start_central_run, disk, monkeypatch):
    monkeypatch.setenv("OTOFLOW_HOME", str(disk.path / "home"))
    run_with_full_disk(start_central_run, disk, [1 << 20, 12 << 20, 60 << 20])


def test_a_federation_recovers_from_a_full_disk(start_federated_run, disk, monkeypatch, cli):
    monkeypatch.setenv("OTOFLOW_HOME", str(disk.path / "home"))
    run_with_full_disk(start_federated_run, disk, [4 << 20])
    assert read_spent_epsilon(cli) == 6
