import pytest

from otoflow.config.recipe import Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.model.adaptation import Adaptation, LinearHead
from otoflow.model.evaluation_results import Comparison, EvaluationResult, Evidence, Gain, LabelResult
from otoflow.model.spec import Decision, ModelSpec
from otoflow.model.verdicts import ConfusionCounts
from otoflow.promotion.adaptation_checks import check_adaptations

BASE = ModelSpec(
    recipe=Recipe(),
    taxonomy=Taxonomy.load(),
    decisions=dict.fromkeys(("normal", "cholesteatoma"), Decision()),
)
HEAD = LinearHead.model_construct(threshold=0.5)


def create_adaptations(
    true_positives=8,
    false_negatives=2,
    heads=("cholesteatoma",),
    over_prior=0.3,
    over_base=0.1,
    synthetic=False,
):
    """Return one site's adaptation, with only the fields that the gate reads."""
    counts = ConfusionCounts(
        true_positives=true_positives, false_positives=0, false_negatives=false_negatives, true_negatives=40
    )
    labels = {
        "cholesteatoma": LabelResult(support=true_positives + false_negatives, metrics={}, counts=counts)
    }
    prior, base = (
        Comparison(rival=None, overall=Gain(value=value, error=0.05, unit_count=50))
        for value in (over_prior, over_base)
    )
    overall = EvaluationResult(images=50, groups=50, metrics={}, labels=labels)
    evidence = Evidence(overall=overall, sources={}, method="", over_prior=prior, over_champion=base)
    adaptation = Adaptation.model_construct(
        site="East", heads=dict.fromkeys(heads, HEAD), synthetic=synthetic, evidence=evidence
    )
    return {"east": adaptation}


def get_refusals(adaptations, champion_adaptations=None):
    checks = check_adaptations(BASE, adaptations, champion_adaptations or {}, has_real_champion=True)
    return {check.name: check.result for check in checks if not check.passed}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {}),
        ({"true_positives": 0, "false_negatives": 0, "heads": ()}, {}),
        ({"over_prior": 0.01}, {"label prior at East": "fail"}),
        ({"over_base": -0.2}, {"adaptation East": "fail"}),
        ({"true_positives": 0, "false_negatives": 3}, {"recall cholesteatoma at East": "inconclusive"}),
        ({"true_positives": 0, "false_negatives": 9, "heads": ()}, {"recall cholesteatoma at East": "fail"}),
        (
            {"true_positives": 0, "false_negatives": 3, "heads": ()},
            {"recall cholesteatoma at East": "inconclusive"},
        ),
        ({"true_positives": 1, "false_negatives": 2, "heads": ()}, {}),
        ({"synthetic": True}, {"synthetic at East": "fail"}),
    ],
)
def test_a_new_adaptation_is_checked_by_its_cross_validation(changes, expected):
    assert get_refusals(create_adaptations(**changes)) == expected


def test_the_champions_adaptations_are_required_and_not_checked_again():
    champion_adaptations = create_adaptations(heads=("otorrhea",), over_prior=0)
    assert get_refusals(champion_adaptations, champion_adaptations) == {}
    assert get_refusals({}, champion_adaptations) == {"adaptation East": "fail"}
    assert get_refusals(create_adaptations(), champion_adaptations) == {"labels at East": "fail"}
