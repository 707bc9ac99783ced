import asyncio
import base64
import json

import pandas as pd
import pytest
from kserve import InferenceGRPCClient, InferInput, InferRequest

from otoflow.model.predictor import Predictor
from otoflow.registry.pyfunc import Pyfunc
from tests.images.clip_files import blur_frame, encode_dicom_video, encode_video, render_frame
from tests.images.test_decode import encode_image

EAR = render_frame("earwax_plug")
STILLS = [encode_image(blur_frame(EAR)), encode_image(EAR)]
CLIP = encode_video([blur_frame(EAR), EAR, EAR])
PREDICT_PATH = "/v1/models/otoflow:predict"
FORM = [("image", ("still", data)) for data in STILLS]


def to_instance(data):
    return {"b64": base64.b64encode(data).decode()}


def select_exam_keys(answer):
    return {key: answer[key] for key in ("labels", "scores", "laterality", "exam")}


@pytest.fixture(scope="module")
def expected_answers(model):
    """The library's answers for the clip and for the group of stills."""
    predictor = Predictor(model)
    predictions = [predictor.predict_exam(files, None, "left").prediction for files in ([CLIP], STILLS)]
    assert [prediction.labels for prediction in predictions] == [["earwax_plug"]] * 2
    return [select_exam_keys(vars(prediction)) for prediction in predictions]


def test_v1_takes_a_clip_and_a_group_in_every_body_type(shared_client, expected_answers):
    instances = [to_instance(CLIP), {"exam": list(map(to_instance, STILLS))}]
    responses = [
        shared_client.post(
            PREDICT_PATH, json={"instances": [{"laterality": "left", **entry} for entry in instances]}
        ),
        shared_client.post(
            f"{PREDICT_PATH}?laterality=left", content=CLIP, headers={"Content-Type": "video/mp4"}
        ),
        shared_client.post(f"{PREDICT_PATH}?laterality=left&exam=true", files=FORM),
    ]
    answers = [answer for response in responses for answer in response.json()["predictions"]]
    assert list(map(select_exam_keys, answers)) == expected_answers * 2


def test_v2_takes_a_group_and_explains_it(shared_client, expected_answers):
    tensor = {
        "name": "image",
        "datatype": "BYTES",
        "shape": [2],
        "data": [to_instance(data)["b64"] for data in STILLS],
    }
    parameters = {"exam": True, "laterality": "left", "explain": True}
    response = shared_client.post(
        "/v2/models/otoflow/infer", json={"inputs": [tensor], "parameters": parameters}
    )
    [answer] = map(json.loads, response.json()["outputs"][0]["data"])
    assert select_exam_keys(answer) == expected_answers[1]
    assert list(answer["heat_maps"]) == ["earwax_plug"]


def test_grpc_takes_a_clip_and_a_group(shared_client, expected_answers):
    async def request_answer(files, **parameters):
        tensor = InferInput("image", [len(files)], "BYTES", files)
        async with InferenceGRPCClient(shared_client.server.grpc_address) as client:
            response = await client.infer(InferRequest("otoflow", [tensor], parameters=parameters))
        [answer] = response.get_output_by_name("answer").as_numpy()
        return select_exam_keys(json.loads(answer))

    assert asyncio.run(request_answer([CLIP], laterality="left")) == expected_answers[0]
    assert asyncio.run(request_answer(STILLS, laterality="left", exam=True)) == expected_answers[1]


def test_the_pyfunc_takes_a_clip_and_a_group(model, expected_answers):
    table = Pyfunc(Predictor(model)).predict(pd.DataFrame({"image": [CLIP, STILLS], "laterality": "left"}))
    assert list(map(select_exam_keys, table.to_dict("records"))) == expected_answers


def test_the_heat_map_is_that_of_the_best_frame(shared_client):
    [answer] = shared_client.post("/v1/models/otoflow:explain?exam=true", files=FORM).json()["explanations"]
    [expected] = shared_client.predict(STILLS[1], verb="explain").json()["explanations"]
    assert (answer["picture"], answer["heat_maps"]) == (expected["picture"], expected["heat_maps"])


def test_an_exam_counts_once(start_server, monkeypatch):
    client = start_server()
    observations = []
    drift_monitor = client.server.service.metrics.drift_monitor
    monkeypatch.setattr(drift_monitor, "observe_image", lambda *arguments: observations.append(arguments))
    client.predict_one(CLIP)
    assert len(observations) == client.read_metric("images_total", site="local") == 1
    assert client.server.service.queue_quota.usage == 0


def test_a_bad_clip_fails_only_its_own_entry(shared_client):
    bad_answer, answer = shared_client.predict(CLIP[:500], CLIP).json()["predictions"]
    assert "damaged" in bad_answer["error"]
    assert answer["labels"] == ["earwax_plug"]


@pytest.mark.parametrize(("laterality", "message"), [("right", "header says left"), ("up", "laterality")])
def test_a_wrong_laterality_is_refused(shared_client, laterality, message):
    response = shared_client.predict(
        encode_dicom_video(CLIP, Laterality="L"), params={"laterality": laterality}
    )
    assert response.status_code == 400
    assert message in response.json()["error"]
