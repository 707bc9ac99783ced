import math
import shutil
from dataclasses import dataclass

import numpy as np
import pytest

from otoflow.config.recipe import Head
from otoflow.data.site_manifest import SiteManifest
from otoflow.data.synthetic import PREVALENCE
from otoflow.errors import OtoflowError
from otoflow.federation.client.dataset import SiteDataset
from otoflow.federation.client.ingestion import ingest_site
from otoflow.federation.client.request_handler import Site
from otoflow.federation.protocol.messages import SiteReply, SiteRequest, pack_message, unpack_message
from otoflow.federation.server.coordinator import coordinate_run, request_quotes, run_training_rounds
from otoflow.federation.server.site_connection import SiteConnection
from otoflow.federation.statistics.evaluation_statistics import compute_evaluation_results
from otoflow.federation.statistics.public_projection import MIN_DIRECTION_COUNT, PublicProjection
from otoflow.privacy.ledger_replica import ANCHOR_KEY
from otoflow.storage.store import open_store
from otoflow.study.in_process_transport import InProcessTransport


@dataclass
class ReplyModifyingTransport:
    """A transport on which `modify_reply(site, task, reply)` returns each reply, or None to drop it."""

    inner: InProcessTransport
    modify_reply: object

    def exchange_messages(self, requests, timeout):
        replies = {
            site: self.modify_reply(
                site, unpack_message(SiteRequest, requests[site], "request")[0].task, reply
            )
            for site, reply in self.inner.exchange_messages(requests, timeout).items()
        }
        return {site: reply for site, reply in replies.items() if reply is not None}


def run_training(plan, transport, store):
    rounds = []
    return run_training_rounds(plan, SiteConnection(plan, transport, store), store, rounds.append), rounds


def compute_training_auroc(checkpoint, policy):
    from sklearn.metrics import roc_auc_score

    store = open_store(policy.store)
    manifest = SiteManifest.read(store)
    dataset = SiteDataset.select_units(store, manifest, manifest.pictures, ["train"])
    logits = dataset.compute_logits(checkpoint.plan.recipe, checkpoint.network)
    return roc_auc_score(dataset.get_targets(checkpoint.metadata.labels), logits)


@pytest.mark.parametrize(
    "settings",
    [{"strategy": name, "epsilon": 100} for name in ("fedsgd", "fedavg", "fedprox", "otofl")]
    + [{"epsilon": None}, {"epsilon": 100, "sample_rate": 0.5, "noise_decay": 0.95}],
    ids=str,
)
def test_every_strategy_learns(plan, transport, store, policies, settings):
    checkpoint, rounds = run_training(
        plan(rounds=8, labels=["normal", *PREVALENCE], **settings), transport, store
    )
    assert compute_training_auroc(checkpoint, policies["north"]) > 0.75
    assert rounds[-1].metrics["loss"] < rounds[0].metrics["loss"]
    assert [round_result.number for round_result in rounds] == list(range(1, 9))
    assert [round_result.epsilon for round_result in rounds] == sorted(
        round_result.epsilon for round_result in rounds
    )
    assert policies["north"].get_budget_status().epsilon_spent == pytest.approx(
        settings["epsilon"] or math.inf, rel=0.02
    )


def test_a_noisy_run_trains_fewer_directions_from_the_generated_findings(plan, transport, store):
    noisy_plan = plan(epsilon=1, labels=["normal", "earwax_plug"], learning_rate=1e-6)
    checkpoint, _ = run_training(noisy_plan, transport, store)
    assert checkpoint.metadata.direction_count == MIN_DIRECTION_COUNT
    projection = PublicProjection.from_encoder(noisy_plan.recipe.encoder).truncate(MIN_DIRECTION_COUNT)
    expected_kernel = projection.create_initial_kernel(checkpoint.metadata.labels)
    np.testing.assert_allclose(checkpoint.network.kernel, expected_kernel, atol=1e-2 * expected_kernel.max())


def test_a_head_with_hidden_units_learns(plan, transport, store, policies, recipe):
    hidden_layer_recipe = recipe.replace(head=Head(hidden_units=16))
    checkpoint, _ = run_training(plan(recipe=hidden_layer_recipe, epsilon=None, rounds=6), transport, store)
    assert compute_training_auroc(checkpoint, policies["north"]) > 0.7


def test_a_dry_run_quotes_the_cost_and_one_refusal_charges_nobody(plan, policy, store):
    policies = {"north": policy("north"), "south": policy("south", epsilon_budget=4)}
    transport = InProcessTransport({name: Site(value) for name, value in policies.items()})
    quotes = request_quotes(plan(sites=["north", "south", "east"]), transport, store)
    assert [value.refusal for value in quotes.values()] == [None, "budget_exhausted", "absent"]
    assert (quotes["north"].epsilon_spent, quotes["north"].epsilon_after) == (0, 8)
    with pytest.raises(OtoflowError, match=r"south refused \(budget_exhausted\).*of 4.*Nothing was charged"):
        run_training(plan(), transport, store)
    assert [value.get_budget_status().epsilon_spent for value in policies.values()] == [0, 0]


