"""Configuration files, stored documents, and messages between coordinator and site."""

import json
import shutil

import numpy as np
import pytest

from otoflow.config.recipe import Recipe, list_presets
from otoflow.config.taxonomy import Taxonomy
from otoflow.federation.client.request_handler import Site
from otoflow.federation.protocol.messages import (
    Compatibility,
    SiteReply,
    SiteRequest,
    Task,
    pack_arrays,
    pack_message,
    unpack_message,
)
from otoflow.federation.protocol.plan import Plan
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.model.directory import ModelDirectory
from otoflow.model.predictor import Predictor
from otoflow.monitoring.drift_monitor import DriftMonitor
from otoflow.operations.patient_erasure import erase_patient
from otoflow.serialization import compute_sha256
from otoflow.storage.store import open_store
from otoflow_serving.tokens import TokenFile
from tests.formats.conftest import document_classes  # noqa: F401
from tests.formats.test_version_1 import DOCUMENTS, FIXTURE_DIRECTORY
from tests.fuzz.mutations import (
    TEXTS,
    allow_user_error,
    mutate_bytes,
    mutate_json,
    mutate_yaml,
    repeat_with_seeds,
)

LABELS = [{"id": "normal", "name": "Normal", "synonyms": ["healthy"]}, {"id": "wax", "serious": False}]
MAPPING = b"wax: earwax"
POLICY = {"name": "north", "source": "ears", "store": "store", "ledger": "ledger.db", "epsilon_budget": 8}
POLICY |= {
    "delta": 1e-5,
    "taxonomy": "t.yaml",
    "mapping": "m.yaml",
    "not_assessed": ["wax"],
    "test_share": 0.1,
}


def copy_directory(directory, tmp_path):
    shutil.rmtree(tmp_path / "copy", ignore_errors=True)
    return shutil.copytree(directory, tmp_path / "copy")


def mutate_json_file(random, path):
    path.write_bytes(mutate_json(random, json.loads(path.read_bytes())))


@repeat_with_seeds(100, min_acceptance_rate=0.05)
def test_recipes(tmp_path, random, acceptance):
    values = Recipe.parse(random.choice(list_presets())).model_dump(mode="json")
    values["encoder"] |= random.choice([{}, {"weights": "0" * 64}])
    (tmp_path / "recipe.yaml").write_bytes(mutate_yaml(random, values))
    with allow_user_error():
        recipe = Recipe.load(str(tmp_path / "recipe.yaml"))
        assert Recipe.parse(recipe.to_yaml()).compute_fingerprint() == recipe.compute_fingerprint()
        acceptance.record()


@repeat_with_seeds(100, min_acceptance_rate=0.08)
def test_taxonomies(tmp_path, random, acceptance):
    (tmp_path / "labels.yaml").write_bytes(mutate_yaml(random, {"labels": LABELS}))
    with allow_user_error("labels.yaml"):
        taxonomy = Taxonomy.from_file(tmp_path / "labels.yaml")
        assert Taxonomy.load(taxonomy.to_yaml()).compute_fingerprint() == taxonomy.compute_fingerprint()
        acceptance.record()


@repeat_with_seeds(200, min_acceptance_rate=0.1)
def test_site_policies(tmp_path, random, acceptance):
    (tmp_path / "site.yaml").write_bytes(mutate_yaml(random, POLICY))
    (tmp_path / "t.yaml").write_text(json.dumps({"labels": LABELS}))
    (tmp_path / "m.yaml").write_bytes(random.choice([MAPPING, mutate_bytes(random, MAPPING)]))
    with allow_user_error():
        policy = SitePolicy.load(tmp_path / "site.yaml")
        policy.get_budget_status(0), policy.get_cost_limit(1), policy.load_mapping(), policy.load_taxonomy()
        acceptance.record()


@repeat_with_seeds(300, min_acceptance_rate=0.08)
def test_stored_documents(document_classes, random, acceptance):  # noqa: F811
    values = json.loads(random.choice(DOCUMENTS).read_bytes())
    with allow_user_error("the document"):
        document_classes[values["format"]].from_json(mutate_json(random, values), "the document").to_json()
        acceptance.record()


