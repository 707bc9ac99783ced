import io

import numpy as np
import pytest
from PIL import Image

from otoflow.data.dataset import get_image_key
from otoflow.data.live_photos import LIVE_PHOTO_REASON
from otoflow.data.provenance import ProvenanceBatch
from otoflow.evaluation.labelled_images import load_labelled_images
from otoflow.images.scrub import scrub_image
from otoflow.ingestion import image_import
from otoflow.ingestion.file_copies import (
    MAX_STORED_FRAMES,
    FileCopies,
    compute_image_id,
    extract_copies,
    read_still,
)
from otoflow.model.predictor import Predictor
from otoflow.operations.patient_erasure import erase_patient
from tests.images.clip_files import (
    blur_frame,
    encode_dicom_frames,
    encode_dicom_video,
    encode_video,
    render_frame,
)

EARS = [render_frame("earwax_plug", ear) for ear in range(8)]
"""Different ears, which nothing but their clip would put in one group."""
BLACK = Image.new("RGB", EARS[0].size)


@pytest.fixture
def ingest_files(ingest_into_store, write_labelled_source):
    return lambda files: ingest_into_store(write_labelled_source(files))


def test_a_clips_usable_frames_are_stored_in_one_group(ingest_files, store, monkeypatch):
    clip = encode_video([BLACK, *EARS, blur_frame(EARS[0]), EARS[0].point(lambda level: level // 3)])
    files = {"Earwax/clip.mp4": clip, "Earwax/dark.mp4": encode_video([BLACK] * 2)}
    result = ingest_files(files)
    samples = result.dataset.samples
    assert len(samples) == MAX_STORED_FRAMES
    assert len({(sample.group, sample.split, sample.present) for sample in samples}) == 1
    stored_frames = [Image.open(io.BytesIO(store.read(key))) for key in store.keys("images")]
    assert min(map(np.mean, stored_frames)) > np.mean(EARS[0]) / 2
    assert "blank or blurred" in result.rejected[0].reason
    assert all(
        read_still(clip, sample.image) == store.read(get_image_key(sample.image)) for sample in samples
    )
    monkeypatch.setattr(image_import, "extract_copies", lambda *_: pytest.fail("the clip was decoded again"))
    assert [
        sample.image
        for sample in ingest_files({"Earwax/clip.mp4": clip, "Earwax/dark.mp4": clip}).dataset.samples
    ] == [sample.image for sample in samples]


def test_flesh_coloured_frames_at_a_clips_ends_are_not_stored():
    ear = EARS[0]
    skin = Image.fromarray((np.asarray(EARS[1]) * [0.8, 0.6, 0.5]).astype(np.uint8))
    frames = [skin] * 2 + [ear.rotate(angle) for angle in range(10)] + [skin] * 2
    copies = extract_copies(encode_video(frames)).data_by_image.values()
    colours = [np.mean(Image.open(io.BytesIO(copy)), axis=(0, 1)) for copy in copies]
    np.testing.assert_allclose(colours, [np.mean(ear, axis=(0, 1))] * MAX_STORED_FRAMES, atol=5)


def test_a_live_photos_video_is_not_ingested(ingest_files):
    tags = {"com.apple.quicktime.content.identifier": "A1"}
    video = encode_video(
        EARS[:2],
        "mov",
        configure=lambda stream: stream.container.metadata.update(tags),
        movflags="use_metadata_tags",
    )
    result = ingest_files({"Earwax/IMG_1.JPG": 1, "Earwax/IMG_1.MOV": video})
    assert len(result.dataset.samples) == 1
    assert [file.reason for file in result.rejected] == [LIVE_PHOTO_REASON]
    assert len(ingest_files({"Earwax/IMG_1.JPG": 1, "Earwax/IMG_2.MOV": video}).dataset.samples) == 3


@pytest.mark.parametrize(("name", "expected_count"), [("a", 1), ("a.png", 1), ("a.mp4", 2)])
def test_a_label_row_names_the_still_unless_it_has_the_clips_suffix(ingest_files, name, expected_count):
    files = {"a.jpg": 1, "a.mp4": encode_video(EARS[:2]), "labels.csv": f"image,labels\n{name},wax\n"}
    assert len(ingest_files(files).dataset.samples) == expected_count


def test_erasure_removes_and_blocks_every_frame(ingest_files, store):
    files = {
        "Earwax/clip.dcm": encode_dicom_video(encode_video(EARS[:3]), PatientID="MRN-1"),
        "Earwax/other.jpg": 1,
    }
    assert len(ingest_files(files).dataset.samples) == 4
    assert erase_patient("MRN-1", store).image_count == 3
    assert len(store.keys("images")) == len(ProvenanceBatch.read_all_records(store)) == 1
    result = ingest_files({"Earwax/anonymous.mp4": encode_video(EARS[:3]), "Earwax/other.jpg": 1})
    assert result.rejected[0].reason == image_import.WITHDRAWN_REASON


def test_a_multi_frame_image_stored_as_a_still_keeps_its_id_group_and_patient(
    ingest_files, store, monkeypatch
):
    data = encode_dicom_frames([blur_frame(EARS[0]), *EARS[1:3]])
    first_image = compute_image_id(data, scrub_image(data))
    with monkeypatch.context() as patch:
        patch.setattr(
            image_import, "extract_copies", lambda *_: FileCopies({first_image: scrub_image(data)}, 3)
        )
        [before] = ingest_files(
            {"a.dcm": data, "labels.csv": "image,labels,patient\na,wax,MRN-1\n"}
        ).dataset.samples
    samples = ingest_files({"a.dcm": data, "labels.csv": "image,labels\na,wax\n"}).dataset.samples
    assert len(samples) == 3 and first_image in {sample.image for sample in samples}
    assert {(sample.group, sample.split) for sample in samples} == {(before.group, before.split)}
    erase_patient("MRN-1", store, everywhere=True)
    assert not store.keys("images")


def test_evaluation_scores_a_clip_once_as_an_exam(model, store, write_labelled_source):
    clip = encode_video([BLACK, *EARS[:3]])
    predictor = Predictor(model)
    images = load_labelled_images(store, predictor, [str(write_labelled_source({"Earwax/clip.mp4": clip}))])
    assert not images.predictions
    assert images.predict(predictor, images.samples, None) == [predictor.predict(clip)]
