"""From images to a served prediction, through the real commands, pipeline, MLflow and KServe client."""

import asyncio
import base64
import csv
import json
import sys
import urllib.request

import mlflow
import numpy as np
import pytest
from kserve import InferenceRESTClient, RESTConfig
from sklearn.metrics import jaccard_score
from sklearn.preprocessing import MultiLabelBinarizer

from otoflow.data.dataset import DataSet, get_image_key
from otoflow.data.synthetic import CAMERAS, generate_site
from otoflow.evaluation.results import compute_evaluation_result
from otoflow.model.evaluation_results import Evidence
from otoflow.registry.client import open_registry
from otoflow.registry.lookup import load_version
from otoflow.registry.versions import find_version
from otoflow.storage.store import open_store

OTOFLOW_COMMAND = [sys.executable, "-m", "otoflow_cli"]


@pytest.fixture
def trained_model(pipeline_home, monkeypatch):
    monkeypatch.setenv("OTOFLOW_HOME", str(pipeline_home))
    return load_version("challenger")[1]


def run_predict(cli, *arguments):
    return [json.loads(line) for line in cli("predict", *arguments, "--json").stdout.splitlines()]


def test_held_out_images_with_several_findings_reach_a_jaccard_of_0_8(cli, trained_model, tmp_path):
    site = generate_site(tmp_path / "unseen", 40, CAMERAS["south"], seed=99)
    rows = csv.DictReader((site / "labels.csv").read_text().splitlines())
    expected_labels = {
        str(site / row["image"]): row["labels"].split(";") for row in rows if ";" in row["labels"]
    }
    predicted_labels = {
        line["image"]: line["labels"] for line in run_predict(cli, site, "--model", "challenger")
    }
    binarise = MultiLabelBinarizer(classes=trained_model.spec.labels).fit_transform
    assert len(expected_labels) > 20
    assert (
        jaccard_score(
            binarise(expected_labels.values()),
            binarise([predicted_labels[name] for name in expected_labels]),
            average="samples",
        )
        >= 0.8
    )


def test_predict_pyfunc_endpoint_and_evaluation_give_the_same_scores(
    cli, trained_model, run_server_process, find_free_port, tmp_path, request, monkeypatch
):
    store = open_store()
    test = DataSet.load(store, trained_model.spec.dataset).get_split("test")
    images = [store.read(get_image_key(sample.image)) for sample in test]
    paths = [tmp_path / f"{sample.image}.jpg" for sample in test]
    for path, image in zip(paths, images, strict=True):
        path.write_bytes(image)
    expected = [line["scores"] for line in run_predict(cli, *paths, "--model", "1")]

    scores = np.array([list(prediction.values()) for prediction in expected])
    assert (
        compute_evaluation_result(trained_model.spec, test, scores)
        == Evidence.from_model(trained_model).overall
    )

    monkeypatch.setattr(sys, "path", sys.path.copy())  # MLflow puts the version's own code first.
    with open_registry() as client:
        mlflow.set_tracking_uri(client.tracking_uri)
        request.addfinalizer(lambda: mlflow.set_tracking_uri(None))
        assert (
            mlflow.pyfunc.load_model("models:/otoflow@challenger").predict(images)["scores"].tolist()
            == expected
        )

    url = f"http://127.0.0.1:{(port := find_free_port())}"
    serve = [
        *OTOFLOW_COMMAND,
        "serve",
        "--model",
        "challenger",
        "--port",
        port,
        "--grpc-port",
        find_free_port(),
    ]
    body = {"instances": [{"b64": base64.b64encode(image).decode()} for image in images[:8]]}
    with run_server_process(serve, f"{url}/v2/health/ready"):
        response = asyncio.run(InferenceRESTClient(RESTConfig(protocol="v1")).infer(url, body, "otoflow"))
    assert [prediction["scores"] for prediction in response["predictions"]] == expected[:8]


def test_the_run_is_in_mlflow_with_its_report_and_the_ui_shows_it(
    trained_model, run_server_process, find_free_port, capfd
):
    with open_registry() as client:
        run = client.get_run(find_version(client, "challenger").run_id)
    assert run.info.status == "FINISHED"
    assert run.data.tags["synthetic"] == "true"
    assert run.data.params["encoder.backbone"] == "efficientnet_b0"
    assert (
        run.data.metrics["test_macro_f1"]
        == Evidence.from_model(trained_model).overall.metrics["macro_f1"].value
    )
    url = f"http://127.0.0.1:{(port := find_free_port())}"
    command = [*OTOFLOW_COMMAND, "ui", "--port", port]
    with run_server_process(command, f"{url}/health"):
        assert f"MLflow UI: {url}/#/models/otoflow\n" in capfd.readouterr().err
        page = urllib.request.urlopen(
            f"{url}/get-artifact?path=report.html&run_uuid={run.info.run_id}"
        ).read()
    assert page == trained_model.read("report.html")


@pytest.mark.parametrize(
    ("class_directory", "options", "cause"),
    [
        ("Cholestatoma", [], 'unknown label "Cholestatoma"; did you mean "Cholesteatoma"?'),
        (None, [], "holds no images"),
        ("normal", ["--recipe", "head: {dropout: 2}"], "head.dropout"),
        ("normal", [], "too few to divide"),
    ],
)
def test_invalid_input_stops_the_run_before_training(cli, tmp_path, jpeg, class_directory, options, cause):
    (tmp_path / "source" / (class_directory or "")).mkdir(parents=True)
    if class_directory:
        (tmp_path / "source" / class_directory / "ear.jpg").write_bytes(jpeg)
    result = cli("run", tmp_path / "source", *options, status=1)
    assert cause in result.stderr.partition("error: ")[2]
    assert "Training" not in result.stderr


def test_predict_reports_an_unreadable_file_and_continues(cli, model, tmp_path, jpeg):
    (tmp_path / "a.jpg").write_bytes(jpeg[:900])
    (tmp_path / "b.JPG").write_bytes(jpeg)
    result = cli("predict", tmp_path, "--model", model.path, "--json", status=1)
    assert "a.jpg: the image is damaged" in result.stderr
    line = json.loads(result.stdout)
    assert list(line)[:6] == ["image", "labels", "scores", "not_assessed", "needs_review", "review_reason"]
    assert list(line)[6:] == ["site_validated", "site_drifted", "laterality", "exam"]
    assert line["labels"] == ["tympanic_perforation"]
    assert "cholesteatoma" in line["not_assessed"]


def test_predict_without_a_champion_reports_the_remedy(cli, tmp_path, jpeg):
    (tmp_path / "a.jpg").write_bytes(jpeg)
    assert "otoflow promote challenger" in cli("predict", tmp_path / "a.jpg", status=1).stderr
