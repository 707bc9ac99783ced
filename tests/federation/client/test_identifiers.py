"""Which patients of a new home inherit the charges of another home."""

import shutil

import pytest
from PIL import Image

from otoflow import settings
from otoflow.federation.client.ingestion import ingest_site
from otoflow.images.public_images import generate_public_image
from otoflow.privacy.ledger import LedgerRefusalError
from tests.federation.conftest import SMALL_RECIPE, create_policy


@pytest.fixture
def enrol_site(tmp_path):
    def enrol_site(home, name, id_prefix, first_pattern, quality):
        source = tmp_path / home / "source"
        source.mkdir(parents=True)
        rows = ["image,patient,labels"]
        for index in range(3):
            pixels = generate_public_image(first_pattern + index, 224)
            Image.fromarray(pixels).save(source / f"{index}.jpg", quality=quality)
            rows.append(f"{index}.jpg,{id_prefix}-{index},normal")
        (source / "labels.csv").write_text("\n".join(rows))
        policy = create_policy(tmp_path / home, name, source, replicate_ledger=True)
        ingest_site(policy, SMALL_RECIPE)
        return policy

    return enrol_site


@pytest.mark.parametrize(
    ("name", "id_prefix", "first_pattern", "expected_cost"),
    [
        pytest.param("north", "MRN", 10, 1, id="same site and ids, other images"),
        pytest.param("north", "new", 0, 1, id="same site, re-encoded images"),
        pytest.param("south", "mrn", 0, 1, id="same ids, re-encoded images"),
        pytest.param("south", "mrn", 10, 0, id="only the same ids"),
        pytest.param("north", "new", 10, 0, id="only the same site"),
    ],
)
def test_a_new_home_inherits_by_two_of_site_id_and_image(
    enrol_site, name, id_prefix, first_pattern, expected_cost
):
    enrol_site("first", "north", "mrn", 0, quality=95).open_ledger().reserve_run("run", "terms", 1, 1)
    second_policy = enrol_site("second", name, id_prefix, first_pattern, quality=85)
    assert second_policy.open_ledger().get_spent_cost() == expected_cost


def test_an_enrolled_site_stops_without_its_state_directory(enrol_site):
    policy = enrol_site("first", "north", "mrn", 0, quality=95)
    shutil.rmtree(settings.get_state_directory())
    with pytest.raises(LedgerRefusalError, match="has no replica"):
        policy.open_ledger()
