import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from otoflow.config.recipe import Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.errors import OtoflowError
from otoflow.federation.protocol.plan import (
    STATISTICS_BY_STEP,
    TEST_SHARES,
    TRAINING_SHARES,
    FederationSettings,
    Plan,
)
from otoflow.model.spec import Decision, ModelSpec, PrivacyGuarantee
from otoflow.privacy.accounting import compute_mu_squared


def create_initial_spec(recipe, **fields):
    return ModelSpec(recipe=recipe, taxonomy=Taxonomy.load(), decisions={"normal": Decision()}, **fields)


@given(st.floats(0.1, 50), st.integers(1, 60), st.integers(1, 5), st.floats(0.9, 1))
def test_all_releases_together_cost_the_requested_epsilon(plan, epsilon, rounds, steps, decay):
    run_plan = plan(epsilon=epsilon, rounds=rounds, strategy="fedavg", local_steps=steps, noise_decay=decay)
    training_cost = sum(steps / sigma**2 for sigma in run_plan.round_noise)
    training_cost += sum(run_plan.statistic_noise[name] ** -2 for name in TRAINING_SHARES)
    test_cost = sum(run_plan.statistic_noise[name] ** -2 for name in TEST_SHARES)
    assert training_cost == pytest.approx(run_plan.cost) and test_cost == pytest.approx(run_plan.cost)
    assert 0.999 < run_plan.cost / compute_mu_squared(epsilon, 1e-5) <= 1
    assert run_plan.compute_epsilon_after(0) < run_plan.compute_epsilon_after(rounds) < run_plan.epsilon
    assert Plan.from_json(run_plan.to_json(), "plan") == run_plan


def test_every_releasable_statistic_is_charged_once():
    released = [name for names in STATISTICS_BY_STEP.values() for name in names]
    assert sorted(released) == sorted([*TRAINING_SHARES, *TEST_SHARES])


def test_an_explicit_noise_multiplier_is_used_and_determines_epsilon(plan):
    settings = {
        "noise_multiplier": 2.2,
        "noise_decay": 0.95,
        "sample_rate": 0.01,
        "delta": 1e-4,
        "rounds": 20,
    }
    run_plan = plan(**settings)
    assert run_plan.round_noise[:3] == pytest.approx([2.2, 2.2 * 0.95**0.5, 2.2 * 0.95])
    assert run_plan.epsilon < 1
    with pytest.raises(OtoflowError, match=r"noise_multiplier of 2.2 gives this run ε = \d+"):
        plan(**settings | {"sample_rate": 1})


def test_a_single_release_without_noise_makes_a_plan_not_private(plan):
    forged_plan = plan().replace(statistic_noise=plan().statistic_noise | {"scores": 0})
    assert not forged_plan.private and forged_plan.cost == math.inf


def test_a_first_models_epsilon_counts_towards_the_runs(plan, recipe):
    initial_spec = create_initial_spec(
        recipe, privacy=PrivacyGuarantee(epsilon=3, delta=1e-5, unit="patient")
    )
    run_plan = plan(first=initial_spec)
    assert run_plan.epsilon == 8
    assert run_plan.cost == pytest.approx(compute_mu_squared(8, 1e-5) - compute_mu_squared(3, 1e-5))
    assert not run_plan.new_cohorts_only


@pytest.mark.parametrize("epsilon", [2, 3])
def test_a_first_model_that_leaves_no_budget_continues_on_new_cohorts_only(plan, recipe, epsilon):
    initial_spec = create_initial_spec(
        recipe, privacy=PrivacyGuarantee(epsilon=3, delta=1e-5, unit="patient")
    )
    run_plan = plan(first=initial_spec, epsilon=epsilon)
    assert run_plan.new_cohorts_only
    assert run_plan.cost == pytest.approx(compute_mu_squared(epsilon, 1e-5))
    assert run_plan.epsilon == pytest.approx(3)


def test_requester_and_purpose_do_not_change_the_terms(plan):
    annotated_plan = plan(approval_timeout=5).replace(requester=" Research\noffice ", purpose="Retraining")
    assert annotated_plan.requester == "Research office"
    assert annotated_plan.get_terms().to_json() == plan().get_terms().to_json()
    with pytest.raises(OtoflowError, match=r"purpose: .*control characters"):
        Plan.from_values(dict(annotated_plan) | {"purpose": "\x1b[2J"}, "plan")


def test_the_released_cost_counts_only_released_steps(plan):
    run_plan = plan()
    assert run_plan.compute_released_cost([]) == 0
    assert run_plan.compute_released_cost(["census", "round-2"]) == pytest.approx(
        run_plan.cost * (0.1 + 0.81 / 3)
    )
    assert run_plan.compute_released_cost(["census", "assessment"]) == pytest.approx(run_plan.cost)
    sampled_plan = plan(sample_rate=0.5)
    assert sampled_plan.compute_released_cost(["round-1"]) == pytest.approx(
        0.81 * sampled_plan.cost, rel=0.02
    )


