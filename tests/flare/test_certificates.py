import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest

from otoflow.errors import OtoflowError
from otoflow.flare.certificates import CA_FILE, KEY_FILE, CertificateAuthority, Kit
from tests.flare import echo_site


@pytest.fixture
def authority(tmp_path):
    return CertificateAuthority.create(tmp_path / "authority", "flare.test:8002")


def wait_for_log_text(text, log_file):
    deadline = time.monotonic() + 240
    while text not in log_file.read_text():
        assert time.monotonic() < deadline, log_file.read_text()[-2000:]
        time.sleep(0.2)


@contextmanager
def run_site_process(kit, log_file):
    command = ["-P", echo_site.__file__, "site", "--kit", kit.directory, "--policy", "."]
    with log_file.open("w") as output:
        process = subprocess.Popen([sys.executable, *command], stdout=output, stderr=output)
    try:
        yield
    finally:
        process.terminate()
        process.wait()


def test_renewal_issues_a_new_key_under_the_same_authority(authority, tmp_path):
    original_kit = authority.issue_site("north", tmp_path / "first", days=10)
    renewed_kit = CertificateAuthority(authority.directory).issue_site("north", tmp_path / "second")
    assert (
        original_kit.read_expiry_time() < datetime.now(UTC) + timedelta(11) < renewed_kit.read_expiry_time()
    )
    assert (original_kit.directory / CA_FILE).read_bytes() == (renewed_kit.directory / CA_FILE).read_bytes()
    assert (original_kit.directory / KEY_FILE).read_bytes() != (renewed_kit.directory / KEY_FILE).read_bytes()
    assert (renewed_kit.directory / KEY_FILE).stat().st_mode & 0o077 == 0
    assert authority.sites == ("north",)


@pytest.mark.parametrize("name", ["server", "North", "../up", "a.b", "a b", "", "x" * 41, "ok\n"])
def test_invalid_site_names_are_rejected(authority, tmp_path, name):
    with pytest.raises(OtoflowError, match="cannot name a site"):
        authority.issue_site(name, tmp_path / "kit")


def test_invalid_authority_and_kit_usage_is_reported(authority, tmp_path):
    with pytest.raises(OtoflowError, match="already holds an authority"):
        CertificateAuthority.create(authority.directory, "flare.test:8002")
    with pytest.raises(OtoflowError, match="HOST:PORT"):
        authority.issue_admin(tmp_path / "kit", "https://flare.test")
    with pytest.raises(OtoflowError, match="not a federation kit"):
        Kit.open(tmp_path)
    with pytest.raises(OtoflowError, match="give the admin's kit"):
        Kit.open(authority.issue_site("north", tmp_path / "kit").directory, "admin")
    with pytest.raises(OtoflowError, match="expired"):
        authority.issue_site("north", tmp_path / "kit", days=0).check_not_expired()


def test_the_server_refuses_a_foreign_certificate(federation, tmp_path):
    assert abs(federation.kits["north"].perform_handshake() - datetime.now(UTC)) < timedelta(minutes=5)
    foreign_authority = CertificateAuthority.create(tmp_path / "foreign", federation.authority.address)
    kit = foreign_authority.issue_site("north", tmp_path / "kit")
    shutil.copy(federation.authority.directory / CA_FILE, kit.directory)
    with pytest.raises(OtoflowError, match="refused the certificate"):
        kit.perform_handshake()


def test_a_site_refuses_a_foreign_server(federation, tmp_path):
    kit = CertificateAuthority.create(tmp_path / "foreign", federation.authority.address).issue_site(
        "east", tmp_path / "kit"
    )
    with run_site_process(kit, tmp_path / "log"):
        wait_for_log_text("is not this federation's", tmp_path / "log")


def test_a_site_joins_and_is_removed_while_the_server_runs(federation, tmp_path):
    authority, log_file = federation.authority, tmp_path / "log"
    kit = authority.issue_site("west", tmp_path / "kit")
    with run_site_process(kit, log_file):
        wait_for_log_text("Successfully registered", log_file)
        authority.remove_site("west")
        authority.issue_server(federation.kits["server"].directory)
        wait_for_log_text("Client west disabled", federation.get_log_file("server"))
    with run_site_process(kit, log_file):
        wait_for_log_text("Reject disabled client registration: west", federation.get_log_file("server"))
    with pytest.raises(OtoflowError, match="was removed"):
        authority.issue_site("west", tmp_path / "kit")
