"""What a coordinator that deviates from the protocol receives from sites."""

import json
from dataclasses import replace

import numpy as np
import pytest

from otoflow.federation.client.egress import ReplyBuilder
from otoflow.federation.client.privacy_report import render_privacy_report
from otoflow.federation.client.request_handler import Site
from otoflow.federation.protocol.encoder_compatibility import get_feature_width
from otoflow.federation.protocol.messages import (
    Compatibility,
    Masking,
    SiteReply,
    SiteRequest,
    Task,
    pack_message,
    unpack_message,
)
from otoflow.federation.server.secure_aggregation import sum_masked_replies
from otoflow.privacy.accounting import compute_epsilon
from otoflow.privacy.admission import RunRequest
from otoflow.privacy.clipping import LOSS_WEIGHT, ClippedSum
from tests.federation.client.test_governance import invoke_command

LABELS = ("normal", "tympanic_perforation")


def send_task(policy, plan, task, arrays=None):
    """Return the reply and arrays of a newly started site."""
    request = SiteRequest(plan=plan, compatibility=Compatibility.from_plan(plan), task=task)
    return unpack_message(
        SiteReply, Site(policy).handle_request(pack_message(request, arrays or {})), "reply"
    )


class Coordinator:
    """Reserves a masked run at `policies`, and then requests its rounds."""

    def __init__(self, policies, plan):
        self.policies = policies
        self.plan = plan
        self.run_keys = {
            name: send_task(policy, plan, Task(step="admission"))[0].profile.membership.run_key
            for name, policy in policies.items()
        }

    def request_round(self, site, participants="abc", honest_sites=3, round_number=1, weight=0):
        width = get_feature_width(self.plan.recipe)
        arrays = {"scale": np.ones(width), "offset": np.zeros(width)}
        arrays["weights"] = np.full(len(LABELS) * (width + 1), weight, np.float32)
        masking = Masking(
            run_keys={name: self.run_keys[name] for name in participants}, honest_sites=honest_sites
        )
        task = Task(step="round", round=round_number, labels=LABELS, masking=masking)
        reply, released_arrays = send_task(self.policies[site], self.plan, task, arrays)
        return reply.refusal or released_arrays


@pytest.fixture
def masked_plan(plan):
    return plan(sites=list("abc"), secure_aggregation=True, epsilon=1)


@pytest.fixture
def coordinator(peers, masked_plan):
    return Coordinator(peers("abc"), masked_plan)


@pytest.mark.parametrize("honest_count", [3, 2])
def test_the_sum_has_the_charged_noise_of_the_honest_sites(peers, masked_plan, honest_count):
    coordinator = Coordinator(peers("abc", min_honest_sites=honest_count), masked_plan)
    first, second = (
        sum_masked_replies(
            "abc", {site: coordinator.request_round(site, "abc", honest_count, number) for site in "abc"}
        )["update"]
        for number in (1, 2)
    )
    charged_stddev = masked_plan.round_noise[0] * masked_plan.federation.clip * np.hypot(1, LOSS_WEIGHT)
    assert np.std(first - second) == pytest.approx(charged_stddev * np.sqrt(2 * 3 / honest_count), rel=0.07)


@pytest.mark.parametrize(
    "deviation",
    [{"weight": 1e-6}, {"round_number": 2}, {"participants": "ac", "honest_sites": 2}, {"honest_sites": 2}],
    ids=str,
)
def test_masks_do_not_cancel_if_one_site_gets_another_request(coordinator, deviation):
    replies = {site: coordinator.request_round(site) for site in "ab"}
    replies["c"] = coordinator.request_round("c", **deviation)
    top_bytes = sum(reply["masked/update"] for reply in replies.values()) >> np.uint64(56)
    assert len(np.unique(top_bytes)) > 250
    assert sum_masked_replies("abc", replies) is None


def test_a_retry_gets_the_same_bytes_and_a_claimed_dropout_gets_no_second_sum(coordinator):
    first_reply = coordinator.request_round("a")
    assert coordinator.request_round("a")["masked/update"].tobytes() == first_reply["masked/update"].tobytes()
    assert coordinator.request_round("a", "ab", honest_sites=2) == "step_unavailable"
    assert coordinator.request_round("a", weight=1) == "step_unavailable"


def test_a_site_refuses_a_smaller_share_than_its_policy_allows(peers, masked_plan):
    coordinator = Coordinator(peers("abc", min_honest_sites=2), masked_plan)
    assert coordinator.request_round("a", "abc", honest_sites=3) == "too_few_honest_sites"
    assert coordinator.request_round("a", "ab", honest_sites=2) == "too_few_honest_sites"
    assert coordinator.request_round("a", "a", honest_sites=2) == "too_few_honest_sites"
    # The ledger's record of the assumption outlasts a laxer policy.
    coordinator.policies["a"] = coordinator.policies["a"].replace(min_honest_sites=3)
    assert coordinator.request_round("a", "abc", honest_sites=3) == "too_few_honest_sites"


