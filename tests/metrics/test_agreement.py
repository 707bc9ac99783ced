import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays
from hypothesis.strategies import sampled_from
from sklearn.metrics import cohen_kappa_score, f1_score, jaccard_score

from otoflow.data.dataset import Rating, Sample
from otoflow.evaluation.raters import RaterAgreements, write_rater_agreements
from otoflow.evaluation.report import render_evaluation_report
from otoflow.metrics.agreement import compute_agreement
from otoflow.model.evaluation_results import Evidence, TrainingHistory


@given(arrays(np.float32, (2, 12, 3), elements=sampled_from([0, 1]), fill=sampled_from([0, 1])))
def test_samples_figures_agree_with_scikit_learn(rater_targets):
    result = compute_agreement(("a", "b"), *rater_targets, "xyz")
    assert result.samples_f1 == pytest.approx(f1_score(*rater_targets, average="samples", zero_division=1))
    assert result.samples_jaccard == pytest.approx(
        jaccard_score(*rater_targets, average="samples", zero_division=1)
    )


@pytest.mark.parametrize("seed", range(3))
def test_kappa_agrees_with_scikit_learn_over_the_cells_that_both_assessed(seed):
    rater_targets = np.random.default_rng(seed).choice([0, 1, np.nan], (2, 60, 3), p=[0.6, 0.3, 0.1])
    for column, agreement in enumerate(compute_agreement(("a", "b"), *rater_targets, "xyz").labels.values()):
        first, second = rater_targets[:, ~np.isnan(rater_targets[..., column]).any(0), column]
        assert agreement.kappa == pytest.approx(cohen_kappa_score(first, second))
        assert agreement.first_only == pytest.approx((first > second).sum() / np.maximum(first, second).sum())


def test_the_command_gives_tables_that_leave_out_true_negatives(cli, tmp_path):
    ratings = [("wax", "wax"), ("wax", "normal"), ("wax", "normal"), ("normal", "wax"), ("normal", "normal")]
    lines = [
        f"{index}.jpg;E1;{first}\n{index}.JPG;E2;{second}" for index, (first, second) in enumerate(ratings)
    ]
    file = tmp_path / "ratings.csv"
    file.write_text("\n".join(["image;rater;labels", *lines, "9;E1;wax"]))
    (pair,) = json.loads(cli("agreement", file, "--json").stdout)["pairs"]
    assert (pair["images"], pair["samples_jaccard"]) == (5, 0.4)
    assert pair["labels"]["earwax_plug"] == pytest.approx(
        {"marked": 4, "both": 0.25, "first_only": 0.5, "second_only": 0.25, "f1": 0.4, "kappa": -2 / 13}
    )
    assert "Earwax plug 4 0.25 0.50 0.25 0.40 -0.15" in " ".join(cli("agreement", file).stdout.split())
    file.write_text("image,labels\na.jpg,wax")
    assert "no image was rated by two raters" in cli("agreement", file, status=1).stderr


def test_the_report_compares_the_model_with_each_rater(model, tmp_path):
    labels = model.spec.labels
    samples = [
        Sample(
            image=str(index),
            source="s",
            group=str(index),
            split="test",
            ratings=(Rating(rater="E1", present=[labels[index]]), Rating(rater="<E2>", present=[labels[0]])),
        )
        for index in range(4)
    ]
    unrated_samples = [sample.replace(ratings=()) for sample in samples]
    write_rater_agreements(tmp_path, model.spec, unrated_samples, np.eye(4, len(labels)))
    assert RaterAgreements.from_directory(tmp_path) is None
    write_rater_agreements(tmp_path, model.spec, samples, np.eye(4, len(labels)))
    raters = RaterAgreements.from_directory(tmp_path)
    assert {agreement.second: agreement.samples_f1 for agreement in raters.with_model} == {
        "E1": 1,
        "<E2>": 0.25,
    }
    assert [agreement.samples_f1 for agreement in raters.with_each_other] == [0.25]
    page = render_evaluation_report(
        model.spec, Evidence.from_model(model), TrainingHistory.from_model(model), raters
    )
    assert "Model and E1" in page and "&lt;E2&gt; and E1" in page
