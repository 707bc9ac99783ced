"""Ingesting again an image that release 0.2.0 stored without corrections."""

import numpy as np
import pytest

from otoflow.config.taxonomy import Taxonomy
from otoflow.data.dataset import get_image_key
from otoflow.data.provenance import ProvenanceBatch, ProvenanceRecord, get_or_create_pseudonym_key
from otoflow.data.sources import Source
from otoflow.images.colour import get_code_point_profile
from otoflow.images.decode import decode_image
from otoflow.images.scrub import scrub_without_corrections
from otoflow.ingestion import image_import
from otoflow.labels.loader import label_sources
from otoflow.serialization import compute_sha256
from tests.images.test_decode import encode_image
from tests.images.test_field_of_view import EAR_IMAGE, burn_in_text, count_text_pixels

ORIGINALS = {
    "text": encode_image(burn_in_text(EAR_IMAGE), "JPEG"),
    "Display P3": encode_image(EAR_IMAGE, "JPEG", icc_profile=get_code_point_profile(12).icc_bytes),
}


@pytest.mark.parametrize("name", ORIGINALS)
def test_ingestion_replaces_an_uncorrected_copy_and_keeps_its_id(name, store, tmp_path, monkeypatch):
    original = ORIGINALS[name]
    old_copy = scrub_without_corrections(original)
    image = compute_sha256(old_copy)
    get_or_create_pseudonym_key(store)
    ProvenanceBatch.store_records(store, [ProvenanceRecord(compute_sha256(original), image, 1, "north", ())])
    store.write(get_image_key(image), old_copy)
    store.write(f"features/{image}/encoder.npy", b"outdated")
    (tmp_path / "north/normal").mkdir(parents=True)
    (tmp_path / "north/normal/ear.jpg").write_bytes(original)
    entries, _ = label_sources([Source.open(str(tmp_path / "north"))], None, Taxonomy.load())

    assert list(image_import.import_images(store, entries).files) == [image]
    stored = store.read(get_image_key(image))
    assert stored != old_copy and count_text_pixels(stored) == 0
    assert np.array_equal(decode_image(stored, 224), decode_image(original, 224))
    assert store.keys("features") == []

    monkeypatch.setattr(
        image_import, "extract_copies", lambda *_: pytest.fail("a corrected image was decoded again")
    )
    assert list(image_import.import_images(store, entries).files) == [image]
