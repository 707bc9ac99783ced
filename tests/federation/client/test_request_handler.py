"""Tests of a site through the bytes of its replies."""

import pickle
import shutil

import numpy as np
import pytest

from otoflow.config.recipe import TrainingStage
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.site_manifest import SITE_MANIFEST_KEY, SiteManifest
from otoflow.data.synthetic import generate_site
from otoflow.federation.client import charging, egress
from otoflow.federation.client.dataset import SiteDataset
from otoflow.federation.client.ingestion import ingest_site
from otoflow.federation.client.request_handler import Site
from otoflow.federation.protocol import encoder_compatibility
from otoflow.federation.protocol.messages import (
    Compatibility,
    SiteReply,
    SiteRequest,
    Task,
    pack_arrays,
    pack_message,
    unpack_message,
)
from otoflow.federation.protocol.plan import TEST_SHARES
from otoflow.federation.server.coordinator import coordinate_run
from otoflow.serialization import compute_sha256
from otoflow.storage.store import open_store
from otoflow.study.in_process_transport import InProcessTransport

LABELS = ("normal", "earwax_plug", "ventilation_tube")
FEATURE_WIDTH = 1280
ARRAYS = {
    "scale": np.full(FEATURE_WIDTH, 0.1),
    "offset": np.zeros(FEATURE_WIDTH),
    "weights": np.zeros(len(LABELS) * (FEATURE_WIDTH + 1)),
}


def create_request(plan, round_number=1, arrays=ARRAYS, **fields):
    task = Task(step="round", round=round_number, labels=LABELS)
    return pack_message(
        SiteRequest(**{"plan": plan, "compatibility": Compatibility.from_plan(plan), "task": task} | fields),
        arrays,
    )


def send_request(site, data):
    reply, arrays = unpack_message(SiteReply, site.handle_request(data), "reply")
    return reply.refusal, arrays


@pytest.mark.parametrize(("sample_rate", "steps"), [(1, 1), (0.001, 4)])
def test_released_noise_is_sigma_times_the_clip_norm_even_for_empty_batches(policy, plan, sample_rate, steps):
    run_plan = plan(strategy="fedavg", local_steps=steps, sample_rate=sample_rate, clip=0.3, noise_decay=0.5)
    sites = Site(policy()), Site(policy())
    for round_number in (1, 3):
        first, second = (
            send_request(site, create_request(run_plan, round_number))[1]["update"] for site in sites
        )
        expected = run_plan.round_noise[round_number - 1] * 0.3 * np.hypot(1, 0.15) * np.sqrt(2 * steps)
        assert np.std(first - second) == pytest.approx(expected, rel=0.07)


def test_a_repeated_step_reuses_its_noise_sample(policy, plan):
    site_policy, run_plan = policy(), plan()
    assert Site(site_policy).handle_request(create_request(run_plan)) == Site(site_policy).handle_request(
        create_request(run_plan)
    )
    assert send_request(
        Site(site_policy), create_request(run_plan, arrays=ARRAYS | {"offset": np.ones(FEATURE_WIDTH)})
    ) == (
        "step_unavailable",
        {},
    )
    assert send_request(Site(site_policy), create_request(plan(rounds=4), 4)) == ("run_changed", {})
    assert site_policy.get_budget_status().epsilon_spent == 8


