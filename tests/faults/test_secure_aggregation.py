"""Secure aggregation among five sites over NVFlare, of which one is killed during a round."""

import threading
import time

import pytest

from otoflow.config.recipe import Augmentation, Encoder, Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.synthetic import generate_site
from otoflow.federation.protocol.plan import FederationSettings, Plan
from otoflow.federation.server.coordinator import coordinate_run
from otoflow.federation.server.model_export import write_version
from otoflow.flare.local_cluster import LocalFederation
from otoflow.flare.transport import FlareTransport
from otoflow.model.card import render_model_card
from otoflow.model.evaluation_results import Evidence
from otoflow.operations import local_sites
from tests.faults.crashes import requires_fault_sweep

SITES = ("a", "b", "c", "d", "e")
RECIPE = Recipe(encoder=Encoder(image_size=64, pool="last_stage"), augmentation=Augmentation(views=1))


@requires_fault_sweep
def test_five_sites_finish_when_one_is_killed_during_a_round(store, tmp_path):
    settings = FederationSettings(
        secure_aggregation=True, honest_sites=4, rounds=4, labels=("normal", "tympanic_perforation")
    )
    plan = Plan.create_training("masked", SITES, RECIPE, Taxonomy.load(), settings)
    options = {
        name: local_sites.LocalSiteOptions(str(generate_site(tmp_path / name, 8, seed=seed)), budget=8)
        for seed, name in enumerate(SITES)
    }
    policies = local_sites.configure_sites(options, settings)
    policy_files = {name: local_sites.get_policy_path(name) for name in SITES}
    # Reply padding holds the reply of site e after its ledger has recorded the release.
    policy_files["e"].write_text(policies["e"].replace(image_capacity=3000).to_yaml())
    rounds = []

    def kill_during_second_round():
        ledger = policies["e"].open_ledger()
        while "round-2" not in [
            release.step for release in ledger.get_statement().releases.get("masked", [])
        ]:
            time.sleep(0.02)
        federation.kill_process("e")

    def record_round(result):
        rounds.append(result)
        if result.number == 1:
            threading.Thread(target=kill_during_second_round, daemon=True).start()

    site_options = dict.fromkeys(SITES, ("--recipe", RECIPE.to_yaml()))
    with (
        LocalFederation(policy_files, tmp_path / "logs", site_options) as federation,
        FlareTransport(federation.admin_kit, plan.quorum, grace_seconds=2) as transport,
    ):
        transport.connect(SITES, 240)
        checkpoint = coordinate_run(plan, transport, store, record_round)

    assert [result.absent_sites for result in rounds] == [(), ("e",), ("e",), ("e",)]
    assert checkpoint.metadata.masking.abandoned_round_count == 1
    for policy in policies.values():
        assert policy.get_budget_status().epsilon_spent == pytest.approx(8)
    model = write_version(store, plan.run, tmp_path / "model")
    card = render_model_card(model.spec, Evidence.from_model(model))
    assert "at least 4 of 5 sites" in card
    assert "| e | 1 of 4 |" in card
