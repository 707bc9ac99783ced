"""Approval, reservation, pausing and closing, with real sites and ledgers in this process."""

from dataclasses import dataclass

import pytest

from otoflow.errors import OtoflowError
from otoflow.federation.client.request_handler import Site
from otoflow.federation.protocol.messages import SiteReply, SiteRequest, pack_message, unpack_message
from otoflow.federation.server import admission
from otoflow.federation.server.admission import RunClosedError
from otoflow.federation.server.checkpoint import FederatedCheckpoint
from otoflow.federation.server.coordinator import close_run, request_quotes, run_training_rounds
from otoflow.federation.server.site_connection import SiteConnection
from otoflow.privacy.accounting import compute_mu_squared
from otoflow.study.in_process_transport import InProcessTransport


@dataclass
class InterceptingTransport:
    """`intercept(site, task)` returns True to deliver the request, False to drop it, or a reply."""

    inner: InProcessTransport
    intercept: object

    def exchange_messages(self, requests, timeout):
        actions = {
            site: self.intercept(site, unpack_message(SiteRequest, data, "request")[0].task)
            for site, data in requests.items()
        }
        delivered = {site: requests[site] for site, action in actions.items() if action is True}
        return self.inner.exchange_messages(delivered, timeout) | {
            site: action for site, action in actions.items() if isinstance(action, bytes)
        }


def run_training(plan, transport, store):
    return run_training_rounds(plan, SiteConnection(plan, transport, store), store, lambda _: None)


def connect_sites(policies):
    return InProcessTransport({name: Site(policy) for name, policy in policies.items()})


def get_spent_epsilons(policies):
    return [policy.get_budget_status().epsilon_spent for policy in policies.values()]


def drop_rounds_of_south(transport):
    return InterceptingTransport(transport, lambda site, task: not (site == "south" and task.round))


@pytest.fixture
def guarded_policies(policy):
    return {"north": policy("north"), "south": policy("south", auto_approve_epsilon=1)}


@pytest.mark.parametrize(("round_count", "allowed_count"), [(1, 0), (3, 1), (30, 3)])
def test_a_site_that_misses_every_round_pauses_the_run_which_resumes_at_no_cost(
    plan, transport, policies, store, round_count, allowed_count
):
    run_plan = plan(rounds=round_count)
    with pytest.raises(
        OtoflowError, match=rf"south has missed {allowed_count + 1} of.*no further cost.*--close run"
    ):
        run_training(run_plan, drop_rounds_of_south(transport), store)
    assert FederatedCheckpoint.load(store, "run").metadata.rounds == allowed_count
    assert run_training(run_plan, transport, store).metadata.site_rounds == {
        "north": (round_count, round_count),
        "south": (round_count - allowed_count, round_count),
    }
    assert get_spent_epsilons(policies) == [8, 8]


def test_an_explicit_quorum_continues_without_a_site_and_records_it(plan, transport, store):
    checkpoint = run_training(plan(quorum=1), drop_rounds_of_south(transport), store)
    assert checkpoint.metadata.site_rounds == {"north": (3, 3), "south": (0, 3)}


@pytest.mark.parametrize("step", ["check", "admission", "census", "calibration"])
def test_every_step_besides_the_rounds_needs_all_sites(plan, transport, store, step):
    lossy_transport = InterceptingTransport(
        transport, lambda site, task: (site, task.step) != ("south", step)
    )
    with pytest.raises(OtoflowError, match="answered by 1 of 2 sites, and needs 2"):
        run_training(plan(), lossy_transport, store)
    assert run_training(plan(), transport, store).metadata.spec


def test_a_closed_run_is_charged_what_each_site_released_and_cannot_resume(plan, transport, policies, store):
    with pytest.raises(OtoflowError, match="paused"):
        run_training(plan(), drop_rounds_of_south(transport), store)
    assert close_run(SiteConnection(plan(), transport, store), store) == ["north", "south"]
    shares = [
        policy.open_ledger().get_spent_cost() / compute_mu_squared(8, 1e-5) for policy in policies.values()
    ]
    assert shares == pytest.approx([0.1 + 0.81 * 2 / 3, 0.1])
    with pytest.raises(RunClosedError, match="cannot resume"):
        run_training(plan(), transport, store)


def test_a_refused_reservation_refunds_the_other_sites(plan, transport, policies, store):
    refusal = pack_message(SiteReply(refusal="cohort_too_small"), {})
    refusing_transport = InterceptingTransport(
        transport, lambda site, task: (site, task.step) != ("south", "admission") or refusal
    )
    with pytest.raises(RunClosedError, match=r"south refused \(cohort_too_small\)"):
        run_training(plan(), refusing_transport, store)
    assert get_spent_epsilons(policies) == [0, 0]


@pytest.mark.parametrize("approved", [True, False])
def test_a_run_waits_uncharged_for_the_administrator(plan, guarded_policies, store, monkeypatch, approved):
    spent_while_waiting = []

    def decide_on_second_poll(_):
        spent_while_waiting.append(get_spent_epsilons(guarded_policies))
        if len(spent_while_waiting) == 2:
            guarded_policies["south"].open_ledger().record_decision(
                "run", approved=approved, administrator="it"
            )

    monkeypatch.setattr(admission, "sleep", decide_on_second_poll)
    run_plan = plan().replace(requester="research", purpose="retraining")
    if approved:
        run_training(run_plan, connect_sites(guarded_policies), store)
        [run] = guarded_policies["south"].open_ledger().get_statement().runs
        assert (run.requester, run.purpose) == ("research", "retraining")
    else:
        with pytest.raises(RunClosedError, match="run_rejected"):
            run_training(run_plan, connect_sites(guarded_policies), store)
    assert spent_while_waiting == [[0, 0], [0, 0]]
    assert get_spent_epsilons(guarded_policies) == [8 * approved] * 2


def test_waiting_ends_at_the_approval_timeout_and_a_dry_run_does_not_wait(plan, guarded_policies, store):
    transport = connect_sites(guarded_policies)
    quote = request_quotes(plan(), transport, store)["south"]
    assert (quote.refusal, quote.reason, quote.epsilon_after) == ("awaiting_approval", None, 8)
    with pytest.raises(OtoflowError, match=r"not approved at south.*Nothing was charged"):
        run_training(plan(approval_timeout=0), transport, store)
    assert get_spent_epsilons(guarded_policies) == [0, 0]


def test_a_softmax_run_with_no_significant_label_counts_is_closed(plan, recipe, transport, policies, store):
    with pytest.raises(RunClosedError, match="name the labels"):
        run_training(plan(recipe=recipe.replace(output="softmax"), epsilon=0.1), transport, store)
    assert policies["north"].open_ledger().get_spent_cost() == pytest.approx(
        0.1 * compute_mu_squared(0.1, 1e-5)
    )
