"""Admission, approval, closing, withdrawal and reply times, seen through a site's replies and commands."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from filelock import FileLock, Timeout
from typer.testing import CliRunner

from otoflow.config.taxonomy import Taxonomy
from otoflow.data.provenance import compute_pseudonym
from otoflow.data.site_manifest import SITE_MANIFEST_KEY, SiteManifest
from otoflow.federation.client import egress, reply_padding
from otoflow.federation.client.charging import create_run_request
from otoflow.federation.client.request_handler import Site
from otoflow.federation.protocol.messages import SiteReply, Task, unpack_message
from otoflow.federation.protocol.plan import FederationSettings, Plan
from otoflow.operations import patient_erasure
from otoflow.privacy.accounting import compute_mu_squared
from otoflow.storage.store import open_store
from otoflow_cli.main import app
from tests.federation.client.test_request_handler import ARRAYS, create_request


def send_step(site, plan, step, **task_fields):
    data = create_request(plan, arrays={}, task=Task(step=step, **task_fields))
    return unpack_message(SiteReply, site.handle_request(data), "reply")[0]


def invoke_command(policy, *arguments):
    policy_file = policy.ledger.with_name("policy.yaml")
    policy_file.write_text(policy.to_yaml())
    result = CliRunner().invoke(
        app, [*map(str, arguments), "--policy", str(policy_file)], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def noised_sums(monkeypatch):
    """The (exact sum, noise multiplier) of everything that a site noises."""
    calls = []
    add_noise = egress._add_noise
    monkeypatch.setattr(egress, "_add_noise", lambda *call: calls.append(call) or add_noise(*call))
    return calls


@pytest.mark.parametrize("closer", ["coordinator", "administrator"])
def test_a_closed_run_is_charged_the_noise_that_it_used(policy, plan, noised_sums, closer):
    site_policy, run_plan = policy(), plan()
    site = Site(site_policy)
    for round_number in (1, 3):
        site.handle_request(create_request(run_plan, round_number))
    assert site_policy.get_budget_status().epsilon_spent == 8
    if closer == "coordinator":
        assert send_step(site, run_plan, "close").refusal is None
    else:
        invoke_command(site_policy, "site", "close", run_plan.run)
    assert site_policy.open_ledger().get_spent_cost() == pytest.approx(
        sum(noise_multiplier**-2 for _, noise_multiplier in noised_sums)
    )
    assert (
        unpack_message(SiteReply, site.handle_request(create_request(run_plan, 2)), "reply")[0].refusal
        == "run_closed"
    )


@pytest.mark.parametrize("new_patient_count", [0, 60])
def test_a_later_cohort_is_counted_within_the_runs_epsilon(policy, plan, noised_sums, new_patient_count):
    site_policy, run_plan = policy(epsilon_budget=8, cohort_interval_days=1e-10), plan()
    ledger, store = site_policy.open_ledger(), open_store(site_policy.store)
    ledger.reserve_run("first", "terms", compute_mu_squared(8, 1e-5), site_policy.get_cost_limit(0))
    manifest = SiteManifest.read(store)
    image = next(iter(manifest.pictures.values()))[0]
    new_units = {f"new-{index}": (image,) for index in range(new_patient_count)}
    ledger.enrol_units({unit: [unit] for unit in new_units})
    splits = manifest.splits | dict.fromkeys(new_units, "train")
    store.write(
        SITE_MANIFEST_KEY, manifest.replace(pictures=manifest.pictures | new_units, splits=splits).to_json()
    )

    site = Site(site_policy)
    assert send_step(site, run_plan, "check", dry_run=True).profile.needs_count
    refusal = send_step(site, run_plan, "admission").refusal
    _, count, *reservations = ledger.get_statement().runs
    assert count.cost == pytest.approx(0.01 * run_plan.cost)
    if new_patient_count:
        site.handle_request(create_request(run_plan))
        assert count.cost + reservations[0].cost == pytest.approx(run_plan.cost)
        assert noised_sums[0][1] ** -2 == pytest.approx(0.99 * run_plan.round_noise[0] ** -2)
    else:
        assert (refusal, reservations) == ("cohort_too_small", [])


@pytest.mark.parametrize(("epsilon", "expected"), [(1, False), (8, True)])
def test_a_query_is_counted_first_only_if_it_takes_much_of_the_budget(policy, recipe, epsilon, expected):
    query = Plan.create_query(
        "statistics", "run", ["north"], recipe, Taxonomy.load(), FederationSettings(epsilon=epsilon)
    )
    assert bool(create_run_request(query, policy(epsilon_budget=12)).size_check) == expected


def test_a_run_above_the_threshold_waits_for_the_administrator(policy, plan, tmp_path):
    site_policy = policy(auto_approve_epsilon=3)
    site = Site(site_policy)
    details = {"requester": "<b>ana</b>", "purpose": "retraining"}
    approved, rejected = (plan(run=name).replace(**details) for name in ("approved", "rejected"))
    assert send_step(site, plan(run="dry"), "check", dry_run=True).refusal == "awaiting_approval"
    assert send_step(site, approved, "check").refusal == "awaiting_approval"
    reply, arrays = unpack_message(SiteReply, site.handle_request(create_request(rejected)), "reply")
    assert (reply.refusal, arrays, site_policy.get_budget_status().epsilon_spent) == (
        "awaiting_approval",
        {},
        0,
    )
    pending = json.loads(invoke_command(site_policy, "site", "requests", "--json"))
    assert [(entry["run"], entry["purpose"], entry["epsilon"]) for entry in pending] == [
        ("approved", "retraining", 8),
        ("rejected", "retraining", 8),
    ]

    invoke_command(site_policy, "site", "approve", "approved", "--by", "Officer")
    invoke_command(site_policy, "site", "reject", "rejected", "--by", "Officer")
    assert send_step(site, rejected, "admission").refusal == "run_rejected"
    assert (
        unpack_message(SiteReply, site.handle_request(create_request(approved)), "reply")[0].refusal is None
    )
    assert send_step(site, plan(run="small", epsilon=3), "admission").refusal is None
    assert send_step(site, plan(run="next", epsilon=1), "check", dry_run=True).refusal == "awaiting_approval"

    invoke_command(site_policy, "privacy", "--report", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    for text in (
        "&lt;b&gt;ana",
        "retraining",
        "Approved by Officer",
        "rejected by Officer",
        "1 model update",
    ):
        assert text in page


def test_an_erased_patient_is_excluded_from_the_next_round(policy, plan, noised_sums):
    site_policy, run_plan = policy(), plan()
    manifest = SiteManifest.read(open_store(site_policy.store))
    key = site_policy.open_ledger().key
    patient_ids = (f"patient-0-{index:04}" for index in range(1, 60))
    patient_id = next(
        candidate
        for candidate in patient_ids
        if manifest.splits[compute_pseudonym(key, candidate)] == "train"
    )
    site = Site(site_policy)
    site.handle_request(create_request(run_plan, 1))
    patient_erasure.erase_patient(patient_id, None, [site_policy])
    site.handle_request(create_request(run_plan, 2))
    Site(site_policy).handle_request(create_request(run_plan, 3))
    before, after, after_restart = (exact_sum.total for exact_sum, _ in noised_sums)
    assert np.linalg.norm(before - after) > 0.1
    np.testing.assert_allclose(after, after_restart, atol=1e-6)


@pytest.fixture
def clock(monkeypatch):
    """A clock for `reply_padding` that only `sleep` advances. Every probe takes a millisecond."""
    clock = SimpleNamespace(seconds=0.0)
    clock.monotonic = lambda: clock.seconds
    clock.sleep = lambda seconds: setattr(clock, "seconds", clock.seconds + seconds)
    monkeypatch.setattr(reply_padding, "time", clock)
    monkeypatch.setattr(reply_padding, "_time_call", lambda _: 1e-3)
    monkeypatch.setattr(reply_padding, "_time_encoder", lambda _: 1e-3)
    return clock


def test_the_reply_time_for_a_new_seed_follows_the_capacity_and_not_the_images(
    policy, plan, recipe, clock, monkeypatch
):
    def embed_slowly(*_):
        clock.sleep(1e-3)
        return ARRAYS["offset"]

    def time_reply(unit_count, capacity):
        site_policy = policy(image_capacity=capacity)
        store, started_at = open_store(site_policy.store), clock.seconds
        manifest = SiteManifest.read(store)
        store.write(
            SITE_MANIFEST_KEY,
            manifest.replace(pictures=dict([*manifest.pictures.items()][:unit_count])).to_json(),
        )
        new_recipe = recipe.replace(augmentation=recipe.augmentation.replace(seed=99))
        assert unpack_message(
            SiteReply, Site(site_policy).handle_request(create_request(plan(recipe=new_recipe))), "reply"
        )[1]
        return clock.seconds - started_at

    monkeypatch.setattr("otoflow.features.extraction.compute_embedding", embed_slowly)
    assert time_reply(2, None) < time_reply(20, None)
    assert time_reply(2, 100) == pytest.approx(time_reply(20, 100))
    assert time_reply(2, 200) == pytest.approx(2 * time_reply(2, 100), rel=0.02)


def test_a_refusal_is_padded_and_excludes_other_jobs_until_its_deadline(policy, clock):
    site_policy, durations = policy(image_capacity=1000), []

    def record_sleep(seconds):
        with pytest.raises(Timeout):
            FileLock(f"{site_policy.ledger}.reply.lock").acquire(blocking=False)
        durations.append(seconds)

    clock.sleep = record_sleep
    assert (
        unpack_message(SiteReply, Site(site_policy).handle_request(b""), "reply")[0].refusal
        == "protocol_mismatch"
    )
    assert durations == [pytest.approx(0.25)]


@pytest.mark.parametrize(("work_seconds", "expected_seconds"), [(0.1, 0.25), (0.3, 0.5), (0.6, 1), (0.9, 1)])
def test_a_missed_deadline_is_doubled(clock, store, work_seconds, expected_seconds):
    timer = reply_padding.ReplyTimer(1000, store)
    clock.sleep(work_seconds)
    timer.wait_for_deadline()
    assert clock.seconds == pytest.approx(expected_seconds)
