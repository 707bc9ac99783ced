import itertools
import runpy
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from otoflow.config.recipe import Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.model.evaluation_results import (
    Comparison,
    EvaluationResult,
    Evidence,
    Gain,
    LabelResult,
    compute_model_fingerprint,
)
from otoflow.model.spec import Decision, ModelSpec, PrivacyGuarantee
from otoflow.model.verdicts import ConfusionCounts
from otoflow.promotion.events import PromotionEvent, compute_champion_stack
from otoflow.promotion.gate import run_gate_checks

DECISIONS = dict.fromkeys(("normal", "cholesteatoma"), Decision())
CHAMPION = ModelSpec(
    recipe=Recipe(), taxonomy=Taxonomy.load(), decisions=DECISIONS, files={"model.onnx": "a"}
)
CHALLENGER = CHAMPION.replace(files={"model.onnx": "b"})
ZERO_GAIN = Gain(value=0, error=0.02, unit_count=100)
EQUAL_RECALL = Gain(value=0, error=0, unit_count=40, challenger_total=27)
COUNTS = ConfusionCounts(true_positives=27, false_positives=0, false_negatives=13, true_negatives=60)
LABEL_RESULTS = {"cholesteatoma": LabelResult(support=40, metrics={}, counts=COUNTS)}


def create_evidence(prior=None, **changes):
    comparison = Comparison(
        rival=compute_model_fingerprint(CHAMPION), overall=ZERO_GAIN, recall={"cholesteatoma": EQUAL_RECALL}
    ).replace(**changes)
    return Evidence(
        overall=EvaluationResult(images=1, groups=1, metrics={}, labels=LABEL_RESULTS),
        sources={},
        method="",
        over_prior=prior and Comparison(rival=None, overall=prior),
        over_champion=comparison,
    )


def list_failed_checks(stored_evidence, challenger=CHALLENGER, champion=CHAMPION):
    return [
        check.name for check in run_gate_checks(challenger, stored_evidence, champion) if not check.passed
    ]


@pytest.mark.parametrize(
    ("value", "error", "passes"),
    [(-0.08, 0.05, True), (-0.085, 0.05, False), (-0.02, 0, True), (-0.021, 0, False), (-0.16, 1, False)],
)
def test_the_overall_margin_is_the_noise_within_a_floor_and_a_ceiling(value, error, passes):
    assert list_failed_checks(create_evidence(overall=Gain(value=value, error=error))) == (
        [] if passes else ["overall"]
    )


def test_a_gain_overall_hides_no_loss_at_a_site_or_in_a_serious_finding():
    gain, loss = Gain(value=0.2, error=0.05), Gain(value=-0.2, error=0.05)
    challenger_evidence = create_evidence(
        overall=gain, sources={"north": gain, "south": loss}, recall={"cholesteatoma": loss}
    )
    assert list_failed_checks(challenger_evidence) == ["recall cholesteatoma", "site south"]


def test_a_label_may_be_added_but_not_dropped():
    extended_spec = CHALLENGER.replace(decisions=DECISIONS | {"otorrhea": Decision()})
    assert list_failed_checks(create_evidence(), extended_spec) == []
    assert list_failed_checks(create_evidence(), extended_spec.replace(decisions={"normal": Decision()})) == [
        "labels"
    ]


@pytest.mark.parametrize(
    ("guarantee", "passes"),
    [
        ((4, 1e-5, "patient"), True),
        ((8.001, 1e-5, "patient"), True),
        ((9, 1e-5, "patient"), False),
        ((8, 1e-3, "patient"), False),
        ((1, 1e-5, "group"), False),
        (None, False),
    ],
)
def test_privacy_may_not_weaken(guarantee, passes):
    champion = CHAMPION.replace(privacy=PrivacyGuarantee(epsilon=8, delta=1e-5, unit="patient"))
    challenger = CHALLENGER.replace(
        privacy=guarantee and dict(zip(("epsilon", "delta", "unit"), guarantee, strict=True))
    )
    assert list_failed_checks(create_evidence(), challenger, champion) == ([] if passes else ["privacy"])
    assert list_failed_checks(create_evidence(), challenger) == []


def create_guarantee(epsilon, site_count=0, honest_sites=0, fallback_epsilon=30):
    shared_noise = {
        "sites": tuple(map(str, range(site_count))),
        "honest_sites": honest_sites,
        "fallback_epsilon": fallback_epsilon,
    }
    return PrivacyGuarantee(
        epsilon=epsilon, delta=1e-5, unit="patient", shared_noise=shared_noise if site_count else None
    )


@pytest.mark.parametrize(
    ("challenger_privacy", "champion_privacy", "passes"),
    [
        (create_guarantee(8, 5, 5), create_guarantee(8), False),
        (create_guarantee(3, 5, 5, fallback_epsilon=None), create_guarantee(8), False),
        (create_guarantee(3, 5, 5, fallback_epsilon=8), create_guarantee(8), True),
        (create_guarantee(8), create_guarantee(8, 5, 5), True),
        (create_guarantee(8, 6, 6), create_guarantee(8, 5, 5), True),
        (create_guarantee(9, 5, 5), create_guarantee(8, 5, 5), False),
        (create_guarantee(8, 5, 4), create_guarantee(8, 5, 3), False),
    ],
)
def test_a_stronger_honesty_assumption_is_a_weaker_guarantee(challenger_privacy, champion_privacy, passes):
    challenger = CHALLENGER.replace(privacy=challenger_privacy)
    failed_checks = list_failed_checks(
        create_evidence(), challenger, CHAMPION.replace(privacy=champion_privacy)
    )
    assert failed_checks == ([] if passes else ["privacy"])


