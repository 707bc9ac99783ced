import numpy as np
import pytest

from otoflow.errors import OtoflowError
from otoflow.federation.client.request_handler import Site
from otoflow.federation.protocol.messages import SiteProfile, SiteReply, pack_message, unpack_message
from otoflow.federation.server.census import Census
from otoflow.federation.server.coordinator import coordinate_run
from otoflow.federation.server.secure_aggregation import MaskingState, describe_shared_noise
from otoflow.model.spec import Decision, ModelSpec, PrivacyGuarantee, SharedNoise
from otoflow.privacy.accounting import compute_epsilon, compute_mu_squared
from otoflow.study.in_process_transport import InProcessTransport
from tests.federation.server.test_coordinator import (
    ReplyModifyingTransport,
    run_training,
)

LABELS = ("normal", "tympanic_perforation")


def connect_sites(policies, modify_reply=lambda site, task, reply: reply):
    transport = InProcessTransport({name: Site(policy) for name, policy in policies.items()})
    return ReplyModifyingTransport(transport, modify_reply)


@pytest.fixture
def masked_plan(plan):
    return lambda sites, **settings: plan(
        sites=list(sites), secure_aggregation=True, labels=LABELS, **settings
    )


def test_a_masked_run_with_sampled_sites_learns_and_records_its_assumption(peers, masked_plan, store):
    policies = peers("abcd")
    policies["d"] = policies["d"].replace(min_honest_sites=3)
    run_plan = masked_plan("abcd", epsilon=90, rounds=6, active_sites=3)
    released_names = {}

    def record_reply(site, task, reply):
        released_names.setdefault(task.step, set()).update(unpack_message(SiteReply, reply, "reply")[1])
        return reply

    checkpoint = coordinate_run(run_plan, connect_sites(policies, record_reply), store)
    losses = checkpoint.metadata.curves["loss"]
    assert losses[-1] < losses[0]
    assert checkpoint.census.unit_count == pytest.approx(4 * 0.85 * 60, rel=0.25)
    for step in ("census", "round", "calibration"):
        assert {name.partition("/")[0] for name in released_names[step]} == {"masked", "spacing"}
    assert "outcomes" in released_names["assessment"]
    privacy = checkpoint.metadata.spec.privacy
    assert (privacy.epsilon, privacy.shared_noise.honest_sites) == (pytest.approx(90), 3)
    assert privacy.shared_noise.fallback_epsilon == pytest.approx(compute_epsilon(3 * run_plan.cost, 1e-5))


def test_a_round_that_loses_a_site_is_abandoned_and_the_rest_finish(peers, masked_plan, store):
    policies, run_plan = peers("abc"), masked_plan("abc", rounds=4)
    lost_sites, participants = set(), {}

    def drop_reply(site, task, reply):
        if task.masking:
            participants[task.name] = ("".join(task.masking.run_keys), task.masking.honest_sites)
        if task.round == 2:
            lost_sites.add("c")
        return None if site in lost_sites else reply

    checkpoint = coordinate_run(run_plan, connect_sites(policies, drop_reply), store)
    assert list(participants.values()) == 3 * [("abc", 3)] + 3 * [("ab", 2)]
    assert checkpoint.metadata.finished and checkpoint.metadata.masking.abandoned_round_count == 1
    assert checkpoint.metadata.site_rounds == {"a": (4, 4), "b": (4, 4), "c": (1, 4)}
    assert all(policy.get_budget_status().epsilon_spent <= 8 for policy in policies.values())


def test_a_site_is_readmitted_after_one_dropout_but_not_after_two(peers, masked_plan, store):
    rounds_with_site = []

    def drop_updates(site, task, reply):
        if site == "c" and task.step == "round":
            rounds_with_site.append(task.round)
            return None
        return reply

    run_training(masked_plan("abc", rounds=6), connect_sites(peers("abc"), drop_updates), store)
    assert rounds_with_site == [1, 3]


def test_a_paused_census_and_a_paused_round_resume_with_the_same_requests(peers, masked_plan, store):
    policies, run_plan = peers("abc"), masked_plan("abc")
    with pytest.raises(OtoflowError, match="census needs all 3 sites: site c"):
        transport = connect_sites(
            policies, lambda site, task, reply: None if (site, task.step) == ("c", "census") else reply
        )
        run_training(run_plan, transport, store)
    with pytest.raises(OtoflowError, match="round 2 was answered by 0 of 3"):
        run_training(
            run_plan,
            connect_sites(policies, lambda _, task, reply: None if task.round == 2 else reply),
            store,
        )
    checkpoint, _ = run_training(run_plan, connect_sites(policies), store)
    assert checkpoint.metadata.masking.abandoned_round_count == 0


def test_sums_that_do_not_decode_change_no_weight_and_pause_the_run(peers, masked_plan, store):
    def corrupt_update(site, task, reply):
        header, arrays = unpack_message(SiteReply, reply, "reply")
        if site == "a" and task.step == "round":  # Within the ring's range, but beyond any valid update.
            arrays["masked/update"] = arrays["masked/update"] + np.uint64(2**40)
        return pack_message(header, arrays)

    with pytest.raises(OtoflowError, match="2 of 3 rounds would be abandoned"):
        run_training(masked_plan("ab"), connect_sites(peers("ab"), corrupt_update), store)


def test_prevalence_is_among_the_sites_that_assess_the_label(masked_plan):
    run_plan = masked_plan("ab", epsilon=100)
    profiles = {
        "a": SiteProfile.model_construct(not_assessed=()),
        "b": SiteProfile.model_construct(not_assessed=LABELS[1:]),
    }
    sums = {"labels": np.isin(run_plan.taxonomy.ids, LABELS) * 50.0}
    sums_by_site = {"a": {"units": np.array([100.0, 0])}, "b": {"units": np.array([400.0, 0])}}
    census = Census.from_masked_sum(run_plan, sums, sums_by_site, profiles)
    assert census.compute_prevalence(LABELS) == pytest.approx([0.1, 0.5])


def test_a_model_inherits_the_assumption_of_its_first_model(plan):
    base_plan = plan()
    fallback_epsilon = compute_epsilon(3 * compute_mu_squared(4, 1e-5), 1e-5)
    shared_noise = SharedNoise(sites=tuple("abcd"), honest_sites=3, fallback_epsilon=fallback_epsilon)
    privacy = PrivacyGuarantee(epsilon=4, delta=1e-5, unit="patient", shared_noise=shared_noise)
    first = ModelSpec(
        recipe=base_plan.recipe,
        taxonomy=base_plan.taxonomy,
        decisions={"normal": Decision()},
        privacy=privacy,
    )
    run_plan = plan(sites=list("de"), first=first)
    inherited = describe_shared_noise(run_plan, None, first)
    assert (inherited.sites, inherited.honest_sites) == (shared_noise.sites, 3)
    expected_cost = 3 * run_plan.inherited_cost + run_plan.cost
    assert inherited.fallback_epsilon == pytest.approx(compute_epsilon(expected_cost, 1e-5), rel=1e-4)
    combined = describe_shared_noise(run_plan, MaskingState(run_keys={}, site_count=2, honest_sites=2), first)
    assert (combined.sites, combined.honest_sites) == (tuple("abcde"), 5)
    assert describe_shared_noise(base_plan, None, None) is None
