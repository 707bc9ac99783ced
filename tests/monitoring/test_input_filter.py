import io
from dataclasses import astuple, replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageFilter
from sklearn.datasets import load_sample_images

from otoflow.config.recipe import Recipe
from otoflow.data.synthetic import CAMERAS
from otoflow.images.decode import decode_image
from otoflow.images.quality import measure_quality
from otoflow.model.domain import fit_domain
from otoflow.model.inference_output import InferenceOutput
from otoflow.model.input_filter import InputFilter, ReviewReason, find_quality_fault
from otoflow.model.summary_features import embed_mucosa_images


@pytest.fixture(scope="module")
def photographs(encode_jpeg):
    """A landscape, a flower and a portrait: whole and in quarters, plain and through an aperture."""
    with get_sample_data("grace_hopper.jpg") as portrait:
        encoded_images = (*map(encode_jpeg, load_sample_images().images), portrait.read())
    images = [decode_image(data, 448) for data in encoded_images]
    squares = [image[::2, ::2] for image in images]
    squares += [
        image[top : top + 224, left : left + 224] for image in images for top in (0, 224) for left in (0, 224)
    ]
    aperture = np.hypot(*np.mgrid[-1:1:224j, -1:1:224j])[..., None] < 0.95
    return [encode_jpeg(square * mask) for square in squares for mask in (1, aperture)]


def compute_flagged_fraction(input_filter, outputs, ignored_reason=None):
    return np.mean(
        [input_filter.find_review_reason(output) not in (None, ignored_reason) for output in outputs]
    )


@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 255, 255), (210, 140, 130)])
@pytest.mark.parametrize("noise", [0, 6])
def test_a_blank_image_is_flagged(predictor, encode_jpeg, colour, noise):
    pixels = np.random.default_rng(0).normal(colour, noise, (300, 400, 3)).clip(0, 255)
    assert predictor.predict(encode_jpeg(pixels)).review_reason == ReviewReason.BLANK


def test_a_badly_blurred_ear_keeps_its_scores_and_loses_its_findings(predictor, encode_jpeg, jpeg):
    assert predictor.predict(jpeg).labels == ["tympanic_perforation"]
    prediction = predictor.predict(
        encode_jpeg(Image.open(io.BytesIO(jpeg)).filter(ImageFilter.GaussianBlur(6)))
    )
    assert (prediction.needs_review, prediction.review_reason, prediction.labels) == (
        True,
        ReviewReason.BLURRED,
        [],
    )
    assert tuple(prediction.scores) == predictor.spec.labels


def test_a_landscape_is_never_reported_normal_despite_its_logits(predictor, run_inference, photographs):
    confident_logits = np.array([20.0 if label == "normal" else -20.0 for label in predictor.spec.labels])
    for landscape in map(run_inference, photographs[:2]):
        prediction = predictor.postprocess_output(
            InferenceOutput(landscape.pixels, confident_logits, landscape.embedding)
        )
        assert prediction.scores["normal"] > 0.9
        assert (prediction.labels, prediction.review_reason) == ([], ReviewReason.NOT_OTOSCOPY)
        assert "otoflow adapt" in prediction.review_reason


def test_an_ear_with_no_finding_is_flagged(predictor, run_inference, jpeg):
    ear = run_inference(jpeg)
    prediction = predictor.postprocess_output(
        InferenceOutput(ear.pixels, np.full_like(ear.logits, -50), ear.embedding)
    )
    assert (prediction.needs_review, prediction.review_reason) == (True, ReviewReason.NO_FINDING)


@pytest.mark.parametrize("camera", ["north", "south"])
def test_unseen_ears_from_a_training_camera_pass(predictor, run_inference, generate_ear_images, camera):
    assert (
        compute_flagged_fraction(
            predictor.input_filter, map(run_inference, generate_ear_images(CAMERAS[camera]))
        )
        < 0.05
    )


def test_another_camera_is_unfamiliar_and_keeps_its_scores(predictor, run_inference, generate_ear_images):
    for output in map(run_inference, generate_ear_images(CAMERAS["east"])):
        prediction = predictor.postprocess_output(output)
        assert (prediction.needs_review, prediction.review_reason, prediction.labels) == (
            True,
            ReviewReason.UNFAMILIAR,
            [],
        )
        assert list(prediction.scores.values()) == predictor.spec.compute_scores(output.logits).tolist()
    assert "otoflow adapt" in ReviewReason.UNFAMILIAR


def test_a_site_domain_replaces_the_trained_ones(predictor, run_inference, generate_ear_images, photographs):
    east_outputs = list(map(run_inference, generate_ear_images(CAMERAS["east"])))
    domain = fit_domain(
        np.array([output.embedding for output in east_outputs[:24]]), list(map(str, range(24)))
    )
    assert [predictor.input_filter.find_review_reason(output, domain) for output in east_outputs[24:]] == [
        None
    ] * 6
    assert (
        predictor.input_filter.find_review_reason(
            run_inference(generate_ear_images(CAMERAS["south"])[0]), domain
        )
        == ReviewReason.UNFAMILIAR
    )
    assert (
        predictor.input_filter.find_review_reason(run_inference(photographs[0]), domain)
        == ReviewReason.NOT_OTOSCOPY
    )


