import io
from functools import cache

import numpy as np
import pytest
from PIL import Image

from otoflow.data.synthetic import CAMERAS, PREVALENCE, render_ear_image
from otoflow.model.predictor import Predictor


@pytest.fixture(scope="session")
def predictor(model):
    return Predictor(model)


@pytest.fixture(scope="session")
def generate_ear_images():
    """Return a function that generates one image of each of 30 ears that no model was trained on."""

    @cache
    def generate_images(camera=CAMERAS["north"], ears=30):
        rng = np.random.default_rng(5)
        images = []
        for ear in range(ears):
            findings = [label for label, prevalence in PREVALENCE.items() if rng.random() < prevalence]
            images.append(render_ear_image(findings, 9000 + ear, 0, camera))
        return images

    return generate_images


@pytest.fixture(scope="session")
def run_inference(predictor):
    return cache(lambda image: predictor.run_inference(predictor.decode_image(image)))


@pytest.fixture(scope="session")
def encode_jpeg():
    """Return a function that encodes an array or a Pillow image as a JPEG."""

    def encode_image(image):
        buffer = io.BytesIO()
        Image.fromarray(np.asarray(image).astype(np.uint8)).save(buffer, "JPEG", quality=90)
        return buffer.getvalue()

    return encode_image


@pytest.fixture(scope="session")
def create_reference(predictor):
    """Return a function that builds a reference from `{site: outputs}`, with noise as a site adds it."""
    from otoflow.model.summary_features import SummaryFeatureExtractor, embed_mucosa_images, embed_ood_images
    from otoflow.monitoring.reference_builder import build_reference

    embed = predictor.compute_embedding
    ood_embeddings = embed_ood_images(predictor.spec, embed)
    mucosa = embed_mucosa_images(predictor.spec, embed)
    get_feature_extractor = cache(
        lambda version: SummaryFeatureExtractor.from_encoder(
            predictor.spec.replace(signature_version=version), embed
        )
    )

    def build(sites, sigma=0, seed=0, signature_version=1):
        feature_extractor = get_feature_extractor(signature_version)
        noise = np.random.default_rng(seed).normal
        sums = {
            site: sum(map(feature_extractor.compute_signature, outputs), np.zeros(feature_extractor.size))
            for site, outputs in sites.items()
        }
        noised = {site: (total + noise(0, sigma, total.shape), sigma) for site, total in sums.items()}
        return build_reference(feature_extractor, ood_embeddings, noised, mucosa)

    return build


@pytest.fixture(scope="session")
def hospital_outputs(assets, run_inference):
    """For each real hospital, the inference outputs of 140 distinct ears, in a fixed random order."""
    import csv

    with (assets / "data/benchmark.csv").open(newline="") as file:
        ears = list({row["group"]: row for row in csv.DictReader(file)}.values())
    np.random.default_rng(0).shuffle(ears)
    outputs_by_site = {}
    for site in ("chile", "turkey"):
        paths = [row["path"] for row in ears if row["site"] == site][:140]
        outputs_by_site[site] = [run_inference((assets / "data" / path).read_bytes()) for path in paths]
    return outputs_by_site
