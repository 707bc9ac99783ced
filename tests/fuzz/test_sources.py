"""Label files, mappings, declarations and archives, read as `ingest` reads them."""

import csv
import io
import zipfile

import pytest
from openpyxl import Workbook

from otoflow.config.taxonomy import Taxonomy
from otoflow.data.sources import Source
from otoflow.ingestion.image_import import import_images, merge_copies
from otoflow.labels.loader import label_sources
from otoflow.storage.store import open_store
from tests.fuzz.mutations import (
    TEXTS,
    allow_user_error,
    create_zip,
    mutate_bytes,
    mutate_json,
    mutate_yaml,
    repeat_with_seeds,
)
from tests.fuzz.test_images import IMAGE_FILES

TAXONOMY = Taxonomy.load()
IMAGES = {
    "Normal/a.jpg": IMAGE_FILES["JPEG"],
    "Earwax/b.png": IMAGE_FILES["PNG"],
    "Earwax/IM0001": IMAGE_FILES["DICOM"],
}
TABLES = [
    "image,labels,patient,ear,site,split\na.jpg,normal,1,left,north,train\nEarwax/b.png,earwax; aom?,2,R,,",
    "file,normal,earwax,tympanosclerosis,rater\na.jpg,1,0,,x\na.jpg,0,1,?,y\nb.png,no,yes,0,x\ntotal,1,2,0,",
    "Ears,,,\npath,finding,value,mrn\na.jpg,normal,1,7\na.jpg,earwax,0,7\nb.png,earwax,1,8",
    "id,L image,R image,L (choice=normal),R (choice=wax),Complete?\n1,a.jpg,b.png,Checked,1,Complete",
    "id,labels_E1,labels_E2,notes\na,normal,earwax,x\nb,earwax,normal,y",
]
CELLS = [
    *TEXTS,
    "patient",
    "rater",
    "value",
    "total",
    "unlabeled",
    "x",
    "0",
    "a.jpg",
    "earwax",
    "/data/upload/",
]
RESULT = {"from_name": "findings", "value": {"choices": ["normal"], "taxonomy": [["ear", "earwax"]]}}
ANNOTATION = {
    "completed_by": {"id": 1},
    "result": [RESULT, {"from_name": "ear", "value": {"choices": ["L"]}}],
}
TASKS = [
    {"id": 1, "data": {"image": "/data/upload/1/0123abcd-a.jpg", "patient": 4}, "annotations": [ANNOTATION]},
    {
        "id": 2,
        "image": "/data/local-files/?d=Earwax/b.png",
        "choice": {"choices": ["earwax"]},
        "annotator": 3,
    },
]
COCO = {
    "categories": [{"id": 1, "name": "earwax"}],
    "images": [{"id": 1, "file_name": "a.jpg", "patient": 4}],
    "annotations": [{"image_id": 1, "category_id": 1, "attributes": {"present": True, "side": "left"}}],
}
CVAT = b"""<annotations><image id="0" name="a.jpg">
<tag label="earwax"><attribute name="side">left</attribute></tag></image></annotations>"""
MAPPING = {"Earwax": ["earwax_plug"], "notes": "ignore", "mrn": "patient"}
DECLARATION = {"name": "north", "not_assessed": ["cholesteatoma"], "mapping": MAPPING, "rater": "x"}


@pytest.fixture
def import_source(tmp_path, store):
    """`import_source({name: bytes})` adds those files to IMAGES, and returns the images' fingerprints."""
    for name, data in IMAGES.items():
        (tmp_path / "clinic" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "clinic" / name).write_bytes(data)

    def write_and_import(files, mapping="", isolate_patients=False):
        for name, data in files.items():
            (tmp_path / "clinic" / name).write_bytes(data)
        sources = [Source.open(str(tmp_path / "clinic"))]
        entries, _ = label_sources(sources, None, TAXONOMY, mapping, isolate_patients=isolate_patients)
        imported = import_images(store, entries).files
        return [
            merge_copies(image, copies, b"key").compute_fingerprint() for image, copies in imported.items()
        ]

    return write_and_import