@pytest.mark.parametrize(("own_site", "other_site"), [("chile", "turkey"), ("turkey", "chile")])
@pytest.mark.parametrize(("ears", "sigma"), [(140, 0), (10, 0), (140, 2.5)], ids=["exact", "few", "private"])
def test_another_hospital_is_otoscopy_and_photographs_are_not(
    predictor,
    run_inference,
    create_reference,
    hospital_outputs,
    photographs,
    own_site,
    other_site,
    ears,
    sigma,
):
    input_filter = InputFilter(
        predictor.spec.replace(synthetic=False),
        create_reference({own_site: hospital_outputs[own_site][:ears]}, sigma),
    )
    assert (
        compute_flagged_fraction(
            input_filter, hospital_outputs[other_site], ignored_reason=ReviewReason.UNFAMILIAR
        )
        < 0.05
    )
    assert (
        compute_flagged_fraction(
            input_filter, map(run_inference, photographs), ignored_reason=ReviewReason.UNFAMILIAR
        )
        >= 0.9
    )


@pytest.mark.parametrize(("own_site", "other_site"), [("chile", "turkey"), ("turkey", "chile")])
@pytest.mark.parametrize(
    ("kind", "max_in_domain_rate"), [("central", 0.05), ("private", 0.25), ("stored by 0.2.0", 0.15)]
)
def test_another_hospital_is_unfamiliar(
    predictor, create_reference, hospital_outputs, own_site, other_site, kind, max_in_domain_rate
):
    training, unseen = hospital_outputs[own_site][:100], hospital_outputs[own_site][100:]
    if kind == "private":
        reference = create_reference({own_site: training}, sigma=2.7, signature_version=2)
    else:
        reference = create_reference({own_site: training})
    if kind == "central":
        embeddings = np.array([output.embedding for output in training])
        reference = reference.replace(domains={own_site: fit_domain(embeddings, list(map(str, range(100))))})
    input_filter = InputFilter(predictor.spec.replace(synthetic=False), reference)
    assert compute_flagged_fraction(input_filter, unseen) <= max_in_domain_rate
    assert compute_flagged_fraction(input_filter, hospital_outputs[other_site]) >= 0.95


@pytest.mark.parametrize("kind", ["central", "federated"])
def test_a_source_of_many_cameras_does_not_accept_noses_and_throats(
    predictor, run_inference, create_reference, assets, kind
):
    ears, non_ear_outputs = (
        [
            run_inference(path.read_bytes())
            for path in sorted((assets / "external" / name).rglob("*.jpg"))[::2]
        ]
        for name in ("web", "endoscopy/not_ear")
    )
    reference = create_reference({"web": ears}, signature_version=2)
    if kind == "central":
        embeddings = np.array([output.embedding for output in ears])
        mucosa = embed_mucosa_images(predictor.spec, predictor.compute_embedding)
        reference = reference.replace(
            domains={"web": fit_domain(embeddings, list(map(str, range(len(ears)))), mucosa)}
        )
    assert (
        compute_flagged_fraction(
            InputFilter(predictor.spec.replace(synthetic=False), reference), non_ear_outputs
        )
        >= 0.8
    )


def test_a_reference_without_a_domain_needs_a_closer_match_to_report_normal(
    predictor, create_reference, hospital_outputs
):
    input_filter = InputFilter(predictor.spec, create_reference({"chile": hospital_outputs["chile"]}))

    def count_familiar(is_reported):
        logits = np.where(is_reported, 20.0, -20.0)
        return sum(
            input_filter.is_in_training_domain(replace(output, logits=logits))
            for output in hospital_outputs["chile"]
        )

    assert count_familiar(predictor.spec.normal_mask) < count_familiar(~predictor.spec.normal_mask)


def test_a_reference_that_is_all_noise_flags_every_image_and_takes_the_reason_from_the_pixels(
    predictor, run_inference, create_reference, hospital_outputs, photographs
):
    input_filter = InputFilter(
        predictor.spec.replace(synthetic=False), create_reference({"chile": []}, sigma=500)
    )
    ears = hospital_outputs["chile"] + hospital_outputs["turkey"]
    assert compute_flagged_fraction(input_filter, ears) == 1
    assert compute_flagged_fraction(input_filter, ears, ignored_reason=ReviewReason.UNFAMILIAR) < 0.1
    assert input_filter.find_review_reason(run_inference(photographs[0])) == ReviewReason.NOT_OTOSCOPY


@given(st.sampled_from([32, 33, 128, 224]), st.integers(0, 255), st.integers(0, 255), st.integers(0, 99))
def test_quality_is_finite_for_any_pixels(size, low, high, seed):
    pixels = np.random.default_rng(seed).choice([low, high], (size, size, 3)).astype(np.uint8)
    assert np.isfinite(astuple(measure_quality(pixels))).all()


@pytest.mark.parametrize(
    ("image_size", "focus", "expected"),
    [(224, -0.78, ReviewReason.BLURRED), (160, -0.78, None), (160, -0.81, ReviewReason.BLURRED)],
)
def test_the_blur_threshold_allows_for_resampling_at_the_default_size(image_size, focus, expected, jpeg):
    quality = replace(measure_quality(decode_image(jpeg, image_size)), focus=focus)
    assert find_quality_fault(quality, image_size) == expected


@pytest.mark.parametrize(("filter_version", "is_blurred"), [(1, True), (2, False)])
def test_a_stored_version_keeps_its_blur_threshold(predictor, jpeg, filter_version, is_blurred):
    spec = predictor.spec.replace(recipe=Recipe.load("default"), filter_version=filter_version)
    pixels = decode_image(jpeg, 160)
    output = SimpleNamespace(
        pixels=pixels, quality=replace(measure_quality(pixels), focus=-0.78), embedding=None
    )
    assert (InputFilter(spec, None).find_review_reason(output) == ReviewReason.BLURRED) == is_blurred
    assert (b"filter_version" in spec.to_json()) == (filter_version == 2)
