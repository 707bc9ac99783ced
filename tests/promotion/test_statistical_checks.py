"""Serious findings in the gate: counts, inconclusive results, and evaluations as evidence."""

import math
from datetime import UTC, datetime

import numpy as np
import pytest
from scipy.optimize import minimize_scalar

from otoflow.config.recipe import Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.model.evaluation_results import (
    Comparison,
    EvaluationResult,
    Evidence,
    Gain,
    LabelResult,
    NoisedCount,
    compute_model_fingerprint,
)
from otoflow.model.spec import Decision, ModelSpec
from otoflow.model.verdicts import ConfusionCounts, Proportion
from otoflow.promotion.evaluations import EvaluationRecord
from otoflow.promotion.gate import run_gate_checks
from otoflow.promotion.statistical_checks import excludes_loss

LABEL = "cholesteatoma"
RECALL_CHECK_NAME = f"recall {LABEL}"
CHAMPION = ModelSpec(
    recipe=Recipe(), taxonomy=Taxonomy.load(), decisions=dict.fromkeys(("normal", LABEL), Decision())
)
CHALLENGER = CHAMPION.replace(files={"model.onnx": "b"})
ZERO_GAIN = Gain(value=0, error=0.02, unit_count=100)


def create_gain(count, both=0, wins=0, losses=0):
    return Gain(
        value=(wins - losses) / count,
        error=math.sqrt(wins + losses) / count,
        unit_count=count,
        challenger_total=both + wins,
    )


def create_comparison(pooled=None, **by_site):
    return Comparison(
        rival=compute_model_fingerprint(CHAMPION),
        overall=ZERO_GAIN,
        sources=dict.fromkeys(by_site, ZERO_GAIN),
        recall={LABEL: pooled} if pooled else {},
        site_recall={site: {LABEL: gain} for site, gain in by_site.items()},
    )


def create_evidence(comparison=None, true_positives=9, false_negatives=1, noise_stddev=0):
    counts = ConfusionCounts(
        true_positives=true_positives,
        false_positives=0,
        false_negatives=false_negatives,
        true_negatives=50,
        noise_stddev=(noise_stddev,) * 4,
    )
    labels = {LABEL: LabelResult(support=10, metrics={}, counts=counts)}
    return Evidence(
        overall=EvaluationResult(images=60, groups=60, metrics={}, labels=labels),
        sources={},
        method="",
        over_prior=Comparison(rival=None, overall=ZERO_GAIN.replace(value=0.3)),
        over_champion=comparison,
    )


def create_record(comparison, **changes):
    record = EvaluationRecord(
        at=datetime.now(UTC),
        model=compute_model_fingerprint(CHALLENGER),
        image_count=200,
        comparison=comparison,
    )
    return record.replace(**changes)


def get_refusals(evidence, *records, champion=CHAMPION, challenger=CHALLENGER):
    checks = run_gate_checks(challenger, evidence, champion, evaluations=records)
    return {check.name: check.result for check in checks if not check.passed}


@pytest.mark.parametrize(
    ("gain", "expected"),
    [
        (None, "inconclusive"),
        (create_gain(1, both=1), "inconclusive"),
        (create_gain(6, both=6), "inconclusive"),
        (create_gain(7, both=7), None),
        (create_gain(40, both=26, wins=1, losses=1), None),
        (create_gain(40, both=9, losses=18), "fail"),
        (create_gain(40), "inconclusive"),
        (Gain(value=0, error=0), "inconclusive"),
    ],
    ids=["no case", "one", "six", "seven", "equal", "27 to 9", "both blind", "stored without counts"],
)
def test_a_serious_finding_passes_only_if_a_loss_is_excluded(gain, expected):
    assert get_refusals(create_evidence(create_comparison(gain))).get(RECALL_CHECK_NAME) == expected


def test_a_recall_check_prints_both_counts():
    checks = run_gate_checks(
        CHALLENGER, create_evidence(create_comparison(create_gain(40, both=9, losses=18))), CHAMPION
    )
    assert f"{RECALL_CHECK_NAME}: found 9/40 units, the champion 27/40; the loss is significant" in map(
        str, checks
    )