def test_disallowed_or_incompatible_requests_are_refused_before_any_charge(policy, plan, recipe):
    site_policy = policy(
        max_rounds=5, max_local_steps=2, max_run_epsilon=8, allow_whole_network=False, epsilon_budget=8
    )
    compatibility = Compatibility.from_plan(plan())
    refusal_cases = [
        ("privacy_required", create_request(plan(epsilon=None))),
        ("privacy_required", create_request(plan().replace(round_noise=(5, 0, 5)))),
        ("outside_policy", create_request(plan(rounds=6))),
        ("outside_policy", create_request(plan(strategy="fedavg", local_steps=3))),
        ("outside_policy", create_request(plan(epsilon=8.1))),
        ("outside_policy", create_request(plan().replace(round_noise=(0.1,)))),
        ("outside_policy", create_request(plan(recipe=recipe.replace(stages=[TrainingStage(train="all")])))),
        ("outside_policy", create_request(plan().replace(tuned_start=True))),
        (
            "preprocessing_mismatch",
            create_request(plan(), compatibility=compatibility.replace(preprocessing=0)),
        ),
        (
            "backbone_mismatch",
            create_request(plan(), compatibility=compatibility.replace(encoder="other weights")),
        ),
        ("taxonomy_mismatch", create_request(plan().replace(taxonomy=Taxonomy(labels=[{"id": "normal"}])))),
        ("protocol_mismatch", create_request(plan()).replace(b'"format_version": 2', b'"format_version": 3')),
        ("protocol_mismatch", pickle.dumps({"weights": [1.0]})),
        ("protocol_mismatch", b""),
        (
            "protocol_mismatch",
            create_request(plan(), arrays=ARRAYS | {"offset": np.full(FEATURE_WIDTH, np.nan)}),
        ),
        ("bad_request", create_request(plan(), 4)),
        ("bad_request", create_request(plan(), arrays=ARRAYS | {"scale": np.ones(3)})),
        ("bad_request", create_request(plan(), arrays=ARRAYS | {"weights": np.ones(3)})),
        ("basis_missing", create_request(plan(), task=Task(step="census", basis="0" * 64))),
        ("ledger_lost", create_request(plan(), ledger_head="0" * 64)),
    ]
    site = Site(site_policy)
    assert [send_request(site, data) for _, data in refusal_cases] == [
        (code, {}) for code, _ in refusal_cases
    ]
    assert send_request(Site(site_policy.replace(privacy_unit="group")), create_request(plan())) == (
        "not_enrolled",
        {},
    )
    assert site_policy.get_budget_status().epsilon_spent == 0
    assert send_request(site, create_request(plan()))[0] is None


def test_a_basis_is_stored_only_after_its_request_is_charged(policy, plan):
    site_policy, basis = policy(), {"basis": np.eye(FEATURE_WIDTH, 4, dtype=np.float32)}
    task, offset = Task(step="census", basis=compute_sha256(pack_arrays(basis))), {"offset": ARRAYS["offset"]}
    assert send_request(Site(site_policy), create_request(plan(), task=task, arrays=basis)) == (
        "bad_request",
        {},
    )
    assert open_store(site_policy.store).keys("site/bases") == []
    assert (
        send_request(Site(site_policy), create_request(plan(), task=task, arrays=basis | offset))[0] is None
    )
    assert send_request(Site(site_policy), create_request(plan(), task=task, arrays=offset))[0] is None


@pytest.mark.parametrize("writable", [True, False])
def test_uncharged_requests_convert_a_backbone_at_one_size_only(
    policy, plan, recipe, tmp_path, monkeypatch, writable
):
    site_policy = policy()
    converted_encoders = []
    session = encoder_compatibility.get_encoder_session(recipe.encoder)
    monkeypatch.setenv("OTOFLOW_CACHE", str(tmp_path / "cache" if writable else site_policy.ledger / "cache"))
    monkeypatch.setattr(
        encoder_compatibility,
        "get_encoder_session",
        lambda encoder: converted_encoders.append(encoder) or session,
    )
    for size in (32, 33, 1024):
        if writable or not converted_encoders:
            monkeypatch.setattr(encoder_compatibility, "_feature_width_cache", {})  # As in a new job.
        run_plan = plan(recipe=recipe.replace(encoder=recipe.encoder.replace(image_size=size)))
        assert send_request(Site(site_policy), create_request(run_plan, arrays={})) == ("bad_request", {})
        assert encoder_compatibility.get_feature_width(run_plan.recipe) == FEATURE_WIDTH
    assert len(converted_encoders) == 1 and site_policy.get_budget_status().epsilon_spent == 0


def test_runs_compose_up_to_the_budget_and_new_patients_have_a_new_budget(
    policy, plan, sites, recipe, tmp_path, monkeypatch
):
    source = shutil.copytree(sites["north"], tmp_path / "source")
    site_policy = policy(source=source, epsilon_budget=8, test_share=0)
    outcomes = [
        send_request(Site(site_policy), create_request(plan(run=f"run-{run_index}", epsilon=5)))[0]
        for run_index in range(3)
    ]
    assert outcomes == [None, None, "budget_exhausted"]
    spent = site_policy.get_budget_status().epsilon_spent
    assert spent == pytest.approx(7.54, abs=0.05)

    later_source = generate_site(tmp_path / "later", 3, seed=9)
    shutil.copytree(later_source / "images", source / "images", dirs_exist_ok=True)
    with (source / "labels.csv").open("a") as file:
        file.writelines((later_source / "labels.csv").read_text().splitlines(True)[1:])
    ingest_site(site_policy, recipe)
    site_policy = site_policy.replace(cohort_interval_days=1e-10)
    monkeypatch.setattr(charging, "MIN_COUNT_DEVIATIONS", -np.inf)
    assert send_request(Site(site_policy), create_request(plan(run="later", epsilon=5)))[0] is None
    assert len(site_policy.open_ledger().get_participants("later")) == 3
    assert site_policy.get_budget_status().epsilon_spent == spent


