"""The gate's pass rates for a rerun and a worse model, by simulation: python benchmarks/promotion/gate.py

No image is read. Each test unit has one finding and a difficulty that both models share. A model errs where
the quantile of that plus independent noise exceeds its accuracy. otoflow's sums, noise and gate do the rest.
"""

import argparse
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import ndtr

from otoflow.array_types import Floats
from otoflow.config.recipe import Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.dataset import LabelledImage
from otoflow.evaluation.paired_comparison import ModelPairing
from otoflow.federation.protocol.plan import TEST_SHARES
from otoflow.federation.statistics.evaluation_statistics import CLIP_NORMS
from otoflow.model.evaluation_results import EvaluationResult, Evidence, LabelResult
from otoflow.model.spec import Decision, ModelSpec
from otoflow.model.verdicts import ConfusionCounts
from otoflow.privacy.accounting import compute_mu_squared
from otoflow.promotion.gate import run_gate_checks

LABELS = ("normal", "earwax_plug", "chronic_otitis_media", "tympanosclerosis", "acute_otitis_media")
SERIOUS_COLUMNS = (2, 4)
PREVALENCE = np.array([0.42, 0.2, 0.16, 0.14, 0.08])
ACCURACY = 0.82
LATENT_CORRELATION = 0.9
"""The correlation of two runs' latent errors. Their correctness then differs on one unit in eleven."""
SITES = ("a", "b")
CHAMPION = ModelSpec(recipe=Recipe(), taxonomy=Taxonomy.load(), decisions=dict.fromkeys(LABELS, Decision()))
CHALLENGER = CHAMPION.replace(files={"model.onnx": "another graph"})
UNIT_COUNTS = {None: (12, 90, 250, 500, 2000), 8: (12, 90, 500, 2000)}
SWEEP_UNIT_COUNTS = (1, 2, 4, 8, 12, 25, 50, 90, 150, 250, 500, 2000)
SWEEP_EPSILONS = (None, 8, 3, 1)

Accuracy = Callable[[np.ndarray, np.ndarray], Floats | float]
"""A model's accuracy, from each unit's finding and site. NaN is a random guess by the labels' prevalence."""


@dataclass(frozen=True)
class Scenario:
    challenger: Accuracy
    champion: Accuracy | None = lambda label, site: ACCURACY


def create_rare_recall_accuracy(recall: float) -> Accuracy:
    """Return the usual accuracy, with `recall` for the serious finding of 8% of ears."""
    return lambda label, site: np.where(label == 4, recall, ACCURACY)


ZERO_RECALL_SCENARIO = "Blind to a serious finding of 8% of ears"
FIRST_ZERO_RECALL_SCENARIO = "First champion, blind to a serious finding of 8% of ears"
SCENARIOS = {
    "First champion, 82% right": Scenario(lambda label, site: ACCURACY, None),
    "First champion that guesses": Scenario(lambda label, site: np.nan, None),
    "First champion with a recall of 0.6 for both serious findings": Scenario(
        lambda label, site: np.where(np.isin(label, SERIOUS_COLUMNS), 0.6, ACCURACY), None
    ),
    FIRST_ZERO_RECALL_SCENARIO: Scenario(create_rare_recall_accuracy(0), None),
    "Rerun": Scenario(lambda label, site: ACCURACY),
    "10 points worse": Scenario(lambda label, site: ACCURACY - 0.1),
    "20 points worse": Scenario(lambda label, site: ACCURACY - 0.2),
    "30 points worse at one site, 10 better at the other": Scenario(
        lambda _, site: ACCURACY + 0.1 - 0.4 * site
    ),
    ZERO_RECALL_SCENARIO: Scenario(create_rare_recall_accuracy(0)),
    "The same, where the champion's recall is only 0.2": Scenario(
        create_rare_recall_accuracy(0), create_rare_recall_accuracy(0.2)
    ),
    "The same, at one of the two sites only": Scenario(
        lambda label, site: np.where((label == 4) & (site == 1), 0, ACCURACY)
    ),
    "Its recall falls from 0.68 to 0.23": Scenario(
        create_rare_recall_accuracy(0.23), create_rare_recall_accuracy(0.68)
    ),
}


@cache
def get_pairing_and_sums(has_champion: bool, private: bool) -> tuple[ModelPairing, np.ndarray]:
    """Return the pairing and a unit's sums, indexed by its finding and the two models' predictions."""
    pairing = (
        ModelPairing.with_champion(CHALLENGER, CHAMPION)
        if has_champion
        else ModelPairing.with_prior(CHALLENGER, PREVALENCE)
    )
    compute_sums = pairing.compute_contribution if private else pairing.compute_unit_sums
    scores = np.eye(len(LABELS))[:, None]
    sums = [
        compute_sums(
            [LabelledImage(image="", source="", present=(label,))], challenger_scores, champion_scores
        )
        for label, challenger_scores, champion_scores in itertools.product(LABELS, scores, scores)
    ]
    return pairing, np.reshape(sums, (len(LABELS),) * 3 + sums[0].shape)