@pytest.mark.parametrize(
    ("unit_count", "wins", "losses"), [(7, 0, 0), (12, 0, 1), (15, 2, 3), (40, 9, 12), (9, 4, 0)]
)
def test_excludes_loss_agrees_with_a_numerical_score_test(unit_count, wins, losses):
    for margin in np.arange(0.05, 0.7, 0.05):
        fitted = minimize_scalar(
            lambda rate, margin=margin: (
                -np.log([rate, rate + margin, 1 - 2 * rate - margin])
                @ [wins, losses, unit_count - wins - losses]
            ),
            bounds=(1e-9, (1 - margin) / 2 - 1e-9),
            options={"xatol": 1e-9},
        )
        z_score = (wins - losses + unit_count * margin) / math.sqrt(
            unit_count * (2 * fitted.x + margin - margin**2)
        )
        assert excludes_loss(create_gain(unit_count, wins=wins, losses=losses), margin) == (z_score > 1.6449)


def test_one_case_at_a_site_is_inconclusive_until_an_evaluation_there_resolves_it():
    many, one = create_gain(20, both=18), create_gain(1, both=1)
    evidence = create_evidence(create_comparison(many, north=many, south=one))
    equal, worse = create_gain(40, both=27), create_gain(40, both=9, losses=18)
    unresolved = {f"{RECALL_CHECK_NAME} at south": "inconclusive"}

    assert get_refusals(evidence) == unresolved
    assert get_refusals(evidence, create_record(create_comparison(equal, east=equal))) == unresolved
    assert get_refusals(evidence, create_record(create_comparison(equal, South=equal))) == {}
    assert get_refusals(evidence, create_record(create_comparison(worse, south=worse))) == {
        RECALL_CHECK_NAME: "fail",
        f"{RECALL_CHECK_NAME} at south": "fail",
    }


def test_a_passing_evaluation_does_not_undo_a_failure():
    passing = create_record(create_comparison(create_gain(400, both=300)))
    failing = create_comparison(create_gain(40, both=9, losses=18))
    assert get_refusals(create_evidence(failing), passing) == {RECALL_CHECK_NAME: "fail"}
    assert get_refusals(create_evidence(), passing, create_record(failing, image_count=50)) == {
        RECALL_CHECK_NAME: "fail"
    }


def test_an_evaluation_of_three_units_does_not_overrule_the_run():
    evidence = create_evidence(create_comparison(create_gain(40, both=27)))
    small = create_comparison().replace(overall=create_gain(3, both=2, losses=1))
    assert get_refusals(evidence, create_record(small)) == {}
    assert get_refusals(create_evidence(), create_record(small))["overall"] == "fail"


def test_an_evaluation_counts_only_for_its_own_pair_of_models():
    comparison = create_comparison(create_gain(40, both=27))
    assert get_refusals(create_evidence(), create_record(comparison)) == {}
    for record in (
        create_record(comparison, model="other"),
        create_record(comparison.replace(rival="other")),
        create_record(comparison, adapted=True),
    ):
        assert get_refusals(create_evidence(), record) == {"evidence": "fail"}


def test_noise_is_not_taken_for_true_positives():
    gain = Gain(value=0, error=0.02, unit_count=200, noise_stddev=3, count_noise_stddev=7)
    comparison = create_comparison(gain)
    assert get_refusals(create_evidence(comparison, 4, 196, noise_stddev=3)) == {
        RECALL_CHECK_NAME: "inconclusive"
    }
    assert get_refusals(create_evidence(comparison, 150, 50, noise_stddev=3)) == {}


def test_a_challenger_that_sends_every_case_to_review_is_inconclusive():
    evidence = create_evidence(create_comparison(create_gain(40, both=27)), 0, 40)
    assert get_refusals(evidence) == {RECALL_CHECK_NAME: "inconclusive"}


def test_the_champions_own_model_needs_no_cases():
    assert get_refusals(create_evidence(create_comparison()), challenger=CHAMPION) == {}
    assert get_refusals(create_evidence(), challenger=CHAMPION) == {}