def test_cancelling_arrays_cannot_make_an_image_depend_on_other_images(policy, recipe):
    store = open_store(policy().store)
    manifest = SiteManifest.read(store)
    basis = np.random.default_rng(0).normal(size=(FEATURE_WIDTH, 8)).astype(np.float32)
    arrays = (
        np.ones(FEATURE_WIDTH, np.float32),
        np.full(FEATURE_WIDTH, 2**40, np.float32),
        basis - basis.mean(0),
    )

    def compute_inputs(units):
        return SiteDataset.select_units(
            store, manifest, units, ("train", "validation", "test")
        ).compute_head_inputs(recipe, *arrays)

    units = list(manifest.pictures)
    all_inputs = compute_inputs(units)
    for subset_inputs in map(compute_inputs, (units[1:], units[-1:])):
        np.testing.assert_array_equal(subset_inputs, all_inputs[-len(subset_inputs) :])


def test_a_fault_names_no_file_or_patient_in_the_reply_or_the_log(policy, plan, monkeypatch, caplog):
    def raise_read_error(*_):
        raise OSError("cannot read /images/jane-doe.jpg")

    monkeypatch.setattr(SiteDataset, "compute_head_inputs", raise_read_error)
    reply = Site(policy()).handle_request(create_request(plan()))
    assert unpack_message(SiteReply, reply, "reply") == (SiteReply(refusal="site_fault"), {})
    assert "OSError" in caplog.text and "jane" not in caplog.text


def test_one_unit_changes_only_its_splits_releases_and_within_the_clip_norm(policy, plan, store, monkeypatch):
    """A whole run's requests are replayed on neighbouring data sets, and the sums compared before noise."""
    requests, sums = [], []
    add_noise = egress._add_noise
    monkeypatch.setattr(
        egress, "_add_noise", lambda exact, sigma: sums.append((exact, sigma)) or add_noise(exact, sigma)
    )

    class RecordingTransport(InProcessTransport):
        def exchange_messages(self, sent_requests, timeout):
            header, arrays = unpack_message(SiteRequest, sent_requests["north"], "request")
            requests.append(pack_message(header.replace(ledger_head=None), arrays))
            return super().exchange_messages(sent_requests, timeout)

    run_plan = plan(sites=["north"], labels=LABELS)
    coordinate_run(run_plan, RecordingTransport({"north": Site(policy())}), store)
    full_sums = sums.copy()
    assert len(full_sums) == len(run_plan.statistic_noise) + run_plan.rounds

    for split in ("train", "test"):
        site_policy = policy()
        manifest = SiteManifest.read(open_store(site_policy.store))
        removed_unit = next(unit for unit in manifest.pictures if manifest.splits[unit] == split)
        remaining_units = {unit: images for unit, images in manifest.pictures.items() if unit != removed_unit}
        open_store(site_policy.store).write(
            SITE_MANIFEST_KEY, manifest.replace(pictures=remaining_units).to_json()
        )
        sums.clear()
        site = Site(site_policy)
        assert [send_request(site, data)[0] for data in requests] == [None] * len(requests)
        relative_changes = [
            np.linalg.norm(full_sum.total - neighbour_sum.total) / full_sum.clip_norm
            for (full_sum, _), (neighbour_sum, _) in zip(full_sums, sums, strict=True)
        ]
        assert max(relative_changes) <= 1 + 1e-4
        charges = [
            sigma**-2 for (_, sigma), change in zip(sums, relative_changes, strict=True) if change > 1e-4
        ]
        assert sum(charges) == pytest.approx(run_plan.cost)
        assert (len(charges) == len(TEST_SHARES)) == (split == "test")
