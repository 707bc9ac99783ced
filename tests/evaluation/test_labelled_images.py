"""Grouping of the images that `evaluate` and `adapt` read."""

import io

import numpy as np
import pytest
from PIL import Image

from otoflow.config.recipe import Recipe
from otoflow.data.synthetic import render_ear_image
from otoflow.evaluation import labelled_images
from otoflow.grouping.descriptors import load_descriptors
from otoflow.ingestion.ingest import ingest_sources
from otoflow.model.predictor import Predictor


@pytest.fixture
def source(tmp_path):
    (directory := tmp_path / "clinic" / "normal").mkdir(parents=True)
    for ear in range(2):
        Image.open(io.BytesIO(render_ear_image([], ear=ear))).save(directory / f"{ear}.png")
    return str(directory.parent)


def create_predictor(model, preset):
    """Return a predictor that runs the graph of `model`, but whose spec has the recipe `preset`."""
    predictor = Predictor(model)
    image_size = model.spec.recipe.encoder.image_size
    recipe = Recipe.load(preset)
    predictor.spec = model.spec.replace(
        recipe=recipe.replace(encoder=recipe.encoder.replace(image_size=image_size))
    )
    return predictor


@pytest.mark.parametrize("preset", ["default", "accurate", "method-a"])
def test_any_model_groups_by_the_descriptors_of_ingestion(model, store, source, monkeypatch, preset):
    described = {}

    def record_descriptors(images, _known, describe_images, _clips):
        described["images"] = [image.image for image in images]
        described["table"] = describe_images(described["images"])
        return []

    monkeypatch.setattr(labelled_images, "find_links", record_descriptors)
    images = labelled_images.load_labelled_images(store, create_predictor(model, preset), [source])
    ingest_sources(store, [source], model.spec.taxonomy)
    expected = load_descriptors(store, described["images"])
    for field in ("ear", "rings"):
        np.testing.assert_allclose(described["table"][field], expected[field], atol=1e-2)
    assert not any("patient id" in note for note in images.notes)


def test_a_note_says_when_the_grouping_encoder_is_unavailable(model, store, source, monkeypatch):
    def raise_import_error(_encoder):
        raise ModuleNotFoundError("keras")

    monkeypatch.setattr(labelled_images, "get_encoder_session", raise_import_error)
    images = labelled_images.load_labelled_images(store, create_predictor(model, "accurate"), [source])
    assert any("grouped only with their copies" in note for note in images.notes)
