import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml
from PIL import Image

from otoflow.config.recipe import Augmentation, Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.dataset import DataSet, get_image_key
from otoflow.data.patient_ids import PatientId
from otoflow.data.provenance import (
    Blocklist,
    DataUse,
    Withdrawals,
    compute_pseudonym,
    get_or_create_pseudonym_key,
)
from otoflow.data.site_manifest import SiteManifest
from otoflow.data.synthetic import render_ear_image
from otoflow.data.withdrawals import ERASED_PATIENT_TAG, is_trained_on_erased_patient, record_ancestors
from otoflow.errors import OtoflowError
from otoflow.federation.client.ingestion import ingest_site
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.ingestion import image_import
from otoflow.ingestion.image_import import WITHDRAWN_REASON
from otoflow.ingestion.ingest import ingest_sources
from otoflow.operations import patient_erasure
from otoflow.operations.erasure_workflow import complete_erasure
from otoflow.registry.ancestry import record_first_model
from otoflow.registry.client import open_registry
from otoflow.serialization import compute_sha256
from otoflow.storage.store import open_store

pytest_plugins = ["tests.plugins.mlflow_registry"]

NO_AUGMENTATION_RECIPE = Recipe(augmentation=Augmentation(views=0))


def write_source(directory, patients):
    """Write a source with one image for each ear number in `patients`, and return its path."""
    directory.mkdir(exist_ok=True)
    for ear in patients:
        (directory / f"ear-{ear}.jpg").write_bytes(render_ear_image(["normal"], ear))
    rows = "".join(f"ear-{ear},normal,{patient}\n" for ear, patient in patients.items())
    (directory / "labels.csv").write_text("image,labels,patient\n" + rows)
    return str(directory)


def create_site(home, name, source):
    directory = home / "sites" / name
    directory.mkdir(parents=True)
    values = {"name": name, "source": source, "epsilon_budget": 8}
    values |= {"store": str(directory / "store"), "ledger": str(directory / "ledger.db")}
    (directory / "policy.yaml").write_text(yaml.safe_dump(values))
    return SitePolicy.load(directory / "policy.yaml")


def find_image_traces(directory, images):
    files = [path for path in directory.rglob("*") if path.is_file() and path.suffix != ".onnx"]
    return [
        path
        for path in files
        if any(image in str(path) or image.encode() in path.read_bytes() for image in images)
    ]


def get_image_hashes(ingestion, *ears):
    return {
        image for image, (path, *_) in ingestion.paths.items() if any(f"ear-{ear}." in path for ear in ears)
    }


def test_a_patient_is_erased_from_every_data_set_and_cache_and_is_blocklisted(store, home, tmp_path):
    source = write_source(tmp_path / "north", {1: "p", 3: "q"})
    first = ingest_sources(store, [source], Taxonomy.load())
    second = ingest_sources(
        store, [write_source(tmp_path / "north", {1: "p", 2: "p", 3: "q"})], Taxonomy.load()
    )
    other = ingest_sources(store, [write_source(tmp_path / "south", {4: "r"})], Taxonomy.load())
    store.write(f"checkpoints/{second.dataset.id}/recipe/stage-1.npz", b"weights")
    draft = home / "store/images/00/.unfinished-0"
    draft.parent.mkdir(exist_ok=True)
    draft.write_bytes(b"half an image")

    erasure = patient_erasure.erase_patient(" P ", store)
    assert (erasure.image_count, erasure.page_count) == (2, 2)
    assert (
        not find_image_traces(home, get_image_hashes(second, 1, 2))
        and not store.keys("checkpoints")
        and not draft.exists()
    )
    assert [store.exists(ingestion.audit_key) for ingestion in (first, second, other)] == [False, False, True]
    for ingestion in (first, second):
        remaining = DataSet.load(store, ingestion.dataset.id)
        assert remaining.id == ingestion.dataset.id
        assert {sample.image for sample in remaining.samples} == get_image_hashes(ingestion, 3)
        assert store.exists(get_image_key(remaining.samples[0].image))
    assert patient_erasure.erase_patient("p", store) == patient_erasure.PatientErasure(0, 0, [], erasure.uses)

    reingestion = ingest_sources(
        store, [write_source(tmp_path / "north", {1: "renamed", 2: "", 3: "q", 5: "p"})], Taxonomy.load()
    )
    assert [rejected.reason for rejected in reingestion.rejected] == [WITHDRAWN_REASON] * 3
    assert len(store.keys("images")) == 2 and b"ear-1" not in store.read(reingestion.audit_key)


