import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import pytest
import yaml

from otoflow import progress
from otoflow.config.recipe import Augmentation, Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.synthetic import generate_site
from otoflow.errors import OtoflowError
from otoflow.federation.client.ingestion import ingest_site
from otoflow.federation.protocol.plan import FederationSettings, Plan
from otoflow.flare import local_cluster
from otoflow.operations import local_sites
from otoflow.operations.backup import create_backup
from otoflow.operations.local_sites import (
    LocalSiteOptions,
    check_images_disjoint,
    compute_remaining_epsilon,
    configure_sites,
    confirm_site_settings,
)
from otoflow.privacy.accounting import compute_mu_squared
from otoflow.privacy.ledger import RunRequest


@pytest.fixture
def source(tmp_path):
    (tmp_path / "clinic" / "ward").mkdir(parents=True)
    return tmp_path / "clinic"


def test_a_budget_and_unit_are_fixed_by_the_first_real_run(source):
    policy = configure_sites(
        {"north": LocalSiteOptions(str(source), budget=8)}, FederationSettings(epsilon=3)
    )["north"]
    assert policy.epsilon_budget == 8
    configure_sites(
        {"north": LocalSiteOptions(str(source), budget=5, unit="group")}, FederationSettings(epsilon=3)
    )
    confirm_site_settings(["north"])
    policy = configure_sites(
        {"north": LocalSiteOptions(str(source), budget=50)}, FederationSettings(epsilon=3)
    )["north"]
    assert (policy.epsilon_budget, policy.privacy_unit, policy.allow_no_privacy) == (5, "group", False)
    with pytest.raises(OtoflowError, match="protects each group"):
        configure_sites(
            {"north": LocalSiteOptions(str(source), unit="patient")}, FederationSettings(epsilon=3)
        )


def test_an_administrators_edits_are_kept(source):
    configure_sites({"north": LocalSiteOptions(str(source), budget=8)}, FederationSettings(epsilon=3))
    path = local_sites.get_policy_path("north")
    path.write_text(path.read_text().replace("allow_no_privacy: false", "allow_no_privacy: true"))
    policy = configure_sites(
        {"north": LocalSiteOptions(str(source / "ward"))}, FederationSettings(epsilon=3)
    )["north"]
    assert policy.allow_no_privacy


@pytest.mark.parametrize("relative_path", ["clinic", "clinic/ward", "link"])
def test_another_name_gives_the_same_directory_no_new_budget(source, relative_path):
    source.with_name("link").symlink_to(source)
    configure_sites({"north": LocalSiteOptions(str(source), budget=8)}, FederationSettings(epsilon=3))
    confirm_site_settings(["north"])
    with pytest.raises(OtoflowError, match="site fresh has the images of site north"):
        configure_sites(
            {"fresh": LocalSiteOptions(str(source.parent / relative_path), budget=8)},
            FederationSettings(epsilon=3),
        )
    assert list(local_sites.load_local_policies()) == ["north"]


def test_a_copy_or_a_swap_gets_no_new_budget_and_a_shared_patient_is_refused(tmp_path):
    north, south = (generate_site(tmp_path / name, 3, seed=seed) for seed, name in enumerate("ns"))
    shutil.copy(min((north / "images").iterdir()), min((south / "images").iterdir()))
    directories = {"north": north, "south": south, "copy": shutil.copytree(north, tmp_path / "copy")}
    options = {name: LocalSiteOptions(str(directory), budget=8) for name, directory in directories.items()}
    for policy in configure_sites(options, FederationSettings(epsilon=3)).values():
        ingest_site(policy, Recipe(augmentation=Augmentation(views=0)))
    with pytest.raises(OtoflowError, match=r"1 images in common, such as .*/images/.*jpg"):
        check_images_disjoint(["north", "south"])
    for name in ("north", "south"):
        local_sites.load_local_policies()[name].open_ledger().reserve_run("run", "terms", 1, 2)
    with pytest.raises(OtoflowError, match="site copy has the images of site north"):
        check_images_disjoint(["copy"])
    swapped = {"north": LocalSiteOptions(str(south)), "south": LocalSiteOptions(str(north))}
    for policy in configure_sites(swapped, FederationSettings()).values():
        ingest_site(policy, Recipe(augmentation=Augmentation(views=0)))
    with pytest.raises(OtoflowError, match="site south has the images of site north"):
        check_images_disjoint(swapped)


def test_a_new_site_needs_a_budget(source):
    with pytest.raises(OtoflowError, match="site north is new, so it needs --budget"):
        configure_sites({"north": LocalSiteOptions(str(source))}, FederationSettings(epsilon=3))
    assert local_sites.list_site_names() == []
    configure_sites({"north": LocalSiteOptions(str(source), budget=12)}, FederationSettings(epsilon=3))
    policy = configure_sites(
        {"north": LocalSiteOptions(str(source))}, FederationSettings(epsilon=8, delta=1e-4)
    )["north"]
    assert (policy.epsilon_budget, policy.delta) == (12, 1e-4)


def test_another_home_inherits_what_was_spent_on_the_same_images(tmp_path, monkeypatch):
    options, spent_epsilons = LocalSiteOptions(str(generate_site(tmp_path / "images", 2)), budget=12), []
    for name in ("north", "renamed"):
        monkeypatch.setenv("OTOFLOW_HOME", str(tmp_path / f"{name}-home"))
        policy = configure_sites({name: options}, FederationSettings())[name]
        ingest_site(policy, Recipe(augmentation=Augmentation(views=0)))
        spent_epsilons.append(policy.get_budget_status().epsilon_spent)
        policy.open_ledger().reserve_run(
            "run", "terms", compute_mu_squared(4, 1e-5), policy.get_cost_limit(0)
        )
    assert spent_epsilons == [0, 4]


