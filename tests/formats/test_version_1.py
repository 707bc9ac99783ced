"""What earlier releases stored still opens, with every value.

`version-1/` was written by commit 6e0d698 from generated images, and is never written again. Its model's
graph is a small stand-in that reads only the mean colour.
"""

import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from otoflow.config.taxonomy import Taxonomy
from otoflow.data.dataset import DataSet
from otoflow.data.provenance import Blocklist
from otoflow.data.site_manifest import SiteManifest
from otoflow.errors import OtoflowError
from otoflow.federation.protocol.messages import unpack_message
from otoflow.federation.protocol.plan import Plan
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.federation.server.checkpoint import CheckpointMetadata, FederatedCheckpoint
from otoflow.model.directory import ModelDirectory
from otoflow.model.evaluation_results import compute_model_fingerprint
from otoflow.model.predictor import Predictor
from otoflow.storage.store import open_store
from otoflow.training.checkpoint import CheckpointFile
from otoflow_serving.authentication import Caller
from otoflow_serving.feedback import FeedbackRepository

ROOT = Path(__file__).parents[2]
FIXTURE_DIRECTORY = Path(__file__).with_name("version-1")
DOCUMENTS = sorted(FIXTURE_DIRECTORY.rglob("*.json"))


@pytest.fixture
def fixture_copy(tmp_path):
    return shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "kept")


@pytest.mark.parametrize("path", DOCUMENTS, ids=lambda path: str(path.relative_to(FIXTURE_DIRECTORY)))
def test_a_document_opens_with_every_value_and_a_newer_version_is_refused(check_document, path):
    check_document(path.read_bytes())


def test_a_data_set_keeps_its_id():
    for path in FIXTURE_DIRECTORY.glob("store/datasets/*"):
        assert DataSet.load(open_store(FIXTURE_DIRECTORY / "store"), path.stem).id == path.stem


def test_a_model_gives_the_same_scores():
    model = ModelDirectory.open(FIXTURE_DIRECTORY / "model")
    model.verify_checksums()
    prediction = Predictor(model).predict((FIXTURE_DIRECTORY / "ear.jpg").read_bytes())
    scores = {"normal": 0.79835, "earwax_plug": 0.74731, "tympanic_perforation": 0.40717}
    assert prediction.scores == pytest.approx(scores, abs=1e-3)
    assert (
        compute_model_fingerprint(model.spec) == "ca045cc6834bb45f"
    )  # Challengers' evidence names it by this.


def test_a_ledger_keeps_its_charges_its_patients_and_its_replies(fixture_copy):
    site = SitePolicy(
        name="south",
        source="",
        store=str(fixture_copy / "site/store"),
        ledger=fixture_copy / "site/ledger.db",
        epsilon_budget=8,
    )
    ledger, manifest = site.open_ledger(), SiteManifest.read(open_store(site.store))
    assert site.get_budget_status().epsilon_spent == 4
    assert ledger.get_participants("first") == manifest.pictures.keys()
    assert manifest.taxonomy == Taxonomy.load().compute_fingerprint()
    ledger.require_head((fixture_copy / "store/federation/heads/south.head").read_text())
    with pytest.raises(OtoflowError, match="already answered"):
        ledger.release_step("first", "round-1", b"another request", bytes)


def test_a_charged_run_keeps_its_terms_fingerprint():
    assert (
        Plan.from_file(FIXTURE_DIRECTORY / "run/plan.json").get_terms().compute_fingerprint()
        == "c154c8281f1744ab"
    )


def test_a_withdrawn_patient_stays_blocklisted(fixture_copy):
    blocklist = Blocklist(open_store(fixture_copy / "store"))
    assert (blocklist.contains_patient("patient-1-0002"), blocklist.contains_patient("patient-1-0003")) == (
        True,
        False,
    )


def test_a_training_checkpoint_opens_and_a_newer_one_is_refused_by_name(fixture_copy):
    file = CheckpointFile(open_store(fixture_copy / "store"), "checkpoints/stage-0.npz")
    state, arrays = file.load(), dict(np.load(fixture_copy / "store" / file.key))
    assert state.loss == arrays["loss"].tolist()
    np.testing.assert_equal(
        state.best_weights, [array for name, array in arrays.items() if name.startswith("best/")]
    )
    newer = io.BytesIO()
    np.savez(newer, **arrays | {"version": 99})
    file.store.write(file.key, newer.getvalue())
    with pytest.raises(OtoflowError, match=r"otoflow\.checkpoint format version 99"):
        file.load()


def test_a_federation_checkpoint_opens_and_a_newer_one_is_refused_by_name(check_document):
    checkpoint = FederatedCheckpoint.load_finished(open_store(FIXTURE_DIRECTORY / "store"), "first")
    arrays = safetensors.numpy.load_file(FIXTURE_DIRECTORY / "store/federation/runs/first/checkpoint")
    (header,) = arrays.keys() - checkpoint.arrays.keys()
    written = arrays.pop(header).tobytes()
    check_document(written)
    np.testing.assert_equal(checkpoint.arrays, arrays)
    assert checkpoint.network.kernel.shape == (512, 2)
    newer = json.dumps(json.loads(written) | {"format_version": 99}).encode()
    with pytest.raises(OtoflowError, match="federation-checkpoint format version 99"):
        unpack_message(
            CheckpointMetadata, safetensors.numpy.save({header: np.frombuffer(newer, np.uint8)}), "checkpoint"
        )


def test_a_stored_prediction_still_accepts_feedback():
    repository = FeedbackRepository(open_store(FIXTURE_DIRECTORY / "store"))
    (stored_feedback,) = repository
    assert repository.create_feedback(
        Caller(site="north", token_name=None), stored_feedback.id, ["normal"]
    ).predicted == ("normal",)


def test_the_reference_gives_every_format_its_version_and_its_fields(document_classes):
    rows = re.findall(
        r"(?m)^\| `(otoflow[.-][\w-]+)` \| (\d+) \|(.*)", (ROOT / "docs/storage.md").read_text()
    )
    documented = {name: (int(version), set(re.findall(r"`(\w+)`", rest))) for name, version, rest in rows}
    for name, document_class in document_classes.items():
        version, fields = documented.get(name, (None, set()))
        assert (version, document_class.model_fields.keys() - fields) == (document_class.VERSION, set()), (
            f"{name} in storage.md"
        )