def test_an_unknown_or_ambiguous_id_erases_nothing(store, tmp_path):
    sources = [
        write_source(tmp_path / "north", {1: "7", 2: "8"}),
        write_source(tmp_path / "south", {3: "7", 4: "8"}),
    ]
    ingestion = ingest_sources(store, sources, Taxonomy.load())
    for patient, source, cause in (
        ("9", None, "no patient"),
        ("7", None, r"north \(1 images\), south .* --source"),
        ("7", "east", 'source "east" has no patient'),
    ):
        with pytest.raises(OtoflowError, match=cause):
            patient_erasure.erase_patient(patient, store, source=source)
    assert len(store.keys("images")) == 4

    assert patient_erasure.erase_patient("7", store, source="north").image_count == 1
    with pytest.raises(OtoflowError, match="may be someone else's"):
        patient_erasure.erase_patient("7", store)
    assert set(ingest_sources(store, sources, Taxonomy.load()).paths) == get_image_hashes(ingestion, 2, 3, 4)
    assert patient_erasure.erase_patient("8", store, everywhere=True).sources == ["north", "south"]


def test_an_id_blocklisted_in_advance_is_rejected_and_unnamed_in_any_spelling(store, tmp_path):
    assert patient_erasure.erase_patient("0012", store, in_advance=True).image_count == 0
    source = write_source(tmp_path / "north", {1: "12", 2: "012", 3: "q"})
    (tmp_path / "north/ear-2.jpg").unlink()
    ingestion = ingest_sources(store, [source], Taxonomy.load())
    assert set(ingestion.paths) == get_image_hashes(ingestion, 3) and len(ingestion.rejected) == 2
    assert b"ear-1" not in store.read(ingestion.audit_key) and b"ear-2" not in store.read(ingestion.audit_key)


def test_erasure_at_a_site_refunds_no_epsilon(cli, store, home, tmp_path):
    source = write_source(tmp_path / "north", {1: "p", 2: "q"})
    ingestion = ingest_sources(store, [source], Taxonomy.load())
    policy = create_site(home, "a", source)
    ingest_site(policy, NO_AUGMENTATION_RECIPE)
    policy.open_ledger().reserve_run("run-1", "terms", 0.5, policy.get_cost_limit(0))
    before = policy.open_ledger().get_statement()

    output = json.loads(cli("forget", "p", "--json").stdout)
    assert (output["images"], output["sources"], output["federated_runs"]) == (1, ["a", "north"], ["run-1"])
    assert not find_image_traces(home, get_image_hashes(ingestion, 1))
    assert policy.open_ledger().get_statement() == before and policy.get_budget_status().epsilon_spent > 0
    assert len(SiteManifest.read(open_store(policy.store)).pictures) == 1
    for site_policy in (policy, create_site(home, "later", source)):
        assert [
            rejected.reason for rejected in ingest_site(site_policy, NO_AUGMENTATION_RECIPE).rejected
        ] == [WITHDRAWN_REASON]


def test_erasing_from_a_bucket_and_later_from_kubeflows_artifacts(cli, bucket, tmp_path):
    store, runs = open_store(f"{bucket}/store"), open_store(f"{bucket}/root")
    ingestion = ingest_sources(store, [write_source(tmp_path / "north", {1: "p", 2: "q"})], Taxonomy.load())
    runs.write("central/run/ingest/attempt/dataset", ingestion.dataset.to_json())
    runs.write("central/run/augment/attempt/preview", b"thumbnails")
    runs.write("central/run/train/attempt/model/model.onnx", b"weights")
    runs.write("adapt/run/adapt/attempt/model/adaptations.json", f'["{ingestion.dataset.id}"]'.encode())
    erasure = patient_erasure.erase_patient("p", store)
    (problem,) = complete_erasure(erasure, store, open_store(f"{bucket}/mistyped")).problems
    assert "has no artifacts" in problem
    assert "again with --runs" in cli("forget", "p", status=1, OTOFLOW_STORE=store.uri).stderr
    cli(
        "forget",
        "p",
        "--runs",
        runs.uri,
        status=1,
        OTOFLOW_STORE=store.uri,
        RUNS_AWS_SECRET_ACCESS_KEY="wrong",
    )
    cli("forget", "p", "--runs", runs.uri, OTOFLOW_STORE=store.uri)
    (image,) = get_image_hashes(ingestion, 1)
    bucket_store = open_store(bucket)
    assert not any(image in key or image.encode() in bucket_store.read(key) for key in bucket_store.keys())  # noqa: SIM118
    assert runs.keys() == ["central/run/ingest/attempt/dataset"]