def encode_csv(rows, separator=","):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerows(rows)
    return buffer.getvalue().encode(errors="ignore")


@pytest.fixture(scope="module")
def workbook_members():
    """The members of a workbook's zip archive, by name."""
    workbook = Workbook()
    for row in csv.reader(TABLES[0].splitlines()):
        workbook.active.append(row)
    workbook.active.merge_cells("D2:D3")
    buffer = io.BytesIO()
    workbook.save(buffer)
    with zipfile.ZipFile(buffer) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.parametrize("table", TABLES, ids=["lists", "columns", "rows", "redcap", "raters"])
def test_the_unmutated_tables_are_accepted(import_source, table):
    assert len(import_source({"labels.csv": table.encode()})) == 2


@repeat_with_seeds(200, min_acceptance_rate=0.2)
def test_tables(import_source, random, acceptance):
    rows = list(csv.reader(random.choice(TABLES).splitlines()))
    for _ in range(random.randint(0, 3)):
        row = random.choice(rows)
        index = random.randint(0, len(row))
        row[index : index + random.choice([0, 1, 1, 1, 9])] = [random.choice(CELLS)]
    data = encode_csv(rows, random.choice(",;\t|"))
    data = random.choice([data, mutate_bytes(random, data)])
    with allow_user_error():
        acceptance.record(import_source({"labels.csv": data}, isolate_patients=random.random() < 0.5))


@repeat_with_seeds(40, min_acceptance_rate=0.15)
def test_workbooks(import_source, workbook_members, random, acceptance):
    name = random.choice([*workbook_members, *["xl/worksheets/sheet1.xml"] * 9])
    with_mutated_member = create_zip(workbook_members | {name: mutate_bytes(random, workbook_members[name])})
    data = random.choice([with_mutated_member, mutate_bytes(random, create_zip(workbook_members))])
    with allow_user_error():
        acceptance.record(import_source({"labels.xlsx": data}))


@repeat_with_seeds(200, min_acceptance_rate=0.12)
def test_json_exports(import_source, random, acceptance):
    data = mutate_json(random, random.choice([TASKS, TASKS, COCO]))
    with allow_user_error():
        acceptance.record(import_source({"labels.json": data}, isolate_patients=random.random() < 0.5))


@repeat_with_seeds(120, min_acceptance_rate=0.05)
def test_cvat_exports(import_source, random, acceptance):
    with allow_user_error():
        acceptance.record(import_source({"labels.csv": mutate_bytes(random, CVAT)}))


@repeat_with_seeds(60, min_acceptance_rate=0.07)
def test_declarations(import_source, random, acceptance):
    files = {"otoflow.yaml": mutate_yaml(random, DECLARATION), "labels.csv": TABLES[1].encode()}
    with allow_user_error():
        acceptance.record(import_source(files))


@repeat_with_seeds(60, min_acceptance_rate=0.1)
def test_mappings(import_source, random, acceptance):
    with allow_user_error():
        acceptance.record(import_source({}, mutate_yaml(random, MAPPING).decode(errors="replace")))


@repeat_with_seeds(60, min_acceptance_rate=0.18)
def test_archives(tmp_path, random, acceptance):
    files = IMAGES | random.choice([{}, {"labels.csv": TABLES[0]}, {"otoflow.yaml": "name: north"}])
    data = create_zip(files, random.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]))
    offset = random.choice([0, data.index(b"PK\1\2"), data.rindex(b"PK\1\2")])
    (tmp_path / "ears.zip").write_bytes(data[:offset] + mutate_bytes(random, data[offset:]))
    with allow_user_error():
        entries, _ = label_sources([Source.open(str(tmp_path / "ears.zip"))], None, TAXONOMY)
        acceptance.record(import_images(open_store(tmp_path / "store"), entries).files)
