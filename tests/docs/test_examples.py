"""The tutorial's blocks and then the API page's, run in order in one directory, as a reader would."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def shell_options(pipeline_home, tmp_path_factory):
    """The reader's shell. The tutorial draws the images of `sites`, so their features are at hand."""
    directory = tmp_path_factory.mktemp("reader")
    for store in ("store", "sites/north/store", "sites/south/store"):
        shutil.copytree(pipeline_home / "store/features", directory / ".otoflow" / store / "features")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {"cwd": directory, "env": os.environ | {"PATH": path, "OTOFLOW_HOME": str(directory / ".otoflow")}}


def extract_code_blocks(tokens, language):
    return [token.content for token in tokens if token.type == "fence" and token.info == language]


def run_command(command, shell_options):
    done = subprocess.run(command, **shell_options, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


@pytest.fixture(scope="module")
def tutorial_outputs(shell_options, parse_page, find_program, run_server_process, find_free_port):
    """What each line printed, by the line."""
    find_program("curl")
    port, printed = str(find_free_port()), {}
    with ExitStack() as servers:
        for line in "".join(extract_code_blocks(parse_page("docs/tutorial.md"), "sh")).splitlines():
            if line.startswith("otoflow serve"):
                command = ["sh", "-c", f"exec {line.replace('8080', port)} --grpc-port 0"]
                servers.enter_context(
                    run_server_process(command, f"http://127.0.0.1:{port}/v2/health/ready", **shell_options)
                )
            else:
                printed[line] = run_command(["sh", "-c", line.replace("8080", port)], shell_options)
    return printed


def get_command_output(outputs, command_prefix):
    [printed] = (text for line, text in outputs.items() if f"{line}\n".startswith(command_prefix))
    return printed


def test_the_tutorial_trains_a_model_that_finds_what_was_drawn(tutorial_outputs):
    assert "Registered version 1 (synthetic) as challenger." in get_command_output(
        tutorial_outputs, "otoflow run"
    )
    assert re.search(
        r"infected.jpg: acute_otitis_media [\d.]+\n",
        get_command_output(tutorial_outputs, "otoflow predict images/samples\n"),
    )
    [answer] = json.loads(get_command_output(tutorial_outputs, "curl"))["predictions"]
    assert (answer["labels"], answer["model_version"]) == (["acute_otitis_media"], "1")


def test_the_tutorial_spends_privacy_once_and_ends_on_the_first_champion(tutorial_outputs):
    assert "Privacy: ε = 8 at δ = 1e-05 for each patient." in get_command_output(
        tutorial_outputs, "otoflow federate"
    )
    assert (
        len(
            re.findall(
                r"(north|south) +patient +8 +12 ", get_command_output(tutorial_outputs, "otoflow privacy")
            )
        )
        == 2
    )
    assert "Version 1 is champion again, in place of version 2." in get_command_output(
        tutorial_outputs, "otoflow rollback"
    )
    assert "These versions still hold what they learnt" in get_command_output(
        tutorial_outputs, "otoflow forget"
    )


def test_the_third_hospital_gets_reviews_and_then_findings(tutorial_outputs):
    assert re.search(r"Need review: (\d+)/\1\n", get_command_output(tutorial_outputs, "otoflow evaluate"))
    assert re.search(r"Serous otitis media +new ", get_command_output(tutorial_outputs, "otoflow adapt"))
    assert "glue-ear.jpg: serous_otitis_media" in get_command_output(
        tutorial_outputs, "otoflow predict images/samples-east"
    )


def test_its_run_computed_no_cached_feature_again(tutorial_outputs, shell_options, pipeline_home):
    def read_write_times(store):
        return {file.relative_to(store): file.stat().st_mtime_ns for file in store.rglob("features/*/*.npy")}

    now = read_write_times(shell_options["cwd"] / ".otoflow/store")
    assert now and now.items() <= read_write_times(pipeline_home / "store").items()


def test_its_home_can_be_moved(tutorial_outputs, shell_options, cli, tmp_path):
    home = shell_options["cwd"] / ".otoflow"
    moved = shutil.copytree(home, tmp_path / "moved home", ignore=shutil.ignore_patterns("store", "runs"))
    aside = home.rename(home.with_name("aside"))
    try:
        done = cli("predict", shell_options["cwd"] / "images/samples/infected.jpg", OTOFLOW_HOME=moved)
        assert "acute_otitis_media" in done.stdout and not home.exists()
    finally:
        aside.rename(home)


STATE_SCRIPT = """
import logging, os, signal, sys, threading
import otoflow_api
def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    streams, root = (sys.stdout, sys.stderr), logging.getLogger()
    logs = root.level, root.handlers[:]
    return dict(os.environ), os.getcwd(), handlers, streams, logs, threading.enumerate()
before = state()
"""
CHECKS_SCRIPT = """
assert state() == before
assert not {"kfp", "mlflow", "nvflare", "tensorflow"} & sys.modules.keys()
assert version.data.dataset == data.dataset and version.report.is_file()
assert version.metrics["macro_f1"].value > 0.8
assert cost.epsilon == 3 and [site.epsilon_spent for site in cost.sites.values()] == [8, 8]
"""


def test_the_api_page_runs_as_a_script_with_no_guard_and_leaves_its_process_alone(
    tutorial_outputs, shell_options, parse_page
):
    script = shell_options["cwd"] / "script.py"
    script.write_text(
        "\n".join([STATE_SCRIPT, *extract_code_blocks(parse_page("docs/api.md"), "python"), CHECKS_SCRIPT])
    )
    printed = run_command([sys.executable, script], shell_options)
    assert "infected.jpg ['acute_otitis_media']\n" in printed
    assert "Reading images" in printed
    assert "no-such-directory: no such folder" in printed