@pytest.mark.parametrize("crash_at", ["census", "round-2", "calibration"])
def test_after_a_crash_the_run_resumes_with_the_same_noise_and_no_new_charge(
    plan, transport, policies, store, crash_at
):
    releases_by_step = {}

    def modify_reply(site, task, reply):
        released = {
            name: values.tobytes() for name, values in unpack_message(SiteReply, reply, "reply")[1].items()
        }
        if (site, task.name) not in releases_by_step and (site, task.name) == ("south", crash_at):
            releases_by_step[site, task.name] = released
            raise KeyboardInterrupt
        assert releases_by_step.setdefault((site, task.name), released) == released
        return reply

    with pytest.raises(KeyboardInterrupt):
        run_training(plan(), ReplyModifyingTransport(transport, modify_reply), store)
    restarted_transport = InProcessTransport(
        {name: Site(site_policy) for name, site_policy in policies.items()}
    )
    checkpoint, _ = run_training(plan(), ReplyModifyingTransport(restarted_transport, modify_reply), store)
    assert len(checkpoint.metadata.curves["loss"]) == 3 and checkpoint.metadata.spec
    assert policies["south"].get_budget_status().epsilon_spent == 8
    with pytest.raises(OtoflowError, match="begun with other settings"):
        run_training(plan(rounds=4), restarted_transport, store)


def test_an_invalid_update_is_equivalent_to_an_absent_one(plan, transport, tmp_path):
    def create_corruptor(transform):
        def corrupt_reply(reply):
            header, arrays = unpack_message(SiteReply, reply, "reply")
            return pack_message(header, arrays | {"update": transform(arrays["update"])})

        return corrupt_reply

    def train_kernel(case_id, corrupt_reply):
        faulty_transport = ReplyModifyingTransport(
            transport,
            lambda site, task, reply_bytes: (
                corrupt_reply(reply_bytes) if (site, task.round) == ("south", 2) else reply_bytes
            ),
        )
        checkpoint, rounds = run_training(
            plan(run=f"run-{case_id}", epsilon=None), faulty_transport, open_store(tmp_path / "store")
        )
        assert [round_result.absent_sites for round_result in rounds] == [(), ("south",), ()]
        return checkpoint.network.kernel

    faults = [
        create_corruptor(lambda update: update * np.nan),
        create_corruptor(lambda update: update[1:]),
        create_corruptor(lambda update: update * 1e6),
        lambda reply_bytes: reply_bytes[:-9],
    ]
    expected_kernel = train_kernel("absent", lambda _: None)
    for case_id, fault in enumerate(faults):
        np.testing.assert_array_equal(train_kernel(case_id, fault), expected_kernel)


def test_replies_that_a_site_stored_under_release_0_2_0_finish_the_run(plan, transport, store):
    def use_legacy_shapes(site, task, reply):
        header, arrays = unpack_message(SiteReply, reply, "reply")
        if (site, task.step) == ("south", "calibration"):
            arrays["calibration"] = np.ones((5, len(task.labels)))
        if (site, task.step) == ("south", "assessment"):
            arrays["scores"] = arrays["scores"][:2]
            arrays["comparison"] = arrays["comparison"][:3]
        return pack_message(header, arrays)

    checkpoint = coordinate_run(plan(), ReplyModifyingTransport(transport, use_legacy_shapes), store)
    assert list(checkpoint.get_site_arrays("calibration")) == ["north"]
    released = checkpoint.get_site_arrays("assessment")
    result = compute_evaluation_results(
        plan(), checkpoint.metadata.labels, released, dict.fromkeys(released, ())
    )
    assert list(result.sources) == ["north", "south"]
    assert result.overall.labels["normal"].calibration_error is None


def test_without_a_quorum_the_run_pauses_and_can_resume(plan, transport, store):
    lossy_transport = ReplyModifyingTransport(
        transport, lambda site, task, reply: None if site == "south" and task.round else reply
    )
    with pytest.raises(OtoflowError, match=r"round 1 was answered by 1 of 2.*south gave no usable reply"):
        run_training(plan(quorum=2), lossy_transport, store)
    _, rounds = run_training(plan(quorum=1, timeout=5), transport, store)
    assert [round_result.sites for round_result in rounds] == [("north", "south")] * 3