def test_the_remaining_epsilon_is_the_largest_that_the_ledger_accepts(source):
    policy = configure_sites(
        {"north": LocalSiteOptions(str(source), budget=8)}, FederationSettings(epsilon=8)
    )["north"]
    assert compute_remaining_epsilon(policy) == 8
    ledger = policy.open_ledger()
    ledger.reserve_run("run", "terms", compute_mu_squared(6, 1e-5), policy.get_cost_limit(0))
    remaining_epsilon = compute_remaining_epsilon(policy)
    assert not ledger.quote_run(
        RunRequest("fits", "terms", compute_mu_squared(remaining_epsilon, 1e-5)), policy.get_cost_limit(0)
    ).refusal
    assert ledger.quote_run(
        RunRequest("exceeds", "terms", compute_mu_squared(remaining_epsilon + 0.01, 1e-5)),
        policy.get_cost_limit(0),
    ).refusal


@pytest.fixture
def mock_local_federation(monkeypatch):
    monkeypatch.setattr(
        local_cluster, "LocalFederation", MagicMock(**{"return_value.__exit__.return_value": False})
    )
    return local_cluster.LocalFederation


def run_federation(name, source, while_running=lambda: None):
    plan = Plan.create_training("run", [name], Recipe.load("default"), Taxonomy.load(), FederationSettings())
    with local_sites.run_local_federation(
        {name: LocalSiteOptions(str(source), budget=8)}, plan, lambda _: None
    ):
        while_running()


@pytest.mark.parametrize("other_command", ["federation", "backup"])
def test_a_federation_of_other_sites_and_a_backup_wait_for_one_that_is_enrolling(
    other_command, mock_local_federation, source
):
    is_waiting, futures = threading.Event(), []

    def start_competing_command(_):
        if not futures:
            copy = source.with_name("copy")
            futures.append(
                pool.submit(
                    *(
                        (create_backup, copy)
                        if other_command == "backup"
                        else (run_federation, "south", source)
                    )
                )
            )
            assert is_waiting.wait(30) and not futures[0].done()

    mock_local_federation.return_value.__enter__.return_value.read_ingestion_summary = start_competing_command
    with ThreadPoolExecutor() as pool, progress.listening(lambda *_: is_waiting.set()):
        run_federation("north", source)
    if other_command == "backup":
        futures[0].result()
        assert [path.name for path in (source.with_name("copy") / "sites").iterdir()] == ["north"]
    else:
        assert "site south has the images of site north" in str(futures[0].exception())


@pytest.fixture
def sites_with_lost_ledger(tmp_path):
    """Two sites that have spent ε = 4, of which north has lost its ledger."""
    for name in ("north", "south"):
        (tmp_path / name).mkdir()
        policy = configure_sites(
            {name: LocalSiteOptions(str(tmp_path / name), budget=8)}, FederationSettings()
        )[name]
        policy.open_ledger().reserve_run(
            "run", "terms", compute_mu_squared(4, 1e-5), policy.get_cost_limit(0)
        )
    local_sites.load_local_policy("north").ledger.unlink()


def test_a_lost_ledger_stops_other_sites_before_they_enrol(
    sites_with_lost_ledger, mock_local_federation, tmp_path
):
    with pytest.raises(OtoflowError, match=r"site north: .*is missing.*otoflow site recover"):
        run_federation("south", tmp_path / "south")
    assert not mock_local_federation.called


def test_a_lost_ledger_does_not_hide_the_others(sites_with_lost_ledger, cli):
    process = cli("privacy", status=1)
    north, south = (line.split() for line in process.stdout.splitlines()[1:3])
    assert (north[:4], south[:3]) == (["north", "patient", "ledger", "lost"], ["south", "patient", "4"])
    assert "site north" in process.stderr and "otoflow site recover" in process.stderr
    common_fields = {"epsilon_budget": 8, "delta": 1e-5}
    assert json.loads(cli("privacy", "--json", status=1).stdout) == {
        "north": {"epsilon_spent": None} | common_fields,
        "south": {"epsilon_spent": 4} | common_fields,
    }


@pytest.mark.parametrize("options", [[], ["--site", "nroth"]])
def test_recovery_without_a_known_site_names_those_that_exist(sites_with_lost_ledger, cli, options):
    assert "--site with one of north, south" in cli("site", "recover", "resume", *options, status=1).stderr


def test_secure_aggregation_pins_the_peers_of_new_sites_only(tmp_path, cli):
    options = {}
    for name in ("east", "north", "south"):
        (tmp_path / name).mkdir()
        options[name] = LocalSiteOptions(str(tmp_path / name), budget=8)
    configure_sites({"east": options["east"]}, FederationSettings())
    confirm_site_settings(["east"])
    configure_sites(options, FederationSettings(secure_aggregation=True, honest_sites=2))
    configure_sites(options, FederationSettings(secure_aggregation=True))
    policies = local_sites.load_local_policies()
    assert [policy.min_honest_sites for policy in policies.values()] == [None, 2, 2]
    assert policies["north"].peer_keys == {
        name: policy.read_public_key() for name, policy in policies.items()
    }
    printed_key = yaml.safe_load(cli("site", "key", "--site", "east").stdout)
    assert printed_key == {"east": policies["south"].peer_keys["east"]}