@pytest.mark.parametrize(
    ("true_positives", "false_negatives", "noise_stddev", "expected"),
    [
        (0, 0, 0, "inconclusive"),
        (0, 2, 0, "inconclusive"),
        (0, 6, 0, "fail"),
        (2, 0, 0, None),
        (4, 4, 0, None),
        (3, 3, 2, "inconclusive"),
        (5, 3, 2, None),
    ],
)
def test_a_first_champion_must_be_shown_to_find_each_serious_finding(
    true_positives, false_negatives, noise_stddev, expected
):
    evidence = create_evidence(None, true_positives, false_negatives, noise_stddev)
    assert get_refusals(evidence, champion=None).get(RECALL_CHECK_NAME) == expected


@pytest.mark.parametrize(("second_count", "expected"), [(3, None), (1, "inconclusive")])
def test_both_noised_counts_of_true_positives_are_used(second_count, expected):
    evidence = create_evidence(None, 3, 3, noise_stddev=2)
    counts = {LABEL: NoisedCount(value=second_count, noise_stddev=2)}
    evidence = evidence.replace(over_prior=evidence.over_prior.replace(true_positives=counts))
    assert get_refusals(evidence, champion=None).get(RECALL_CHECK_NAME) == expected


@pytest.mark.parametrize(
    ("true_positives", "false_negatives", "expected"), [(0, 1, "inconclusive"), (5, 1, None), (2, 30, "fail")]
)
def test_an_evaluation_decides_a_first_champions_finding(true_positives, false_negatives, expected):
    recall = {LABEL: Proportion(successes=true_positives, failures=false_negatives)}
    record = create_record(Comparison(rival=None, overall=ZERO_GAIN), recall=recall)
    assert get_refusals(create_evidence(None, 0, 0), record, champion=None).get(RECALL_CHECK_NAME) == expected


def create_legacy_evidence(support, *recall):
    """Return evidence without counts. `recall` is its value, lower bound and upper bound, if it has one."""
    metrics = {"recall": dict(zip(("value", "low", "high"), recall, strict=True))} if recall else {}
    evidence = create_evidence()
    labels = {LABEL: LabelResult(support=support, metrics=metrics)}
    return evidence.replace(overall=evidence.overall.replace(labels=labels))


def test_a_first_champion_without_counts_is_checked_by_its_recall():
    assert get_refusals(create_legacy_evidence(4, 0.5, 0, 1), champion=None) == {}
    assert get_refusals(create_legacy_evidence(4, 0, 0, 0.7), champion=None) == {
        RECALL_CHECK_NAME: "inconclusive"
    }
    assert get_refusals(create_legacy_evidence(0), champion=None) == {RECALL_CHECK_NAME: "inconclusive"}


@pytest.mark.parametrize(
    ("champion_evidence", "expected"),
    [
        (create_legacy_evidence(0), "note"),
        (create_legacy_evidence(3, 1, 0.025, 1), "note"),
        (create_legacy_evidence(4, 1, 0.158, 1), "fail"),
        (create_legacy_evidence(40, 0.1, 0, 0.3), "fail"),
        (create_evidence(None, 0, 0), "fail"),
        (None, "fail"),
    ],
)
def test_only_an_older_champions_untested_label_may_be_dropped(champion_evidence, expected):
    challenger = CHALLENGER.replace(decisions={"normal": Decision()})
    checks = run_gate_checks(challenger, create_evidence(create_comparison()), CHAMPION, champion_evidence)
    assert {check.name: check.result for check in checks}["labels"] == expected


def test_a_rerun_with_the_champions_scores_needs_no_more_cases():
    comparison = create_comparison(create_gain(2, both=2))
    assert get_refusals(create_evidence(comparison)) == {RECALL_CHECK_NAME: "inconclusive"}
    assert get_refusals(create_evidence(comparison.replace(same_scores=True))) == {}


def test_changed_test_labels_add_a_note():
    comparison = create_comparison(create_gain(40, both=27)).replace(changed_labels={LABEL: 3})
    note = run_gate_checks(CHALLENGER, create_evidence(comparison), CHAMPION)[-1]
    assert (note.name, note.passed) == ("test labels", True)
    assert f"{LABEL} on 3" in note.detail
