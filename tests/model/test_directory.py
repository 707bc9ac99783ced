import json
import shutil
import tarfile
from pathlib import Path

import pytest

from otoflow.errors import OtoflowError
from otoflow.model.directory import GRAPH_FILE, SPEC_CHECKSUM_FILE, SPEC_FILE, WEIGHTS_FILE, ModelDirectory
from otoflow.model.predictor import Predictor


@pytest.fixture
def model_copy(model, tmp_path):
    return ModelDirectory.open(shutil.copytree(model.path, tmp_path / "copy"))


def test_a_changed_graph_is_never_run(model_copy):
    graph = bytearray(model_copy.read(GRAPH_FILE))
    graph[len(graph) // 2] ^= 1
    (model_copy.path / GRAPH_FILE).write_bytes(graph)
    with pytest.raises(OtoflowError, match=r"model\.onnx does not match its checksum"):
        Predictor(model_copy)


def test_a_missing_file_is_named(model_copy):
    (model_copy.path / WEIGHTS_FILE).unlink()
    with pytest.raises(OtoflowError, match=r"it has no model\.keras"):
        model_copy.verify_checksums()


def test_a_model_for_other_preprocessing_is_refused(model_copy):
    with pytest.raises(OtoflowError, match="needs preprocessing version 99"):
        Predictor(ModelDirectory(model_copy.path, model_copy.spec.replace(preprocessing=99)))


def edit_spec(path, edit):
    values = json.loads((path / SPEC_FILE).read_bytes())
    edit(values)
    (path / SPEC_FILE).write_text(json.dumps(values, indent=2))


@pytest.mark.parametrize(
    "edit",
    [
        lambda values: values["decisions"]["normal"].update(threshold=0.0123),
        lambda values: values["decisions"]["normal"].update(shift=3),
        lambda values: values.update(synthetic=False),
        lambda values: values.update(decisions=dict(reversed(values["decisions"].items()))),
        lambda values: values["files"].pop(SPEC_CHECKSUM_FILE),
    ],
)
def test_an_edited_spec_does_not_open(model_copy, edit):
    ModelDirectory.write_manifest(model_copy.path, model_copy.spec)
    edit_spec(model_copy.path, lambda values: None)
    ModelDirectory.open(model_copy.path)
    edit_spec(model_copy.path, edit)
    with pytest.raises(OtoflowError, match=r"model\.json"):
        ModelDirectory.open(model_copy.path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda values: values["decisions"]["normal"].update(threshold=0.0123),
            "other thresholds than its report",
        ),
        (lambda values: values["files"].pop("report.html"), "does not list report"),
        (lambda values: values.update(synthetic=False), "is not synthetic"),
        (
            lambda values: values.update(privacy={"epsilon": 1, "delta": 1e-5, "unit": "patient"}),
            "privacy guarantee",
        ),
    ],
)
def test_an_edit_is_detected_in_a_version_without_a_checksum(tmp_path, edit, message):
    with tarfile.open(Path(__file__).parents[1] / "formats/release-0.2.0/files.tar.xz") as archive:
        members = [member for member in archive if "documents/export" in member.name]
        archive.extractall(tmp_path, members, filter="data")
    path = tmp_path / "documents/export"
    assert SPEC_CHECKSUM_FILE not in ModelDirectory.open(path).spec.files
    edit_spec(path, edit)
    with pytest.raises(OtoflowError, match=message):
        ModelDirectory.open(path)