def test_a_stricter_policy_applies_to_a_running_run(coordinator):
    coordinator.policies["a"] = coordinator.policies["a"].replace(min_honest_sites=2)
    assert coordinator.request_round("a") == "too_few_honest_sites"


def test_a_site_refuses_an_invented_participant(coordinator, peers, masked_plan):
    impostor_keys = Coordinator(peers("abc"), masked_plan).run_keys
    coordinator.run_keys |= {"c": impostor_keys["c"], "d": impostor_keys["b"]}
    assert coordinator.request_round("a", "abc") == "peer_not_pinned"
    assert coordinator.request_round("a", "abd") == "peer_not_pinned"


@pytest.mark.parametrize(
    ("policy_changes", "site_names", "refusal"),
    [
        ({"min_honest_sites": None}, "abc", "masking_not_allowed"),
        ({}, "abd", "peer_not_pinned"),
        ({}, "bc", "peer_not_pinned"),
        ({"min_honest_sites": 2}, "ab", "too_few_honest_sites"),
    ],
)
def test_a_plan_outside_the_policy_is_refused_uncharged(policy, plan, policy_changes, site_names, refusal):
    peer_settings = {"name": "a", "peer_keys": {"b": "b" * 64, "c": "c" * 64}, "min_honest_sites": 3}
    site_policy = policy().replace(**(peer_settings | policy_changes))
    reply, _ = send_task(
        site_policy, plan(sites=list(site_names), secure_aggregation=True), Task(step="admission")
    )
    assert (reply.refusal, site_policy.get_budget_status().epsilon_spent) == (refusal, 0)


def test_a_run_reserved_without_the_assumption_cannot_be_masked(coordinator, plan):
    coordinator.plan = plan(run="unmasked", sites=list("abc"))
    assert coordinator.request_round("a") == "bad_request"


def test_the_noise_that_pays_for_a_cohort_count_is_not_shared(policy, masked_plan):
    ledger = policy().open_ledger()
    run = replace(
        ledger.admit_run(RunRequest(masked_plan.run, "terms", masked_plan.cost), np.inf), noise_scale=2
    )
    task = Task(step="census", masking=Masking(run_keys={}, honest_sites=4, per_site=("units",)))
    egress = ReplyBuilder(ledger, run, masked_plan, task, b"", lambda: None, lambda values, _: values)
    reply = egress.release_statistics(
        lambda _: dict.fromkeys(["units", "labels"], ClippedSum(np.zeros(50_000), 1))
    )
    arrays = unpack_message(SiteReply, reply, "reply")[1]
    noise = masked_plan.statistic_noise
    # Three honest peers add a quarter each, which makes the variance 4.
    assert sum_masked_replies("a", {"a": arrays})["labels"].var() / noise["labels"] ** 2 == pytest.approx(
        3.25, rel=0.04
    )
    assert arrays["units"].var() / noise["units"] ** 2 == pytest.approx(4, rel=0.04)


def test_the_ledger_and_its_report_record_the_assumption_and_the_fallback(coordinator, masked_plan):
    site_policy = coordinator.policies["a"]
    statement = site_policy.open_ledger().get_statement()
    assumption = statement.runs[0].assumption
    assert (list(assumption.sites), assumption.honest_sites) == (["a", "b", "c"], 3)
    assert statement.fallback_cost == pytest.approx(3 * masked_plan.cost)
    page = " ".join(render_privacy_report([site_policy]).split())
    assert "at least 3 of the sites a, b, c" in page
    assert (
        f"<b>{compute_epsilon(3 * masked_plan.cost, 1e-5):.4g}</b>ε spent if no other site is honest" in page
    )
    send_task(site_policy, masked_plan, Task(step="close"))
    assert site_policy.open_ledger().get_statement().fallback_cost == 0


def test_the_approval_queue_shows_the_fallback_of_a_masked_run(peers, plan, masked_plan):
    site_policy = peers("abc", auto_approve_epsilon=0)["a"]
    for run_plan in (masked_plan, plan(run="unmasked")):
        assert send_task(site_policy, run_plan, Task(step="check"))[0].refusal == "awaiting_approval"
    masked, unmasked = json.loads(invoke_command(site_policy, "site", "requests", "--json"))
    assert masked["fallback_epsilon"] == pytest.approx(compute_epsilon(3 * masked_plan.cost, 1e-5))
    assert "fallback_epsilon" not in unmasked
    assert "unmasked" in invoke_command(site_policy, "site", "requests")