def test_stale_or_missing_evidence_fails_but_can_be_overridden():
    retuned = CHAMPION.replace(decisions=DECISIONS | {"normal": Decision(threshold=0.4)})
    for stored, champion, expected_prefix in [
        (create_evidence(), retuned, "stale"),
        (create_evidence(), CHAMPION.replace(files={"model.onnx": "c"}), "stale"),
        (create_evidence(overall=None), CHAMPION, "missing"),
        (None, CHAMPION, "missing"),
        (create_evidence(), None, "missing"),
    ]:
        (check,) = (check for check in run_gate_checks(CHALLENGER, stored, champion) if not check.passed)
        assert check.detail.startswith(expected_prefix) and not check.final


@pytest.mark.parametrize("champion", [None, CHAMPION.replace(synthetic=True)])
def test_a_first_real_champion_must_beat_the_prior(champion):
    assert list_failed_checks(create_evidence(Gain(value=0.3, error=0.1)), champion=champion) == []
    for gain in (Gain(value=0.1, error=0.1), Gain(value=0, error=0)):
        assert list_failed_checks(create_evidence(gain), champion=champion) == ["label prior"]


@given(st.floats(-1, 1), st.floats(0, 1), st.floats(0, 2))
def test_doing_better_never_turns_a_pass_into_a_refusal(value, increment, error):
    def get_failed_names(value):
        gain = Gain(value=value, error=error)
        return set(
            list_failed_checks(
                create_evidence(overall=gain, sources={"a": gain, "b": ZERO_GAIN}, recall={"c": gain})
            )
        )

    assert get_failed_names(value + increment) <= get_failed_names(value)


@given(st.lists(st.sampled_from(["promoted", "refused", "rolled back"])))
def test_the_lineage_is_a_stack(actions):
    stack, events = [], []
    for number, action in enumerate(actions):
        version = str(number % 3)
        if action == "promoted" and stack[-1:] != [version]:
            stack.append(version)
        elif action == "rolled back" and len(stack) > 1:
            version = stack.pop()
        elif action != "refused":
            continue
        champion = stack[-1] if stack else None
        events.append(
            PromotionEvent(at=datetime.now(UTC), by="", action=action, version=version, champion=champion)
        )
        assert compute_champion_stack(events) == stack


def test_a_rerun_passes_given_enough_units_and_a_clearly_worse_model_does_not():
    compute_pass_rate = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/promotion/gate.py"))[
        "compute_pass_rate"
    ]
    assert compute_pass_rate("Rerun", 500, trial_count=200) > 0.8
    assert compute_pass_rate("Rerun", 2000, epsilon=8, trial_count=200) > 0.8
    for unit_count, epsilon in itertools.product((4, 12, 90), (None, 8)):
        assert (
            compute_pass_rate(
                "Blind to a serious finding of 8% of ears", unit_count, epsilon, trial_count=100
            )
            <= 0.01
        )
    assert compute_pass_rate("20 points worse", 90, trial_count=200) < 0.03
    assert compute_pass_rate("20 points worse", 90, epsilon=8, trial_count=200) < 0.1
    assert compute_pass_rate("First champion, 82% right", 90, trial_count=200) > 0.97
    assert compute_pass_rate("First champion that guesses", 90, trial_count=200) < 0.03
    for unit_count, epsilon in itertools.product((12, 90), (None, 8)):
        scenario = "First champion, blind to a serious finding of 8% of ears"
        assert compute_pass_rate(scenario, unit_count, epsilon, trial_count=100) <= 0.05
    assert (
        compute_pass_rate(
            "First champion with a recall of 0.6 for both serious findings", 90, 8, trial_count=100
        )
        > 0.55
    )


def test_the_gate_and_the_alias_watcher_import_no_heavy_dependency():
    code = "import sys, otoflow.promotion.gate, otoflow.promotion.alias_watcher; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"tensorflow", "keras", "nvflare", "mlflow"} & set(loaded.split())


@pytest.mark.parametrize(
    ("sites", "passes"), [("north south east", True), ("north", False), ("north east", False), ("a b", True)]
)
def test_a_site_of_the_champion_may_not_go_untested(sites, passes):
    result = EvaluationResult(images=1, groups=1, metrics={}, labels={})
    challenger_evidence = create_evidence().replace(sources=dict.fromkeys(sites.split(), result))
    champion_evidence = challenger_evidence.replace(sources=dict.fromkeys(["north", "south"], result))
    assert (
        all(
            check.passed
            for check in run_gate_checks(CHALLENGER, challenger_evidence, CHAMPION, champion_evidence)
        )
        == passes
    )
