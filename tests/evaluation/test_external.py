"""`otoflow evaluate`, on a model whose logits are an image's mean colour and on a trained one."""

import io
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from otoflow.config.recipe import Encoder, Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.dataset import DataSet, Sample
from otoflow.data.site_manifest import SiteManifest
from otoflow.data.synthetic import render_ear_image
from otoflow.errors import OtoflowError
from otoflow.evaluation.answers import count_answers
from otoflow.evaluation.external import evaluate_sources
from otoflow.model.predictor import Prediction, Predictor
from otoflow.model.spec import Decision, ModelSpec
from otoflow.promotion.promote import promote_version
from otoflow.storage.store import open_store

pytest_plugins = ["tests.plugins.mlflow_registry"]

PERFORATION = "tympanic_perforation"
BASE_INSTALL_SCRIPT = """
import sys
for name in ("mlflow", "tensorflow", "keras", "scipy", "matplotlib", "onnx", "huggingface_hub", "kfp"):
    sys.modules[name] = None  # Importing it now fails.
from otoflow_cli.main import main
main()
"""


@pytest.fixture(scope="module")
def clinic_source(tmp_path_factory):
    """Class directories with 10 generated ears each, one copy of an image, and one unreadable file."""
    directory = tmp_path_factory.mktemp("images") / "clinic"
    for offset, label in enumerate(["normal", PERFORATION]):
        (directory / label).mkdir(parents=True)
        for index in range(10):
            findings = [] if label == "normal" else [label]
            image = render_ear_image(findings, ear=9000 + 100 * offset + index)
            (directory / label / f"{index}.jpg").write_bytes(image)
    shutil.copy(directory / "normal/0.jpg", directory / "normal/copy.jpg")
    (directory / "normal/broken.jpg").write_bytes(b"not an image")
    return directory


def test_counts_are_of_the_served_answers():
    spec = ModelSpec(
        recipe=Recipe(),
        taxonomy=Taxonomy.load(),
        decisions=dict.fromkeys(["normal", PERFORATION], Decision()),
    )
    cases = [
        ([PERFORATION], [], [PERFORATION]),
        ([PERFORATION], [], ["normal"]),
        ([PERFORATION], [], []),
        (["otorrhea"], [], ["normal"]),
        (["normal", "partial_obstruction"], [], ["normal"]),
        (["unlabelable"], [], ["normal"]),
        (["normal"], [], [PERFORATION]),
        (["normal"], [PERFORATION], [PERFORATION]),
    ]
    samples = [
        Sample(
            image="", source="", group=str(index), split="test", present=present, not_assessed=not_assessed
        )
        for index, (present, not_assessed, _) in enumerate(cases)
    ]
    predictions = [Prediction(labels, {}, [], not labels, None if labels else "why") for *_, labels in cases]
    summary = count_answers(spec, samples, predictions)

    assert (summary.images, summary.needs_review) == (8, 1)
    assert (summary.abnormal_images, summary.abnormal_reported_normal) == (4, 2)
    answers = summary.labels[PERFORATION]
    assert (answers.positives, answers.true_positives, answers.false_positives, answers.negatives) == (
        3,
        1,
        1,
        4,
    )
    assert (summary.labels["otorrhea"].positives, summary.labels["otorrhea"].assessed) == (1, False)


