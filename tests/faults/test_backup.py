"""The steps of docs/backup.md, run as they are written."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import yaml
from cryptography import x509

from otoflow.cluster.bundles import SiteBundleOptions, add_site, remove_site, renew_site
from otoflow.cluster.installation import Installation
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.synthetic import generate_site
from otoflow.errors import OtoflowError
from otoflow.federation.client.ingestion import ingest_site
from otoflow.federation.client.request_handler import Site
from otoflow.federation.protocol.plan import FederationSettings, Plan
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.federation.server.coordinator import coordinate_run
from otoflow.federation.server.site_connection import get_ledger_head_key
from otoflow.operations import local_sites
from otoflow.operations.site_diagnostics import can_start
from otoflow.privacy.accounting import compute_mu_squared
from otoflow.promotion.overview import list_versions_and_events
from otoflow.promotion.promote import promote_version, roll_back_champion
from otoflow.registry.client import open_registry
from otoflow.registry.lookup import load_version
from otoflow.storage.store import open_store
from otoflow.study.in_process_transport import InProcessTransport
from otoflow_cli.commands.cluster import create_operator_token
from tests.faults.servers import BundledStore, run_platform
from tests.federation.conftest import SMALL_RECIPE

pytest_plugins = ["tests.plugins.mlflow_registry"]

DOCUMENTATION_PAGE = (Path(__file__).parents[2] / "docs/backup.md").read_text()
SHELL_BLOCKS = {
    section.partition("\n")[0]: list(map(textwrap.dedent, re.findall(r"(?s)```sh\n(.*?) *```", section)))
    for section in DOCUMENTATION_PAGE.split("\n## ")
}
KUBECTL_STUB = """
kubectl() {
  case " $* " in *" exec "*) ;; *) return ;; esac
  while [ "$1" != -- ]; do shift; done; shift
  "$@" ${POLICY:+--policy "$POLICY"}
}
"""


@pytest.fixture
def run_shell_block(tmp_path):
    """Runs a shell block in the test's directory, with the store's port in place of the forwarded one."""
    (tmp_path / "backup").mkdir()

    def run_block(block, s3_server=None, **environment):
        environment = {"BACKUP": tmp_path / "backup", "MC_CONFIG_DIR": tmp_path / "mc"} | environment
        environment = os.environ | {name: str(value) for name, value in environment.items()}
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
        script = KUBECTL_STUB + (
            block.replace("http://127.0.0.1:9000", s3_server.url) if s3_server else block
        )
        process = subprocess.run(
            ["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    return run_block


def upload_directory(directory, store):
    for key in open_store(directory).keys():  # noqa: SIM118
        store.write(key, (directory / key).read_bytes())


def test_a_home_is_backed_up_and_restored(
    run_shell_block, home_registry, home, small_source, tmp_path, monkeypatch, cli
):
    promote_version(home_registry.add_version("1"))
    options = local_sites.LocalSiteOptions(str(small_source), budget=8)
    site = local_sites.configure_sites({"north": options}, FederationSettings())["north"]
    site.open_ledger().reserve_run("run", "terms", compute_mu_squared(4, 1e-5), site.get_cost_limit(0))
    before = list_versions_and_events()
    backup_script, restore_script = SHELL_BLOCKS["A laptop's home"]
    run_shell_block(backup_script)
    shutil.rmtree(home)

    assert "champion" in run_shell_block(restore_script)
    monkeypatch.setenv("OTOFLOW_HOME", str(tmp_path / "restored"))
    assert list_versions_and_events() == before
    assert roll_back_champion().champion == "1"
    with pytest.raises(OtoflowError, match="is missing"):
        local_sites.load_local_policies()["north"].get_budget_status()
    assert "ε = 4 of 8" in run_shell_block(SHELL_BLOCKS["A site's ledger"][2])
    assert json.loads(cli("privacy", "--json").stdout)["north"]["epsilon_spent"] == 4
    assert not home.exists()


def test_the_certificate_authority_is_backed_up_and_restored(
    run_shell_block, installation, tmp_path, find_program
):
    def build_kustomization(directory):
        return subprocess.run(
            [find_program("kubectl"), "kustomize", directory], capture_output=True, check=True
        ).stdout

    def read_certificate(path):
        return x509.load_pem_x509_certificate(path.read_bytes())

    add_site(installation, SiteBundleOptions(name="north", epsilon_budget=8), create_operator_token)
    before, ca_certificate = (
        build_kustomization(installation.directory),
        read_certificate(installation.directory / "sites/north/kit/ca.pem"),
    )
    backup_script, restore_script = SHELL_BLOCKS["The certificate authority and passwords"]
    run_shell_block(backup_script, OTOFLOW_CLUSTER=installation.directory)
    later = SiteBundleOptions(name="later", epsilon_budget=8)
    add_site(installation, later, create_operator_token)
    shutil.rmtree(installation.directory)

    restored = Installation(tmp_path / "another directory")
    run_shell_block(restore_script, OTOFLOW_CLUSTER=restored.directory)
    assert build_kustomization(restored.directory) == before
    assert (restored.directory / "authority/key.pem").stat().st_mode & 0o077 == 0
    read_certificate(renew_site(restored, "north").directory / "cert.pem").verify_directly_issued_by(
        ca_certificate
    )
    add_site(restored, later, create_operator_token)
    remove_site(restored, "later")
    assert "later" in (restored.directory / "generated/server-kit/kit.json").read_text()


def test_the_cluster_registry_and_store_are_backed_up_and_restored(
    run_shell_block, installation, sqlite_registry, find_free_port, tmp_path, find_program
):
    find_program("mc")
    connect_script, backup_script, restore_script = SHELL_BLOCKS["The cluster's registry and store"]

    def run_on_servers(block, servers):
        database = {name: servers.postgres.environment[name] for name in ("PATH", "PGHOST", "PGPORT")}
        run_shell_block(
            connect_script + block, servers.s3, OTOFLOW_CLUSTER=installation.directory, **database
        )

    with (
        run_platform(tmp_path / "old", installation, find_free_port) as old,
        old.mlflow,
        open_registry() as sqlite_registry.client,
    ):
        promote_version(sqlite_registry.add_version())
        promote_version(sqlite_registry.add_version("1"))
        open_store().write("feedback/answers/one.json", b"kept")
        with open_store().lock("held"):
            run_on_servers(backup_script, old)
        before, first = list_versions_and_events(), load_version("1")[1].spec

    with run_platform(tmp_path / "new", installation, find_free_port) as new:
        run_on_servers(restore_script, new)
        run_on_servers(restore_script, new)  # A new installation has made its tables already.
        with new.mlflow:
            assert list_versions_and_events() == before
            assert roll_back_champion().champion == "1"
            assert load_version("champion")[1].spec == first
        assert open_store().keys() == ["feedback/answers/one.json"]


def test_a_site_is_backed_up_and_restored(
    run_shell_block, installation, small_source, store, find_free_port, tmp_path, monkeypatch, find_program
):
    find_program("mc")
    connect_script, backup_script, install_script, restore_script = SHELL_BLOCKS["A hospital's site"]
    resume_script, write_off_script, _ = SHELL_BLOCKS["A site's ledger"]
    bundle = add_site(installation, SiteBundleOptions(name="north", epsilon_budget=8), create_operator_token)
    bundle = bundle.rename(tmp_path / "north")
    key = (bundle / "kit/key.pem").read_bytes()

    def create_site_pod(name):
        s3_server = BundledStore(
            tmp_path / name / "s3_server", find_free_port(), "site", bundle / "passwords"
        )
        for variable, value in s3_server.get_credentials("root").items():
            monkeypatch.setenv(variable, value)
        policy_values = yaml.safe_load((bundle / "policy.yaml").read_text())
        policy_values |= {"ledger": "ledger", "auto_approve_epsilon": None, "image_capacity": None}
        policy_path = tmp_path / name / "policy.yaml"
        policy_path.write_text(yaml.safe_dump(policy_values))
        return s3_server, policy_path, SitePolicy.load(policy_path)

    def run_federation(name):
        settings = FederationSettings(rounds=1, epsilon=4, labels=("normal", "earwax_plug"))
        plan = Plan.create_training(name, ["north"], SMALL_RECIPE, Taxonomy.load(), settings)
        coordinate_run(plan, InProcessTransport({"north": Site(policy)}), store)

    s3_server, _, policy = create_site_pod("old")
    with s3_server:
        upload_directory(small_source, open_store("s3://images"))
        ingest_site(policy, SMALL_RECIPE)
        run_shell_block(connect_script + backup_script, s3_server)
        head_at_backup = policy.open_ledger().get_head()
        run_federation("after-the-backup")
    shutil.rmtree(bundle)

    run_shell_block(install_script)
    assert (bundle / "kit/key.pem").read_bytes() == key
    s3_server, policy_path, policy = create_site_pod("new")
    with s3_server:
        run_shell_block(connect_script + restore_script, s3_server)
        assert not can_start(policy)
        run_shell_block(resume_script, POLICY=policy_path, HEAD=head_at_backup)
        assert can_start(policy)
        with pytest.raises(OtoflowError, match="ledger_lost"):
            run_federation("on-a-wrong-word")

        run_shell_block(
            write_off_script, POLICY=policy_path, HEAD=store.read(get_ledger_head_key("north")).decode()
        )
        ingest_site(policy, SMALL_RECIPE)
        with pytest.raises(OtoflowError, match="budget_exhausted"):
            run_federation("for-the-same-patients")
        upload_directory(generate_site(tmp_path / "intake", 4, seed=1), open_store("s3://images"))
        ingest_site(policy, SMALL_RECIPE)
        policy = policy.replace(cohort_interval_days=1e-10)
        monkeypatch.setattr("otoflow.federation.client.charging.MIN_COUNT_DEVIATIONS", float("-inf"))
        run_federation("for-new-patients")
        assert len(policy.open_ledger().get_participants("for-new-patients")) == 4