def test_after_a_run_the_command_clears_its_artifacts_and_lists_the_model(cli, pipeline_home, home):
    shutil.copytree(pipeline_home, home)
    store = open_store()
    dataset = DataSet.from_file(next(home.glob("runs/**/ingest/dataset")))
    patient = "patient-0-0003"
    patient_samples = [
        sample
        for sample in dataset.samples
        if compute_pseudonym(get_or_create_pseudonym_key(store), patient) in sample.patients
    ]
    assert any(b"data:image/jpeg" in path.read_bytes() for path in home.glob("runs/**/preview"))
    assert not list(home.glob("runs/**/model.onnx"))

    output = json.loads(cli("forget", patient, "--json").stdout)
    use = {"train": "trained on them", "validation": "tuned on them", "test": "tested on them"}[
        patient_samples[0].split
    ]
    assert (
        output["images"] == len(patient_samples)
        and {"version": "1", "use": use}.items() <= output["models"][0].items()
    )
    assert not find_image_traces(home, [sample.image for sample in patient_samples])
    assert not [
        path for path in home.rglob("*") if path.is_file() and b"data:image/jpeg;" in path.read_bytes()
    ]
    with open_registry() as client:
        is_tagged = ERASED_PATIENT_TAG in client.get_model_version("otoflow", "1").tags
    assert (
        is_tagged == is_trained_on_erased_patient(store, [dataset.id]) == (patient_samples[0].split != "test")
    )


@pytest.mark.parametrize(
    ("spellings", "argument"),
    [
        (("1001.0", "1001"), "1001.0"),
        (("943 476 5919", "9434765919"), "943-476-5919"),
        (("Ab 7", "AB7"), "ab7"),
    ],
)
def test_any_spelling_of_an_id_erases_all_its_images(store, tmp_path, spellings, argument):
    source = write_source(tmp_path / "north", {1: spellings[0], 2: spellings[1], 3: "q"})
    ingestion = ingest_sources(store, [source], Taxonomy.load())
    assert patient_erasure.erase_patient(argument, store).image_count == 2
    assert set(ingest_sources(store, [source], Taxonomy.load()).paths) == get_image_hashes(ingestion, 3)


@contextmanager
def hash_ids_as_release_0_2_0(monkeypatch):
    """That release hashed each id as its file spelled it."""

    def keep_spelling(text):
        spelling = getattr(text, "spelling", text)
        patient_id = PatientId(spelling)
        patient_id.spelling = spelling
        return patient_id or None

    with monkeypatch.context() as patch:
        patch.setattr(image_import, "normalize_patient_id", keep_spelling)
        yield


def test_a_patient_enrolled_by_release_0_2_0_keeps_their_unit_and_is_found(
    store, home, tmp_path, monkeypatch
):
    policy = create_site(home, "a", write_source(tmp_path / "north", {1: "943 476 5919", 2: "q"}))
    with hash_ids_as_release_0_2_0(monkeypatch):
        ingest_site(policy, NO_AUGMENTATION_RECIPE)
    ledger = policy.open_ledger()
    ledger.reserve_run("run-1", "terms", 0.5, policy.get_cost_limit(0))
    unit, splits = (
        compute_pseudonym(ledger.key, "943 476 5919"),
        SiteManifest.read(open_store(policy.store)).splits,
    )
    cohorts = ledger.get_statement().cohorts
    assert unit in splits

    # Neither the spelling nor an image links the new row to the earlier one.
    (tmp_path / "north/ear-1.jpg").unlink()
    write_source(tmp_path / "north", {3: "9434765919", 2: "q"})
    ingest_site(policy, NO_AUGMENTATION_RECIPE)
    manifest = SiteManifest.read(open_store(policy.store))
    assert (manifest.splits, manifest.pictures.keys()) == (splits, splits.keys())
    assert policy.open_ledger().get_statement().cohorts == cohorts

    erasure = patient_erasure.erase_patient("9434765919", store, [policy])
    assert (erasure.image_count, {use.name for use in erasure.uses}) == (2, {"run-1"})