def test_an_export_is_evaluated_on_the_base_install_and_only_the_report_is_written(
    model, clinic_source, home
):
    command = [
        sys.executable,
        "-c",
        BASE_INSTALL_SCRIPT,
        "evaluate",
        clinic_source,
        "--model",
        model.path,
        "--json",
    ]
    completed = subprocess.run([*command, "--site", "<b>east"], capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    result = json.loads(completed.stdout)

    predictor = Predictor(model)
    answers = [predictor.predict(path.read_bytes()) for path in clinic_source.glob(f"{PERFORATION}/*")]
    assert (result["images"], result["abnormal_images"], result["copies"]) == (20, 10, 1)
    assert (
        result["labels"][PERFORATION]["true_positives"]
        == sum(PERFORATION in answer.labels for answer in answers)
        > 0
    )
    assert result["abnormal_reported_normal"] == sum(answer.labels == ["normal"] for answer in answers)
    assert [Path(rejected["path"]).name for rejected in result["rejected"]] == ["broken.jpg"]
    assert [path for path in home.rglob("*") if path.is_file()] == [Path(result["report"])]
    page = Path(result["report"]).read_text()
    assert page.index("Abnormal ears reported normal") < page.index("Review rate") < page.index("Verdicts")
    assert "&lt;b&gt;east" in page and "<b>east" not in page


def test_training_images_are_left_out_with_or_without_the_data_set(
    model, pipeline_home, sites, store, tmp_path
):
    training_store = open_store(pipeline_home / "store")
    splits = [
        sample.split
        for sample in DataSet.load(training_store, model.spec.dataset).samples
        if sample.source == "north"
    ]
    expected = (splits.count("test"), len(splits) - splits.count("test"))
    for candidate_store in (store, training_store):
        evaluation = evaluate_sources(candidate_store, str(model.path), [str(sites["north"])])
        assert (evaluation.images, evaluation.trained_on) == expected


def test_a_resized_copy_of_a_training_image_is_left_out(model, pipeline_home, tmp_path):
    training_store = open_store(pipeline_home / "store")
    sample = DataSet.load(training_store, model.spec.dataset).get_split("train")[0]
    (tmp_path / "copies/normal").mkdir(parents=True)
    image = Image.open(io.BytesIO(training_store.read(f"images/{sample.image[:2]}/{sample.image}")))
    image.resize((200, 200 * image.height // image.width)).save(tmp_path / "copies/normal/copy.png")
    with pytest.raises(OtoflowError, match="trained on all 1 images"):
        evaluate_sources(training_store, str(model.path), [str(tmp_path / "copies")])


def test_an_evaluation_is_evidence_for_the_gate(sqlite_registry, clinic_source, tmp_path):
    recipe = Recipe(encoder=Encoder(backbone="fenet5"))
    # Generated ears look alike, so only patient ids keep each of them a unit.
    label_file = tmp_path / "labels.csv"
    rows = [
        f"{label}/{index}.jpg,{label},{label}-{index}"
        for label in ("normal", PERFORATION)
        for index in range(10)
    ]
    label_file.write_text("\n".join(["image,labels,patient", *rows]))

    def add_version(threshold, champion=None):
        decisions = {
            "normal": Decision(),
            "earwax_plug": Decision(threshold=1),
            PERFORATION: Decision(threshold=threshold),
        }
        return sqlite_registry.add_version(champion, decisions=decisions, synthetic=True, recipe=recipe)

    def run_evaluation(number):
        return evaluate_sources(
            open_store(),
            number,
            [str(clinic_source)],
            label_file=str(label_file),
            report=tmp_path / "report.html",
        )

    first_version = add_version(0)
    assert run_evaluation(first_version).recorded
    assert any("found 10/10 units" in check.detail for check in promote_version(first_version).checks)
    assert not run_evaluation("champion").recorded

    zero_recall_version = add_version(1, champion="1")
    assert run_evaluation(zero_recall_version).recorded
    assert "found 0/10 units, the champion 10/10" in promote_version(zero_recall_version).event.problems

    equal_version = add_version(0.01)
    assert promote_version(equal_version).event.problems.startswith("evidence: missing")
    assert run_evaluation(equal_version).version == 3
    assert promote_version(equal_version).event.action == "promoted"


def test_generated_images_are_no_evidence_for_a_real_model(sqlite_registry, clinic_source, tmp_path):
    evaluation = evaluate_sources(
        open_store(), sqlite_registry.add_version(), [str(clinic_source)], report=tmp_path / "report.html"
    )
    assert not evaluation.recorded
    assert "generated images are no evidence" in evaluation.notes[-1]


def test_the_pipeline_component_writes_the_counts_and_the_report(create_tiny_model, clinic_source, tmp_path):
    from kfp import dsl

    from otoflow_components.evaluate_version import evaluate_version

    summary, report = (SimpleNamespace(path=str(tmp_path / name)) for name in ("summary", "report"))
    metrics = dsl.Metrics()
    evaluate_version.python_func(
        [str(clinic_source)], summary, metrics, report, model=str(create_tiny_model().path)
    )
    assert metrics.metadata["images"] == json.loads(Path(summary.path).read_text())["images"] == 20
    assert "Review rate" in Path(report.path).read_text()


def test_a_private_version_is_scored_on_its_sites_test_split_and_nothing_is_stored(home, store):
    with tarfile.open(Path(__file__).parents[1] / "formats/release-0.2.0/files.tar.xz") as archive:
        archive.extractall(home.parent, filter="data")
    manifest = SiteManifest.read(open_store(home / "sites/south/store"))
    splits = [manifest.splits[unit] for unit, images in manifest.pictures.items() for _ in images]
    evaluation = evaluate_sources(store, "2", [str(home.parent / "south")])
    assert (evaluation.images, evaluation.trained_on) == (
        splits.count("test"),
        len(splits) - splits.count("test"),
    )
    assert not evaluation.recorded
    assert "would exceed the version's ε" in evaluation.notes[-1]
