"""`otoflow site check`, against a real federation server."""

import json
import shutil
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from otoflow.errors import OtoflowError
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.flare.certificates import CertificateAuthority
from otoflow.operations.site_diagnostics import can_start, check_site, compare_clocks
from otoflow.privacy.accounting import compute_mu_squared


@pytest.fixture
def authority(tmp_path, find_free_port):
    return CertificateAuthority.create(tmp_path / "authority", f"127.0.0.1:{find_free_port()}")


@pytest.fixture
def policy(tmp_path, sites):
    def write_file(**changes):
        locations = {"source": sites["north"], "store": tmp_path / "store", "ledger": tmp_path / "ledger"}
        values = {name: str(value) for name, value in (locations | changes).items()}
        (tmp_path / "policy.yaml").write_text(yaml.safe_dump({"name": "north", "epsilon_budget": 8} | values))
        return tmp_path / "policy.yaml"

    return write_file


def test_a_healthy_site_passes_and_nothing_is_written(authority, policy, cli, tmp_path):
    kit, server_kit = (
        authority.issue_site("north", tmp_path / "kit"),
        authority.issue_server(tmp_path / "server"),
    )
    command = ["site", "check", "--kit", kit.directory, "--policy", policy(), "--json"]
    offline_results = json.loads(cli(*command, status=1).stdout)
    assert {name for name, result in offline_results.items() if not result["passed"]} == {
        "connection",
        "clock",
    }
    assert "cannot reach" in offline_results["connection"]["detail"]

    with subprocess.Popen(
        [sys.executable, "-m", "otoflow.flare", "server", "--kit", server_kit.directory]
    ) as server:
        try:
            while not check_site(kit.directory, policy())["connection"].passed:
                assert server.poll() is None
                time.sleep(0.5)
            assert all(result["passed"] for result in json.loads(cli(*command).stdout).values())
        finally:
            server.terminate()
    assert not (tmp_path / "store").exists() and not (tmp_path / "ledger").exists()


def test_a_certificate_near_expiry_fails(authority, policy, tmp_path):
    kit = authority.issue_site("north", tmp_path / "kit", days=29)
    result = check_site(kit.directory, policy())["certificate"]
    assert not result.passed and "otoflow site renew north" in result.detail


def test_data_errors_are_reported(authority, policy, jpeg, tmp_path):
    kit, source = authority.issue_site("north", tmp_path / "kit"), tmp_path / "images"

    def check_data(unit="group"):
        return check_site(kit.directory, policy(source=source, privacy_unit=unit))["data"]

    (source / "normal").mkdir(parents=True)
    assert not check_data().passed
    (source / "normal/broken.jpg").write_bytes(jpeg[:200])
    assert not check_data().passed and "broken.jpg" in check_data().detail
    (source / "normal/ear.jpg").write_bytes(jpeg)
    assert not check_data().passed and "1 of the 2 opened are unusable" in check_data().detail
    assert can_start(SitePolicy.load(policy(source=source, privacy_unit="group")))
    (source / "normal/broken.jpg").unlink()
    assert check_data().passed
    assert not can_start(SitePolicy.load(policy(source=source)))
    assert not check_data("patient").passed and "patient id" in check_data("patient").detail
    shutil.move(source / "normal", source / "Cholestatoma")
    assert not check_data().passed and "Cholestatoma" in check_data().detail


def test_the_ledger_is_read_and_a_damaged_or_lost_one_is_named(authority, policy, tmp_path):
    kit = authority.issue_site("north", tmp_path / "kit")
    ledger = SitePolicy.load(policy()).open_ledger()
    ledger.enrol_units({"patient": ["image"]})
    ledger.reserve_run("run", "terms", compute_mu_squared(3, 1e-5), compute_mu_squared(8, 1e-5))
    assert check_site(kit.directory, policy())["ledger"].detail.startswith("ε = 3 spent of 8")
    (tmp_path / "damaged").write_bytes(b"no database" * 100)
    for name in ("damaged", "lost"):
        assert not check_site(kit.directory, policy(ledger=tmp_path / name))["ledger"].passed


def test_clock_skew_is_reported():
    now = datetime.now(UTC)
    assert compare_clocks(now + timedelta(seconds=5), now) == "5 s ahead of the server's"
    with pytest.raises(OtoflowError, match="600 s behind"):
        compare_clocks(now - timedelta(minutes=10), now)
