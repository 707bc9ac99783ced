import subprocess
import sys

import psutil

from tests.flare import echo_site

OWNER_SCRIPT = """
import sys
from pathlib import Path
from otoflow.flare.local_cluster import LocalFederation
from otoflow.flare.transport import FlareTransport
directory = Path(sys.argv[1])
with LocalFederation({"north": directory}, directory, site_entry_point=[sys.argv[2]]) as federation:
    transport = FlareTransport(federation.admin_kit)
    transport.connect(["north"], 240)
    print("running", flush=True)
    input()
"""


def find_key_files(directory):
    return [*directory.rglob("key.pem"), *directory.rglob("*.key")]


def test_no_process_or_key_outlives_an_owner_that_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, "-c", OWNER_SCRIPT, tmp_path, echo_site.__file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as owner:
        try:
            assert owner.stdout.readline() == "running\n"
            descendants = psutil.Process(owner.pid).children(recursive=True)
            assert find_key_files(tmp_path)
        finally:
            owner.kill()
    assert len(descendants) == 4
    for _ in range(240):
        _, remaining_processes = psutil.wait_procs(descendants, 0.5)
        if all(process.status() == psutil.STATUS_ZOMBIE for process in remaining_processes):
            assert find_key_files(tmp_path) == []
            return
    raise AssertionError(f"still running: {remaining_processes}")
