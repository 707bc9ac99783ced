import numpy as np
import pytest

from otoflow.federation.client.egress import ReplyBuilder
from otoflow.federation.protocol.messages import SiteReply, Task, unpack_message
from otoflow.federation.server.strategies import (
    RoundParameters,
    aggregate_updates,
    compute_cap_factors,
    compute_heterogeneity,
    compute_pooled_step_size,
    compute_round_parameters,
    compute_trimmed_mean,
)
from otoflow.federation.statistics.dataset_statistics import SiteStatistics
from otoflow.privacy.clipping import ClippedSum
from otoflow.privacy.ledger import RunRequest

ALL_ASSESSED = np.ones(2, bool)
SITE_STATISTICS = {
    "north": SiteStatistics(300, np.array([150, 150]), ALL_ASSESSED),
    "south": SiteStatistics(100, np.array([100, 0]), ALL_ASSESSED),
}


def test_fedsgd_is_one_step_on_the_pooled_gradient_and_absence_adds_nothing(plan):
    site_parameters = compute_round_parameters(
        plan(learning_rate=2, clip=0.5), SITE_STATISTICS, trains_all_layers=False
    )
    sums = {"north": np.array([30.0]), "south": np.array([-10.0])}
    assert aggregate_updates(sums, site_parameters) == pytest.approx(2 / 0.5 * 20 / 400)
    assert aggregate_updates({"south": sums["south"]}, site_parameters) == pytest.approx(2 / 0.5 * -10 / 400)


def test_otofl_gives_a_heterogeneous_site_less_weight_and_a_larger_proximal_term(plan):
    assert compute_heterogeneity(SITE_STATISTICS) == pytest.approx({"north": 0.125, "south": 0.375 * 1.5})
    fedprox_parameters, otofl_parameters = (
        compute_round_parameters(plan(strategy=name), SITE_STATISTICS, trains_all_layers=False)
        for name in ("fedprox", "otofl")
    )
    assert otofl_parameters["south"].weight < fedprox_parameters["south"].weight == 0.25
    assert (
        otofl_parameters["south"].proximal
        > otofl_parameters["north"].proximal
        > fedprox_parameters["north"].proximal
    )
    assert (
        compute_round_parameters(plan(strategy="fedavg"), SITE_STATISTICS, trains_all_layers=False)[
            "north"
        ].proximal
        == 0
    )


def test_local_steps_are_gradient_descent_on_the_proximal_objective(plan, policy):
    initial_weights, target, rate, mu = np.array([1.0, -2.0]), np.array([4.0, 0.0]), 0.1, 2
    expected = initial_weights.copy()
    for _ in range(5):
        expected -= rate * ((expected - target) + mu * (expected - initial_weights))

    run_plan = plan(epsilon=None, strategy="fedprox", local_steps=5)
    task = Task(step="round", round=1, step_size=rate, proximal=rate * mu)
    ledger = policy().open_ledger()
    run = ledger.admit_run(RunRequest(run_plan.run, "terms", run_plan.cost), np.inf)
    egress = ReplyBuilder(ledger, run, run_plan, task, b"", lambda: None)
    reply = egress.release_update(
        initial_weights, lambda _: (lambda weights, *_: ClippedSum(np.append(weights - target, 0), 1), 1)
    )
    np.testing.assert_allclose(
        initial_weights - rate * unpack_message(SiteReply, reply, "reply")[1]["update"], expected, rtol=1e-6
    )


def create_sites(*unit_counts):
    return {
        f"site-{index}": SiteStatistics(count, np.array([count, 0]), np.ones(2, bool))
        for index, count in enumerate(unit_counts)
    }


@pytest.mark.parametrize("strategy", ["fedsgd", "otofl"])
@pytest.mark.parametrize(("ratio", "cap"), [(5, 500), (None, 700)])
def test_a_claimed_size_beyond_the_cap_changes_nothing_for_the_other_sites(plan, strategy, ratio, cap):
    run_plan = plan(sites=list(create_sites(1, 1, 1, 1)), strategy=strategy, max_weight_ratio=ratio)
    at_cap, beyond_cap = (
        compute_round_parameters(run_plan, create_sites(claim, 80, 100, 120), False) for claim in (cap, 1e12)
    )
    assert beyond_cap["site-0"].weight == pytest.approx(cap / (cap + 300))
    assert vars(beyond_cap["site-1"]) == pytest.approx(vars(at_cap["site-1"]))
    # The largest valid update grows with the claim, so the step size must shrink with it.
    assert beyond_cap["site-0"].step_size * 1e12 == pytest.approx(at_cap["site-0"].step_size * cap)


@pytest.mark.parametrize(
    ("epsilon", "unit_counts"),
    [(8, [600, 10]), (None, [600, 10]), (8, [800, 50, 50]), (8, [2000] * 3 + [30] * 20), (1, [4000, 100])],
    ids=str,
)
def test_the_default_cap_does_not_amplify_the_noise_of_small_sites(plan, epsilon, unit_counts):
    sites = create_sites(*unit_counts)
    assert set(compute_cap_factors(plan(sites=list(sites), epsilon=epsilon), sites).values()) == {1}


@pytest.mark.parametrize(
    ("ratio", "claims", "expected_counts"), [(None, [1e9, 400], [2000, 400]), (2, [1e9, 1e9], [600, 600])]
)
def test_the_default_cap_bounds_one_claim_and_a_ratio_bounds_several(plan, ratio, claims, expected_counts):
    sites = create_sites(*claims, 300, 300, 300)
    factors = compute_cap_factors(plan(sites=list(sites), max_weight_ratio=ratio), sites)
    assert np.multiply(claims, list(factors.values())[:2]) == pytest.approx(expected_counts)


def test_a_masked_sum_takes_the_step_of_fedsgd_and_a_longer_one_for_less_noise(plan):
    sites = create_sites(10, 20, 30, 20)
    run_plan = plan(sites=list(sites), epsilon=1, active_sites=3, sample_rate=0.5)
    parameters = compute_round_parameters(run_plan, sites, False)["site-0"]
    unmasked_step_size = parameters.weight * parameters.step_size
    assert compute_pooled_step_size(run_plan, 80, 4, False) == pytest.approx(unmasked_step_size)
    assert compute_pooled_step_size(run_plan, 80, 1, False) == pytest.approx(2 * unmasked_step_size)


def test_the_trimmed_mean_drops_each_coordinates_extremes():
    parameters = dict.fromkeys("abcde", RoundParameters(step_size=2, proximal=0, weight=0.9))
    updates = dict(zip("abcde", np.array([[1e9, -1e9], [1, 10], [2, 20], [3, 30], [4, 40]]), strict=True))
    assert compute_trimmed_mean(updates, parameters) == pytest.approx([6, 40])
    assert compute_trimmed_mean({site: updates[site] for site in "abc"}, parameters) == pytest.approx([4, 20])
    assert compute_trimmed_mean({site: updates[site] for site in "ab"}, parameters) == 0
