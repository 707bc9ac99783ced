"""One endpoint answers each site with its own adaptation."""

import json

import grpc
import pytest

from otoflow.data.synthetic import CAMERAS, generate_site, render_ear_image
from otoflow.model.directory import ModelDirectory
from otoflow.model.input_filter import ReviewReason
from otoflow.model.predictor import Predictor
from otoflow.operations.adaptation_run import AdaptationRequest, adapt_model
from otoflow_serving.tokens import TokenFile
from tests.serving.test_authentication import infer_over_grpc
from tests.serving.test_protocols import encode_base64

EAST = {"x-otoflow-site": "East"}
NEW_LABEL = "cholesteatoma"
WAX = render_ear_image(["earwax_plug"], ear=11, camera=CAMERAS["east"])
TUBE = render_ear_image(["ventilation_tube"], ear=12, camera=CAMERAS["east"])


@pytest.fixture(scope="module")
def adapted_model(model, tmp_path_factory) -> ModelDirectory:
    """East calls a tube `NEW_LABEL`, which the base model does not assess."""
    directory = tmp_path_factory.mktemp("adapted")
    source = generate_site(directory / "east", 45, CAMERAS["east"], seed=7)
    label_file = source / "labels.csv"
    label_file.write_text(label_file.read_text().replace("ventilation_tube", NEW_LABEL))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTOFLOW_HOME", str(directory / "home"))
        return adapt_model(
            model, AdaptationRequest("east", [str(source)], is_local=True), directory / "model"
        ).model


def test_an_adapted_site_gets_its_own_labels_in_every_route(start_server, adapted_model):
    # The token decides the site, whatever the header says.
    headers = {
        "authorization": f"Bearer {TokenFile().add_token('camera', 'East')}",
        "x-otoflow-site": "north",
    }
    client, predictor = start_server(adapted_model, client={"headers": headers}), Predictor(adapted_model)
    labels = list(predictor.get_spec("east").labels)
    answer = client.predict_one(TUBE)
    assert answer["scores"] == predictor.predict(TUBE, "east").scores
    assert NEW_LABEL in answer["labels"] and list(answer["thresholds"]) == labels
    assert (answer["site_validated"], answer["site_drifted"]) == (True, False)
    assert client.read_metric("findings_total", site="East", label=NEW_LABEL) == 1
    assert client.read_metric("stage_seconds_count", stage="infer") == 1

    assert NEW_LABEL in client.send_feedback(answer, ["normal"]).json()["predicted"]
    [explanation] = client.predict(TUBE, verb="explain").json()["explanations"]
    assert list(explanation["heat_maps"]) == answer["labels"]
    model_description = client.get("/model").json()
    assert {label["id"] for label in model_description["labels"] if label["assessed"]} == set(labels)

    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [encode_base64(TUBE)]}
    response = client.post("/v2/models/otoflow/infer", json={"inputs": [tensor]}).json()
    assert response["parameters"]["labels"].split(",") == labels
    assert response["outputs"][2]["data"] == [label in answer["labels"] for label in labels]
    assert json.loads(response["outputs"][0]["data"][0])["site_validated"]
    assert client.get("/v2/models/otoflow").json()["outputs"][1]["shape"] == [-1, len(labels)]
    with grpc.insecure_channel(client.server.grpc_address) as channel:
        assert infer_over_grpc(channel, TUBE, headers).parameters["labels"].string_param.split(",") == labels


def test_other_sites_keep_the_base_models_answers(
    start_server, adapted_model, sample_images, expected_predictions
):
    answer = start_server(adapted_model).predict_one(sample_images[1], headers={"x-otoflow-site": "north"})
    assert (answer["scores"], answer["labels"]) == (
        expected_predictions[1].scores,
        expected_predictions[1].labels,
    )
    assert answer["site_validated"] and NEW_LABEL in answer["not_assessed"]


def test_unfamiliar_images_are_counted_and_make_their_site_drift(start_server):
    client = start_server(client={"headers": EAST})
    first = client.predict_one(WAX)
    assert (first["review_reason"], first["site_validated"], first["site_drifted"]) == (
        ReviewReason.UNFAMILIAR,
        False,
        False,
    )
    assert client.read_metric("reviews_total", site="East", reason="unfamiliar") == 1
    client.predict(*(render_ear_image(["normal"], ear, camera=CAMERAS["east"]) for ear in range(45)))
    assert client.predict_one(WAX)["site_drifted"] is True
    assert client.predict_one(WAX, headers={"x-otoflow-site": "south"})["site_drifted"] is False