@pytest.mark.parametrize(
    ("code", "quorum", "advice"),
    [
        ("site_fault", 2, "can resume at no further cost"),
        ("step_unavailable", 1, "can resume at no further cost"),
        ("step_unavailable", 2, "cannot go on at south; use --start-over.*quorum of 1"),
        ("run_unknown", 2, "cannot go on at south"),
        ("run_changed", 2, "cannot go on at south"),
    ],
)
def test_resuming_is_advised_only_after_a_recoverable_refusal(plan, store, code, quorum, advice):
    connection = SiteConnection(plan(quorum=quorum), InProcessTransport({}), store)
    connection.refusals = {"south": code}
    with pytest.raises(OtoflowError, match=advice):
        connection.require_quorum(dict.fromkeys(["north", "south"]), {}, "round 1")


def test_a_site_that_missed_the_start_is_counted_late_and_then_trains(plan, transport, store):
    steps = []

    def modify_reply(site, task, reply):
        if site == "south":
            steps.append(task.name)
        return None if site == "south" and len(steps) < 4 else reply

    run_training(plan(quorum=1), ReplyModifyingTransport(transport, modify_reply), store)
    assert steps == ["check", "admission", "census", "census", "round-2", "round-3", "calibration"]


def test_a_charged_run_produces_a_model_even_if_no_label_count_is_significant(plan, transport, store):
    checkpoint, _ = run_training(plan(epsilon=0.1), transport, store)
    assert checkpoint.metadata.spec.labels == ("normal",)


def test_sampled_sites_vary_and_are_charged_the_full_cost(plan, transport, policies, store):
    _, rounds = run_training(plan(active_sites=1, rounds=6), transport, store)
    assert {round_result.sites for round_result in rounds} == {("north",), ("south",)}
    assert policies["north"].get_budget_status().epsilon_spent == 8


def test_a_site_rollback_is_detected_by_the_coordinators_ledger_head(plan, transport, policies, store):
    site_policy = policies["north"]
    backup = shutil.copy(site_policy.ledger, site_policy.ledger.with_suffix(".old"))
    anchor = open_store(site_policy.store).read(ANCHOR_KEY)
    run_training(plan(), transport, store)
    shutil.copy(backup, site_policy.ledger)
    open_store(site_policy.store).write(ANCHOR_KEY, anchor)
    with pytest.raises(OtoflowError, match=r"north refused \(ledger_lost\)"):
        run_training(plan(run="again"), InProcessTransport({"north": Site(site_policy)}), store)


def test_a_label_is_learnt_only_from_the_sites_that_assess_it(plan, policy, store, recipe):
    north = policy("north", not_assessed=("earwax_plug", "ventilation_tube"), allow_no_privacy=True)
    south = policy("south", not_assessed=("ventilation_tube",), allow_no_privacy=True)
    for site_policy in (north, south):
        ingest_site(site_policy, recipe)
    updates = {}

    def modify_reply(site, task, reply):
        if task.round:
            update = unpack_message(SiteReply, reply, "reply")[1]["update"].reshape(len(task.labels), -1)
            updates[site] = dict(zip(task.labels, update.any(1), strict=True))
        return reply

    transport = ReplyModifyingTransport(
        InProcessTransport({"north": Site(north), "south": Site(south)}), modify_reply
    )
    checkpoint, _ = run_training(plan(epsilon=None), transport, store)
    assert "ventilation_tube" in checkpoint.metadata.spec.not_assessed
    assert updates["south"]["earwax_plug"] and not updates["north"]["earwax_plug"]
    with pytest.raises(OtoflowError, match="no site assesses ventilation_tube"):
        run_training(plan(run="named", labels=["ventilation_tube"]), transport, store)


def test_the_trimmed_mean_learns_despite_a_site_that_inflates_its_size_and_reverses_its_update(
    plan, policy, store
):
    policies = {name: policy().replace(name=name) for name in "abcde"}

    def falsify_reply(site, task, reply):
        header, arrays = unpack_message(SiteReply, reply, "reply")
        gains = {"units": 1e6, "update": -1e6} if site == "a" else {}
        return pack_message(header, {name: gains.get(name, 1) * values for name, values in arrays.items()})

    transport = InProcessTransport({name: Site(site_policy) for name, site_policy in policies.items()})
    labels = ("normal", "tympanic_perforation")
    run_plan = plan(sites=list(policies), epsilon=90, rounds=6, labels=labels, aggregation="trimmed_mean")
    checkpoint, rounds = run_training(run_plan, ReplyModifyingTransport(transport, falsify_reply), store)
    assert all("a" in result.sites for result in rounds)
    assert checkpoint.census.unit_count == pytest.approx(
        9 * checkpoint.site_statistics["b"].unit_count, rel=0.2
    )
    assert rounds[-1].metrics["loss"] < rounds[0].metrics["loss"]
