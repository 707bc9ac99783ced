"""Swapping models, counting, and feedback."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from otoflow.errors import OtoflowError
from otoflow.model.directory import GRAPH_FILE, ModelDirectory
from otoflow.model.heat_maps import HEAT_MAPS_FILE
from otoflow.storage.store import open_store
from otoflow_serving import limits
from otoflow_serving.answer_ids import AnswerIdIssuer
from otoflow_serving.authentication import Caller
from otoflow_serving.feedback import FeedbackRepository
from otoflow_serving.limits import RequestError


@pytest.fixture
def model_copy(model, tmp_path):
    return ModelDirectory.open(shutil.copytree(model.path, tmp_path / "copy"))


def test_swapping_under_load_drops_no_request(start_server, model, model_copy, jpeg):
    decisions = model.spec.decisions
    shifted = {label: decision.replace(shift=decision.shift + 0.5) for label, decision in decisions.items()}
    models = {
        "1": model,
        "2": ModelDirectory.write_manifest(model_copy.path, model.spec.replace(decisions=shifted)),
    }
    client, done, observed_results = start_server(), threading.Event(), set()

    def send_requests():
        while not done.is_set():
            first, second = client.predict(jpeg, jpeg).raise_for_status().json()["predictions"]
            assert first["model_version"] == second["model_version"]
            observed_results.update(
                (answer["model_version"], *answer["scores"].values()) for answer in (first, second)
            )

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(send_requests) for _ in range(4)]
        try:
            for version in "2121":
                client.server.service.swap_model(models[version], version)
                assert client.predict_one(jpeg)["model_version"] == version
        finally:
            done.set()
    for caller in callers:
        caller.result()
    assert len(observed_results) == len({tuple(scores) for _, *scores in observed_results}) == 2


@pytest.mark.parametrize(
    ("name", "rewrite_manifest"), [(GRAPH_FILE, False), (GRAPH_FILE, True), (HEAT_MAPS_FILE, False)]
)
def test_a_corrupt_version_leaves_the_old_one_serving(name, rewrite_manifest, start_server, model_copy, jpeg):
    client = start_server()
    (model_copy.path / name).write_bytes((model_copy.path / name).read_bytes()[:-100])
    with pytest.raises(OtoflowError, match="cannot be run" if rewrite_manifest else "checksum"):
        client.server.service.swap_model(
            ModelDirectory.write_manifest(model_copy.path, model_copy.spec)
            if rewrite_manifest
            else model_copy,
            "2",
        )
    assert client.predict_one(jpeg)["model_version"] == "1"
    assert client.read_metric("errors_total", kind="model_load") == 1


def test_a_loaded_model_outlives_its_directory(start_server, model_copy, jpeg):
    client = start_server(model_copy)
    shutil.rmtree(model_copy.path)
    assert client.predict(jpeg, verb="explain").json()["explanations"][0]["heat_maps"]


def test_100_requests_count_as_100(start_server, jpeg):
    client = start_server()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(client.predict_one, [jpeg] * 100))
    client.predict(b"x")
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    request_samples = [sample for sample in samples if sample.name == "otoflow_requests_total"]
    assert {sample.labels["code"]: sample.value for sample in request_samples} == {"200": 100, "400": 1}
    assert client.read_metric("images_total", site="local") == 100
    assert client.read_metric("errors_total", kind="bad_image") == 1


def test_a_large_batch_does_not_block_a_single_image(start_server, block_inference, jpeg):
    client = start_server()
    reached, release = block_inference(client)
    with ThreadPoolExecutor() as pool:
        batch = pool.submit(client.predict, *[jpeg] * 128)
        assert reached.wait(60)
        release.set()
        client.predict_one(jpeg, headers={"x-otoflow-site": "alone"})
        assert client.read_metric("images_total", site="local") < 128
    assert batch.result().status_code == 200


def test_feedback_is_stored_replaced_and_counted_once(start_server, cli, jpeg):
    client = start_server()
    first, second = client.predict_one(jpeg), client.predict_one(jpeg)
    client.send_feedback(first, first["labels"]).raise_for_status()
    client.send_feedback(second, ["normal"]).raise_for_status()
    client.send_feedback(
        {"id": second["id"].upper()}, ["Ear wax", "cerumen", "cholesteatoma"]
    ).raise_for_status()
    stored = [json.loads(line) for line in cli("feedback").stdout.splitlines()]
    assert [
        (record["id"], record["site"], record["model_version"], record["predicted"], record["labels"])
        for record in stored
    ] == [
        (first["id"], "local", "1", first["labels"], first["labels"]),
        (second["id"], "local", "1", first["labels"], ["earwax_plug", "cholesteatoma"]),
    ]
    assert client.read_metric("feedback_total", site="local", verdict="agreed") == 1
    assert client.read_metric("feedback_total", site="local", verdict="corrected") == 1


def test_feedback_needs_the_sites_own_answer_and_known_labels(shared_client, jpeg):
    answer = shared_client.predict_one(jpeg, headers={"x-otoflow-site": "north"})
    assert shared_client.send_feedback(answer, []).status_code == 404
    for invalid_id in ("", "../../x", "é", answer["id"][:20], answer["id"][:16]):
        assert shared_client.send_feedback({"id": invalid_id}, []).status_code == 404
    response = shared_client.send_feedback(answer, ["flu"], headers={"x-otoflow-site": "north"})
    assert response.status_code == 400 and "unknown label 'flu'" in response.json()["error"]


def test_another_replica_takes_feedback_through_minio(start_server, bucket, model, jpeg):
    first_client, second_client = (
        start_server(store=open_store(bucket)),
        start_server(store=open_store(bucket)),
    )
    answer = first_client.predict_one(jpeg)
    assert first_client.server.service.served_model.issuer_registered.wait(60)
    second_client.server.service.swap_model(model, "2")
    stored = second_client.send_feedback(answer, ["normal"]).raise_for_status().json()
    assert (stored["model_version"], stored["predicted"]) == ("1", answer["labels"])
    assert [feedback.labels for feedback in FeedbackRepository(open_store(bucket))] == [("normal",)]


def test_a_broken_store_stops_feedback_but_not_answers(start_server, tmp_path, jpeg):
    (tmp_path / "disk").touch()
    client = start_server(store=open_store(tmp_path / "disk" / "store"))
    answer = client.predict_one(jpeg)
    assert client.send_feedback(answer, []).status_code == 503
    (tmp_path / "disk").unlink()
    assert client.send_feedback(answer, []).status_code == 200


def test_a_store_that_hangs_does_not_stall_the_caller(start_server, store, jpeg, monkeypatch):
    client, store_recovered = start_server(), threading.Event()
    monkeypatch.setattr(limits, "FEEDBACK_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(store, "exists", lambda key: not store_recovered.wait(120))
    try:
        assert client.send_feedback(client.predict_one(jpeg), []).status_code == 503
    finally:
        store_recovered.set()


@given(st.data())
def test_an_id_decrypts_to_its_findings_and_a_modified_id_is_rejected(model, tmp_path_factory, data):
    repository, issuer = (
        FeedbackRepository(open_store(tmp_path_factory.mktemp("book"))),
        AnswerIdIssuer.generate("1", model.spec),
    )
    repository.register_issuer(issuer)
    findings = data.draw(st.lists(st.sampled_from(model.spec.labels), unique=True))
    answer_id = issuer.issue_id("north", findings)
    assert set(repository.create_feedback(Caller("north"), answer_id, []).predicted) == set(findings)
    index = data.draw(st.integers(0, len(answer_id) - 2))
    with pytest.raises(RequestError):
        repository.create_feedback(
            Caller("north"),
            answer_id[:index] + ("b" if answer_id[index] == "a" else "a") + answer_id[index + 1 :],
            [],
        )
