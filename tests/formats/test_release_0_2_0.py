"""What release 0.2.0 stored still opens, with every value.

`release-0.2.0/files.tar.xz` was written by that release on Python 3.11 from generated images, and is never
written again. `expected.json` holds what its commands printed. The archive contains:

- `home/`, without its caches: a central version 1 and a private version 2 of a network with five
  8-channel convolutions, a promotion history, two sites, feedback, and a run killed after round 3 of 12;
- `documents/`, the formats that lie outside a home, with an export and a site that was written off;
- the sources `north/` and `south/`, the recipes and `ear.jpg`.
"""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from otoflow.data.dataset import DataSet
from otoflow.data.provenance import Blocklist
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.federation.server.checkpoint import FederatedCheckpoint
from otoflow.model.evaluation_results import compute_model_fingerprint
from otoflow.registry.lookup import load_version
from otoflow.storage.store import open_store
from otoflow.training.checkpoint import CheckpointFile
from otoflow_serving.authentication import Caller
from otoflow_serving.feedback import FeedbackRepository

FIXTURES = Path(__file__).with_name("release-0.2.0")
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
FORMAT_COUNT = 29
"""Every format with a JSON header but the two that lie in databases: the ledger and the promotion events."""

PYFUNC_SCRIPT = """
import json, pathlib, sys
{first_import}
import mlflow
mlflow.set_tracking_uri(sys.argv[1])
model = mlflow.pyfunc.load_model("models:/otoflow@champion")
print(json.dumps(model.predict([pathlib.Path(sys.argv[2]).read_bytes()])["scores"][0]))
"""


@pytest.fixture
def release_directory(home):
    """The directory of the extracted archive, whose `home/` is the test's home."""
    with tarfile.open(FIXTURES / "files.tar.xz") as archive:
        archive.extractall(home.parent, filter="data")
    return home.parent


def assert_contains(actual, expected):
    """Assert that `actual` has every value of `expected`; its objects may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_contains(*pair)
    else:
        assert actual == expected


def test_every_document_opens_with_every_value(release_directory, check_document):
    files = [*release_directory.rglob("*.json")]
    documents = [data for data in map(Path.read_bytes, files) if data.startswith(b'{"format"')]
    for path in [
        *release_directory.glob("documents/*.safetensors"),
        *release_directory.glob("home/store/federation/runs/*/c*"),
    ]:
        documents.append(safetensors.numpy.load_file(path)["header"].tobytes())
    for data in documents:
        check_document(data)
    assert len({json.loads(data)["format"] for data in documents}) == FORMAT_COUNT


def test_data_sets_keep_their_ids_and_images(release_directory, store):
    paths = list(release_directory.glob("home/store/datasets/*"))
    assert len(paths) == 4
    for path in paths:
        dataset = DataSet.load(store, path.stem)
        assert dataset.id == path.stem
        assert all(store.exists(f"images/{sample.image[:2]}/{sample.image}") for sample in dataset.samples)


@pytest.mark.parametrize(("model", "version"), [("champion", "1"), ("2", "2"), ("documents/export", "1")])
def test_a_version_gives_the_same_scores(release_directory, cli, monkeypatch, model, version):
    monkeypatch.chdir(release_directory)
    prediction = json.loads(cli("predict", "ear.jpg", "--model", model, "--json").stdout)
    assert prediction["scores"] == pytest.approx(EXPECTED["predictions"][version]["scores"], abs=1e-4)
    assert compute_model_fingerprint(load_version(version)[1].spec) == EXPECTED["identities"][version]


def test_the_keras_network_gives_the_logits_of_the_graph(release_directory):
    import keras

    from otoflow.model.predictor import Predictor

    _, model = load_version("1")
    predictor = Predictor(model)
    pixels = predictor.decode_image((release_directory / "ear.jpg").read_bytes())
    logits = keras.saving.load_model(model.path / "model.keras")(pixels[None])[0]
    np.testing.assert_allclose(np.ravel(logits), predictor.run_inference(pixels).logits, atol=1e-4)


def test_versions_and_history_are_the_same(release_directory, cli):
    assert_contains(json.loads(cli("versions", "--json").stdout), EXPECTED["versions"])


@pytest.mark.parametrize("first_import", ["", "import otoflow"], ids=["stored code", "installed code"])
def test_a_version_loads_as_a_pyfunc(release_directory, cli, first_import):
    cli("versions")  # Any registry command rewrites the addresses of a moved home.
    script = PYFUNC_SCRIPT.format(first_import=first_import)
    command = [
        sys.executable,
        "-P",
        "-c",
        script,
        f"sqlite:///{release_directory}/home/mlflow.db",
        release_directory / "ear.jpg",
    ]
    scores = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert scores == pytest.approx(EXPECTED["predictions"]["1"]["scores"], abs=1e-4)


def test_ledgers_keep_their_charges(release_directory, cli):
    assert_contains(json.loads(cli("privacy", "--json").stdout), EXPECTED["privacy"])
    written_off = SitePolicy.load(release_directory / "documents/written-off-site/policy.yaml")
    assert written_off.get_budget_status().epsilon_spent == pytest.approx(16)


def test_an_interrupted_run_resumes_at_no_cost(release_directory, store, cli, monkeypatch):
    interrupted = EXPECTED["interrupted"]
    checkpoint = FederatedCheckpoint.load(store, interrupted["run"])
    assert checkpoint.metadata.rounds == interrupted["rounds"]
    assert checkpoint.plan.get_terms().compute_fingerprint() == interrupted["terms"]

    monkeypatch.chdir(release_directory)
    sites = ["--site", "north=north", "--site", "south=south"]
    cli("federate", *sites, "--recipe", "head.yaml", "--epsilon", 6, "--rounds", 12)
    assert FederatedCheckpoint.load_finished(store, interrupted["run"]).metadata.rounds == 12
    assert_contains(json.loads(cli("privacy", "--json").stdout), EXPECTED["privacy"])


def test_feedback_is_kept_and_its_answer_can_be_corrected_again(release_directory, store, cli):
    assert_contains([json.loads(line) for line in cli("feedback").stdout.splitlines()], EXPECTED["feedback"])
    answer_id = EXPECTED["feedback"][0]["id"]
    corrected = FeedbackRepository(store).create_feedback(
        Caller(site="north", token_name=None), answer_id, ["normal"]
    )
    assert (corrected.model_version, corrected.labels) == ("1", ("normal",))


def test_an_erased_patient_stays_blocklisted(release_directory, store):
    blocklist = Blocklist(store)
    assert (blocklist.contains_patient("patient-2-0001"), blocklist.contains_patient("patient-2-0002")) == (
        True,
        False,
    )


def test_a_training_checkpoint_opens(release_directory):
    state = CheckpointFile(open_store(release_directory / "documents"), "checkpoint.npz").load()
    assert (state.loss, state.validation_loss) == ([0.9, 0.7], [1.0, 0.8])
    assert [array.shape for array in (*state.best_weights, *state.latest_variables)] == [(8, 6), (8, 6), (2,)]
