import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from otoflow.errors import OtoflowError
from otoflow.model.directory import ModelDirectory
from otoflow.model.domain import TooFewGroupsError
from otoflow.model.inference_output import InferenceOutput
from otoflow.model.input_filter import ReviewReason
from otoflow.model.predictor import Predictor
from otoflow.model.reference_profile import REFERENCE_FILE, SMALL_SITES_NAME, DriftReference
from otoflow.model.summary_features import SummaryFeatureExtractor, compute_signature_size
from otoflow.monitoring.reference_builder import (
    build_profile,
    pool_small_sites,
    write_private_reference,
    write_reference,
)


@pytest.fixture
def model_copy(model, tmp_path):
    return ModelDirectory.open(shutil.copytree(model.path, tmp_path / "model"))


@pytest.fixture(scope="module", params=[1, 2])
def feature_extractor(request, predictor):
    spec = predictor.spec.replace(signature_version=request.param)
    return SummaryFeatureExtractor.from_encoder(
        spec, lambda pixels: predictor.run_inference(pixels).embedding
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@given(
    st.integers(0, 99),
    st.sampled_from([0, 1, 1e6, 1e30, np.inf, np.nan]),
    st.tuples(*[st.sampled_from([0, 1, 128, 255])] * 3),
    st.sampled_from([-99, 99]),
)
def test_summary_vector_norm_is_at_most_one(predictor, feature_extractor, seed, size, colour, logit):
    rng = np.random.default_rng(seed)
    pixels = (rng.integers(0, 2, (64, 64, 1)) * colour).astype(np.uint8)
    embedding = size * rng.normal(size=len(feature_extractor.centre))
    summary_vector = feature_extractor.compute_signature(
        InferenceOutput(pixels, np.full(len(predictor.spec.labels), logit), embedding)
    )
    assert (
        summary_vector.shape
        == (feature_extractor.size,)
        == (compute_signature_size(feature_extractor.spec, len(embedding)),)
    )
    assert np.linalg.norm(summary_vector) <= 1 + 1e-12


def test_an_ear_counts_once_however_many_frames_it_has(model_copy, run_inference, generate_ear_images):
    outputs = list(map(run_inference, generate_ear_images()[:10]))
    frames = [("a", str(index), output) for index, output in enumerate(outputs)]
    updated_model = write_reference(model_copy, frames + frames[:1] * 8)
    updated_model.verify_checksums()
    reference = DriftReference.from_model(updated_model)
    signer = reference.create_feature_extractor(model_copy.spec)
    expected_quality = np.mean([signer.extract_drift_features(output).quality for output in outputs], 0)
    _, groups, repeated = zip(*frames, *frames[:1] * 8, strict=True)
    for profile in (reference.sites["a"], build_profile(signer, repeated, groups)):
        assert profile.ears == 10
        assert profile.quality == pytest.approx(expected_quality, abs=1e-4)
    with pytest.raises(TooFewGroupsError, match="10 patients or groups, and there are 9"):
        build_profile(signer, outputs[:9], groups[:9])


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"a": 10, "b": 9}, {"a": 10}),
        ({"a": 10, "b": 9, "c": 1}, {"a": 10, SMALL_SITES_NAME: 10}),
        ({"a": 9}, {}),
    ],
)
def test_no_profile_describes_fewer_than_ten_groups(
    create_reference, run_inference, generate_ear_images, counts, expected
):
    outputs = {
        site: list(map(run_inference, generate_ear_images()[:count])) for site, count in counts.items()
    }
    reference = create_reference(outputs)
    assert {site: profile.ears for site, profile in reference.sites.items()} == expected
    names = pool_small_sites((site, f"{site}{index}") for site in counts for index in range(counts[site]))
    assert set(names.values()) == set(expected)


def test_an_excluded_site_does_not_affect_the_reference(create_reference, run_inference, generate_ear_images):
    outputs = list(map(run_inference, generate_ear_images()[:11]))
    assert create_reference({"a": outputs[:10], "b": outputs[10:]}) == create_reference({"a": outputs[:10]})


def test_a_trained_version_has_a_domain_for_each_source(predictor):
    domains = predictor.reference.domains
    assert list(domains) == ["north", "south"]
    components = [component for domain in domains.values() for component in domain.components]
    assert min(min(component.group_counts) for component in components) >= 10


def test_a_noised_count_below_zero_gives_a_model_that_scores_and_abstains(model_copy, predictor, jpeg):
    total = np.random.default_rng(0).normal(
        0, 50, predictor.reference.create_feature_extractor(model_copy.spec).size
    )
    total[0] = -80
    prediction = Predictor(write_private_reference(model_copy, {"a": (total, 50)})).predict(jpeg)
    assert prediction.scores == predictor.predict(jpeg).scores
    assert prediction.review_reason == ReviewReason.UNFAMILIAR


@pytest.mark.parametrize(("sigma", "is_usable"), [(0.5, True), (1.6, False)])
def test_a_site_whose_mean_is_too_noisy_abstains_and_is_not_validated(
    model_copy, create_reference, run_inference, generate_ear_images, sigma, is_usable
):
    outputs = list(map(run_inference, generate_ear_images()))
    (model_copy.path / REFERENCE_FILE).write_bytes(
        create_reference({"North": outputs}, sigma, signature_version=2).to_json()
    )
    predictor = Predictor(ModelDirectory.write_manifest(model_copy.path, model_copy.spec))
    assert any(predictor.postprocess_output(output).labels for output in outputs) == is_usable
    is_validated = [predictor.is_site_validated(site) for site in ("NORTH", "south", None)]
    assert is_validated == [is_usable, False, False]


def test_a_newer_reference_is_refused_by_name(model_copy):
    document = json.loads(model_copy.read(REFERENCE_FILE)) | {"format_version": 99}
    (model_copy.path / REFERENCE_FILE).write_text(json.dumps(document))
    with pytest.raises(OtoflowError, match=r"otoflow\.reference format version 99"):
        Predictor(ModelDirectory.write_manifest(model_copy.path, model_copy.spec))


def test_monitoring_loads_neither_tensorflow_nor_nvflare():
    names = ("reference_builder", "drift", "federation_status")
    modules = ", ".join(f"otoflow.monitoring.{name}" for name in names)
    script = f"import sys, {modules}; assert not {{'tensorflow', 'nvflare'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