def build_result(outcomes: np.ndarray, noise_stddev: float) -> EvaluationResult:
    """Return a result with the serious findings' true positives and false negatives, `outcomes` [2, 2]."""
    labels = {
        LABELS[column]: LabelResult(
            support=max(true_positives + false_negatives, 0),
            metrics={},
            counts=ConfusionCounts(
                true_positives=true_positives,
                false_positives=0,
                false_negatives=false_negatives,
                true_negatives=0,
                noise_stddev=(noise_stddev,) * 4,
            ),
        )
        for column, (true_positives, false_negatives) in zip(SERIOUS_COLUMNS, outcomes, strict=True)
    }
    return EvaluationResult(images=0, groups=0, metrics={}, labels=labels)


def compute_pass_rate(
    name: str, unit_count: int, epsilon: float | None = None, trial_count: int = 1000
) -> float:
    scenario = SCENARIOS[name]
    pairing, sums = get_pairing_and_sums(scenario.champion is not None, epsilon is not None)
    comparison_noise = outcome_noise = 0.0
    if epsilon:
        comparison_noise = (TEST_SHARES["comparison"] * compute_mu_squared(epsilon, 1e-5)) ** -0.5
        outcome_noise = (
            CLIP_NORMS["outcomes"] * (TEST_SHARES["outcomes"] * compute_mu_squared(epsilon, 1e-5)) ** -0.5
        )
    rng, site = np.random.default_rng(0), np.arange(unit_count) % 2

    def run_trial() -> bool:
        label = rng.choice(len(LABELS), unit_count, p=PREVALENCE)
        difficulty = rng.normal(size=unit_count)

        def draw_predictions(accuracy: Floats | float) -> np.ndarray:
            quantile = ndtr(
                LATENT_CORRELATION**0.5 * difficulty
                + (1 - LATENT_CORRELATION) ** 0.5 * rng.normal(size=unit_count)
            )
            wrong_label = (label + rng.integers(1, len(LABELS), unit_count)) % len(LABELS)
            guess = rng.choice(len(LABELS), unit_count, p=PREVALENCE)
            return np.where(np.isnan(accuracy), guess, np.where(quantile < accuracy, label, wrong_label))

        predictions = draw_predictions(scenario.challenger(label, site))
        champion_predictions = (
            draw_predictions(scenario.champion(label, site)) if scenario.champion else predictions
        )
        unit_sums = sums[label, predictions, champion_predictions]
        totals, outcomes = {}, {}
        for index, site_name in enumerate(SITES):
            totals[site_name] = rng.normal(unit_sums[site == index].sum(0), comparison_noise)
            is_correct = [
                (predictions == label)[(site == index) & (label == column)] for column in SERIOUS_COLUMNS
            ]
            counts = [
                (finding_is_correct.sum(), (~finding_is_correct).sum()) for finding_is_correct in is_correct
            ]
            outcomes[site_name] = rng.normal(counts, outcome_noise)
        if epsilon:
            comparison = pairing.compare_noised_sums(
                {key: (total, comparison_noise) for key, total in totals.items()}
            )
        else:
            comparison = pairing.compare_exact_sums(totals)
        evidence = Evidence(
            overall=build_result(sum(outcomes.values()), outcome_noise * len(SITES) ** 0.5),
            sources={key: build_result(counts, outcome_noise) for key, counts in outcomes.items()},
            method="",
            over_prior=comparison,
            over_champion=comparison,
        )
        checks = run_gate_checks(CHALLENGER, evidence, CHAMPION if scenario.champion else None)
        return all(check.passed for check in checks)

    return sum(run_trial() for _ in range(trial_count)) / trial_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    columns = [(epsilon, count) for epsilon, counts in UNIT_COUNTS.items() for count in counts]
    print(
        "| Challenger |", *(f"{count}{f', ε = {epsilon}' if epsilon else ''} |" for epsilon, count in columns)
    )
    print("|---" * (1 + len(columns)) + "|")
    for name in SCENARIOS:
        rates = (compute_pass_rate(name, count, epsilon, trials) for epsilon, count in columns)
        print(f"| {name} |", *(f"{rate:.0%} |" for rate in rates), flush=True)
    print(f"\nThe highest pass rate over {SWEEP_UNIT_COUNTS} units and ε in {SWEEP_EPSILONS}:")
    for name in (ZERO_RECALL_SCENARIO, FIRST_ZERO_RECALL_SCENARIO):
        settings = itertools.product(SWEEP_UNIT_COUNTS, SWEEP_EPSILONS)
        max_pass_rate = max(compute_pass_rate(name, count, epsilon, trials) for count, epsilon in settings)
        print(f"{name}: {max_pass_rate:.1%}")


if __name__ == "__main__":
    main()
