import re
from datetime import UTC, datetime

import pytest

from otoflow.evaluation.report import render_evaluation_report
from otoflow.model.card import render_model_card
from otoflow.model.directory import CARD_FILE, REPORT_FILE
from otoflow.model.evaluation_results import SCORE_BIN_COUNT, Estimate, Evidence, LabelResult, TrainingHistory
from otoflow.model.spec import PrivacyGuarantee
from otoflow.model.verdicts import ConfusionCounts


def test_report_and_card_say_that_the_model_is_synthetic(model):
    assert "Evaluation report (synthetic)" in model.read(REPORT_FILE).decode()
    assert "trained on generated images" in model.read(CARD_FILE).decode()


def test_the_report_has_every_source_and_no_external_resources(model):
    page = model.read(REPORT_FILE).decode()
    assert "By finding at north" in page
    assert "By finding at south" in page
    assert page.count('src="') == page.count('src="data:') >= 5


@pytest.mark.parametrize(
    ("pairs", "expected_text"),
    [
        ((), "Findings were never seen together in training"),
        ((("earwax_plug", "normal"),), "never seen together in training: Normal with Tympanosclerosis"),
    ],
)
def test_the_card_lists_findings_that_never_co_occurred(model, pairs, expected_text):
    assert expected_text in render_model_card(
        model.spec.replace(seen_together=pairs), Evidence.from_model(model)
    )


def test_user_supplied_names_are_escaped(model):
    name = "<script>$x^$</script>|"
    labels = [finding.replace(name=name + finding.id) for finding in model.spec.taxonomy.labels]
    spec = model.spec.replace(taxonomy={"labels": labels}, recipe=model.spec.recipe.replace(name=name))
    evidence = Evidence.from_model(model)
    evidence = evidence.replace(sources={name: evidence.overall, "other": evidence.overall})
    assert "<script>" not in render_evaluation_report(spec, evidence, TrainingHistory.from_model(model))
    assert "<script>" not in render_model_card(spec, evidence)


def test_the_report_marks_a_serious_finding_that_one_site_misses(model):
    evidence = Evidence.from_model(model)
    counts = ConfusionCounts(true_positives=1, false_positives=0, false_negatives=4, true_negatives=50)
    labels = {"tympanic_perforation": LabelResult(support=5, metrics={}, counts=counts)}
    evidence = evidence.replace(sources=evidence.sources | {"south": evidence.overall.replace(labels=labels)})
    page = render_evaluation_report(model.spec, evidence, TrainingHistory.from_model(model))
    assert re.search(r">unfit</b>\s*<b class=\"warning\">recall 0.20</b>\s*<br><small>found 1/5", page)
    assert "unfit: found 1/5" in render_model_card(model.spec, evidence)
    assert f"evaluated on {datetime.now(UTC).year}-" in page


def test_vacuous_and_noisy_figures_are_not_printed(model):
    evidence = Evidence.from_model(model)
    labels = evidence.overall.labels | {
        "normal": LabelResult(support=0, metrics={"accuracy": Estimate(value=0.99, low=0.98, high=0.99)}),
        "earwax_plug": LabelResult(support=2, metrics={"recall": Estimate(value=1, low=0, high=1)}),
    }
    scores = dict.fromkeys(("present_scores", "absent_scores"), (0,) * SCORE_BIN_COUNT)
    labels = {label: result.replace(**scores) for label, result in labels.items()}
    evidence = evidence.replace(overall=evidence.overall.replace(labels=labels))
    for text in (
        render_evaluation_report(model.spec, evidence, TrainingHistory.from_model(model)),
        render_model_card(model.spec, evidence),
    ):
        assert "too noisy to report" in text
        assert "0.98–0.99" not in text and "0.00–1.00" not in text


def test_a_federated_version_names_its_unit_and_each_sites_rounds(model):
    evidence = Evidence.from_model(model).replace(
        site_rounds={"north": (12, 12), "south": (3, 12), "west": (1, 12)}
    )
    federated = model.spec.replace(
        dataset=None, privacy=PrivacyGuarantee(epsilon=8, delta=1e-5, unit="patient")
    )
    for text in (
        render_evaluation_report(federated, evidence, TrainingHistory.from_model(model)),
        render_model_card(federated, evidence),
    ):
        assert all(
            part in text for part in ("averaged over patients", "3 of 12", "1 of 12", "Calibration error")
        )
    assert "averaged over images" in render_model_card(model.spec, evidence)