@pytest.mark.parametrize("kind", ["statistics", "evaluation"])
def test_a_query_costs_its_epsilon_and_has_no_rounds(plan, kind):
    recipe = Recipe.parse("method-b")
    query = Plan.create_query(
        kind, "query", ["north"], recipe, Taxonomy.load(), FederationSettings(epsilon=1)
    )
    assert sum(sigma**-2 for sigma in query.statistic_noise.values()) == pytest.approx(
        compute_mu_squared(1, 1e-5)
    )
    assert (query.epsilon, query.rounds) == (1, 0)
    with pytest.raises(OtoflowError, match="round_noise"):
        Plan.from_values(dict(query) | {"round_noise": plan().round_noise}, "plan")


def test_a_run_pools_as_its_first_model_does(plan, recipe):
    initial_recipe = recipe.replace(encoder=recipe.encoder.replace(pool="every_block"))
    assert (
        plan(first=create_initial_spec(initial_recipe), public_first_model=True).recipe
        == initial_recipe
        != recipe
    )


def test_a_first_model_without_privacy_must_be_declared_public(plan, recipe):
    with pytest.raises(OtoflowError, match="public_first_model"):
        plan(first=create_initial_spec(recipe, synthetic=True))
    assert plan(first=create_initial_spec(recipe), public_first_model=True).epsilon == 8
    with pytest.raises(OtoflowError, match="must have the run's encoder"):
        plan(first=create_initial_spec(Recipe()), public_first_model=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sites": ("a", "a")}, "same name"),
        ({"active_sites": 3}, "the run has 2 sites"),
        ({"active_sites": 1, "quorum": 2}, "a round asks 1"),
        ({"labels": ["Nromal"]}, 'did you mean "Normal"'),
        ({"noise_decay": 0.5, "rounds": 100}, "leaves no noise"),
        ({"run": "../elsewhere"}, "run: "),
    ],
)
def test_invalid_settings_are_reported(plan, settings, message):
    with pytest.raises(OtoflowError, match=message):
        plan(**settings)


def test_whole_floats_are_integers_and_others_are_refused():
    assert FederationSettings.from_values({"rounds": 5.0}, "settings").rounds == 5
    with pytest.raises(OtoflowError, match="rounds"):
        FederationSettings.from_values({"rounds": 5.5}, "settings")


def test_batch_normalisation_is_learnt_only_without_privacy(plan):
    published_recipe = Recipe.parse("method-b")
    private_plan, non_private_plan = (
        plan(recipe=published_recipe),
        plan(recipe=published_recipe, epsilon=None, rounds=4),
    )
    assert private_plan.recipe.encoder.backbone == "fenet5_gn" and private_plan.get_phase(1) == "whole"
    assert [non_private_plan.get_phase(round_number) for round_number in (1, 2, 3, 4)] == 2 * [
        "batches"
    ] + 2 * ["frozen_batches"]
    with pytest.raises(OtoflowError, match="batch normalisation mixes patients"):
        Plan.from_values(dict(private_plan) | {"recipe": published_recipe}, "plan")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sites": ["north"]}, "gains nothing"),
        ({"sites": list("abcd"), "honest_sites": 2, "active_sites": 3}, "gains nothing"),
        ({"honest_sites": 3}, "honest_sites is 3"),
        ({"epsilon": None}, "no noise to share"),
        ({"strategy": "fedavg"}, "one local step"),
        ({"strategy": "otofl", "local_steps": 1}, "hides each site's update"),
        ({"aggregation": "trimmed_mean"}, "hides each site's update"),
        ({"secure_aggregation": False, "honest_sites": 2}, "needs secure_aggregation"),
        (
            {"secure_aggregation": False, "sites": list("abcd"), "aggregation": "trimmed_mean"},
            "needs 5 sites",
        ),
    ],
    ids=str,
)
def test_unsound_or_useless_aggregation_is_rejected(plan, settings, message):
    with pytest.raises((OtoflowError, ValueError), match=message):
        plan(**({"secure_aggregation": True} | settings))


def test_the_fallback_factor_bounds_the_cost_of_one_share(plan):
    assert plan(secure_aggregation=True).compute_fallback_factor(2) == pytest.approx(2)
    sampled_plan = plan(secure_aggregation=True, sample_rate=0.1, epsilon=2)
    share_cost = sampled_plan.scale_noise(2**-0.5).cost
    assert 2 * sampled_plan.cost < share_cost <= sampled_plan.compute_fallback_factor(2) * sampled_plan.cost