@repeat_with_seeds(60, min_acceptance_rate=0.05)
def test_a_model_directory_that_opens_can_predict(tmp_path, store, random, acceptance):
    directory = copy_directory(FIXTURE_DIRECTORY / "model", tmp_path)
    spec = json.loads((directory / "model.json").read_bytes())
    name = random.choice(["model.json", "model.json", "reference.json", "model.onnx"])
    if name != "model.json":
        if name == "model.onnx":
            (directory / name).write_bytes((directory / name).read_bytes()[: random.randrange(6000)])
        else:
            mutate_json_file(random, directory / name)
        spec["files"][name] = compute_sha256((directory / name).read_bytes())
    (directory / "model.json").write_bytes(
        mutate_json(random, spec) if name == "model.json" else json.dumps(spec).encode()
    )
    with allow_user_error():
        predictor, drift = Predictor(ModelDirectory.open(directory)), DriftMonitor(store)
        output = predictor.run_inference(predictor.decode_image((FIXTURE_DIRECTORY / "ear.jpg").read_bytes()))
        json.dumps(predictor.postprocess_output(output).scores, allow_nan=False)
        drift.set_model(predictor.spec, predictor.reference)
        drift.observe_image("north", predictor.spec, output)
        drift.compute_reports()
        acceptance.record()


@repeat_with_seeds(100, min_acceptance_rate=0.08)
def test_tokens(tmp_path, random, acceptance):
    shutil.copy(FIXTURE_DIRECTORY / "cluster/tokens.json", tmp_path / "tokens.json")
    if random.random() < 0.5:  # Few mutated files are valid, so the names are also tried on an intact one.
        mutate_json_file(random, tmp_path / "tokens.json")
    tokens = TokenFile(tmp_path / "tokens.json")
    with allow_user_error():
        secret = tokens.add_token(*random.choices([*TEXTS, *["north"] * 20], k=2))
        assert tokens.find_token(secret)
        acceptance.record()


@repeat_with_seeds(30, min_acceptance_rate=0.35)
def test_withdrawals_of_consent(tmp_path, random, acceptance):
    directory = copy_directory(FIXTURE_DIRECTORY / "store", tmp_path)
    mutate_json_file(
        random, random.choice([*directory.glob("*.json"), *sorted(directory.glob("[dr]*/*.json"))])
    )
    with allow_user_error():
        patient = random.choice(["patient-1-0003", "patient-1-0002", random.choice(TEXTS)])
        erase_patient(patient, open_store(directory), in_advance=random.random() < 0.5)
        acceptance.record()


@pytest.fixture
def send_request(tmp_path):
    """`send_request(data)` returns the refusal, if any, of a stored site with a ledger and a manifest."""
    directory = copy_directory(FIXTURE_DIRECTORY / "site", tmp_path)
    locations = {"source": "", "store": str(directory / "store"), "ledger": directory / "ledger.db"}
    site = Site(SitePolicy(name="south", epsilon_budget=100, image_capacity=None, **locations))
    return lambda data: unpack_message(SiteReply, site.handle_request(data), "the reply")[0].refusal


@pytest.fixture(scope="module")
def valid_request():
    plan = Plan.from_file(FIXTURE_DIRECTORY / "run/plan.json").replace(run="second")
    return SiteRequest(plan=plan, compatibility=Compatibility.from_plan(plan), task=Task(step="check"))


def test_the_unmutated_request_is_accepted(send_request, valid_request):
    assert send_request(pack_message(valid_request, {})) is None


@repeat_with_seeds(150, min_acceptance_rate=0.03)
def test_no_request_causes_a_site_fault(send_request, valid_request, random, acceptance):
    header = np.frombuffer(mutate_json(random, json.loads(valid_request.to_json())), np.uint8)
    mutated_message = mutate_bytes(random, pack_message(valid_request, {"weights": np.zeros(3)}))
    refusal = send_request(pack_arrays({"header": header}) if random.random() < 0.8 else mutated_message)
    assert refusal != "site_fault"
    acceptance.record(refusal is None)


@repeat_with_seeds(100, min_acceptance_rate=0.03)
def test_replies(random, acceptance):
    arrays = {"update": np.ones((2, 3), random.choice([np.float16, np.float64, np.int8, bool]))}
    with allow_user_error("north"):
        _, arrays = unpack_message(
            SiteReply, mutate_bytes(random, pack_message(SiteReply(), arrays)), "north's reply"
        )
        assert all(np.isfinite(array).all() for array in arrays.values())
        acceptance.record()