def test_an_id_blocklisted_by_release_0_2_0_stays_blocklisted_in_another_spelling(store):
    alias = compute_pseudonym(get_or_create_pseudonym_key(store), "943 476 5919")
    Withdrawals(patients={(alias, None)}, uses={alias: ()}).save(store)
    assert Blocklist(store).contains_patient("9434765919") and not Blocklist(store).contains_patient(
        "9434765918"
    )


def test_a_placeholder_is_not_a_patient(store, tmp_path):
    ingestion = ingest_sources(
        store, [write_source(tmp_path / "north", {1: "tbd", 2: "TBD", 3: "q"})], Taxonomy.load()
    )
    assert sorted(len(sample.patients) for sample in ingestion.dataset.samples) == [0, 0, 1]
    with pytest.raises(OtoflowError, match="placeholder"):
        patient_erasure.erase_patient("tbd", store)


def test_forget_creates_neither_a_home_nor_a_key(cli, store, home):
    assert "no home" in cli("forget", "p", "--in-advance", status=1).stderr
    assert not home.exists()
    home.mkdir()
    with pytest.raises(OtoflowError, match="no patient"):
        patient_erasure.erase_patient("p", store)
    assert not list(home.iterdir())


def test_a_lost_key_is_not_replaced(store, tmp_path):
    source = write_source(tmp_path / "north", {1: "p"})
    ingest_sources(store, [source], Taxonomy.load())
    store.delete("keys/pseudonym")
    with pytest.raises(OtoflowError, match="keys/pseudonym is missing"):
        patient_erasure.erase_patient("p", store, in_advance=True)
    with pytest.raises(OtoflowError, match="keys/pseudonym is missing"):
        ingest_sources(store, [source], Taxonomy.load())
    assert not store.exists("keys/pseudonym")


def test_a_location_that_fails_is_reported_and_erased_by_the_next_call(store, home, tmp_path):
    ingestion = ingest_sources(store, [write_source(tmp_path / "north", {1: "p", 2: "q"})], Taxonomy.load())
    (image,), (key,) = get_image_hashes(ingestion, 1), store.keys("appearance")
    descriptors = store.read(key)
    store.write(key, descriptors[:50])
    (problem,) = patient_erasure.erase_patient("p", store).problems
    assert "store/appearance" in problem and not store.exists(get_image_key(image))

    store.write(key, descriptors)
    assert not patient_erasure.erase_patient("p", store).problems
    assert not find_image_traces(home, [image])


def test_system_files_in_the_store_are_ignored(store, home, tmp_path):
    source = write_source(tmp_path / "north", {1: "p", 2: "q"})
    first = ingest_sources(store, [source], Taxonomy.load())
    for directory in [home, *filter(Path.is_dir, home.rglob("*"))]:
        for name in (".DS_Store", "._audit.html", "Thumbs.db"):
            (directory / name).write_bytes(b"\0\0\0\1Bud1")
    assert ingest_sources(store, [source], Taxonomy.load()).dataset == first.dataset
    erasure = patient_erasure.erase_patient("p", store)
    assert (erasure.image_count, erasure.problems) == (1, ())


def test_an_image_that_is_stored_cropped_has_the_id_that_release_0_2_0_gave_it(store, tmp_path):
    source = write_source(tmp_path / "north", {1: "p"})
    frame = Image.new("RGB", (900, 700))
    frame.paste(Image.open(tmp_path / "north/ear-1.jpg").resize((300, 300)), (300, 200))
    frame.save(tmp_path / "north/ear-1.jpg")  # Without metadata, this is the copy that 0.2.0 stored.
    original = (tmp_path / "north/ear-1.jpg").read_bytes()
    (sample,) = ingest_sources(store, [source], Taxonomy.load()).dataset.samples
    assert sample.image == compute_sha256(original) and store.read(get_image_key(sample.image)) != original


@pytest.mark.parametrize(("split", "is_refused"), [("train", True), ("validation", True), ("test", False)])
def test_an_erasure_reaches_the_runs_that_started_from_an_affected_model(
    store, sqlite_registry, split, is_refused
):
    record_first_model(
        sqlite_registry.client, store, "second-run", sqlite_registry.add_version(dataset="first-data")
    )
    record_ancestors(store, "third-run", [None, "second-run"])
    get_or_create_pseudonym_key(store)
    Withdrawals(uses={"alias": (DataUse("data set", "first-data", split),)}).save(store)
    for name in ("first-data", "second-run", "third-run"):
        assert is_trained_on_erased_patient(store, [name]) == is_refused
    assert not is_trained_on_erased_patient(store, ["other-run", None])
