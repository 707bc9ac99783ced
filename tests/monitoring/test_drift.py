import threading
from dataclasses import replace

import numpy as np
import pytest

from otoflow.data.synthetic import CAMERAS, render_ear_image
from otoflow.errors import OtoflowError
from otoflow.monitoring.drift import ACCEPTED_BASELINE_NAME, ALL_SITES
from otoflow.monitoring.drift_monitor import BASELINES_PREFIX, DriftMonitor, TooFewEarsError
from otoflow.monitoring.reference_builder import build_profile

NORTH_CAMERA = CAMERAS["north"]
BLURRED_CAMERA = replace(NORTH_CAMERA, blur=2.5)
BLUE_CAMERA = replace(NORTH_CAMERA, tint=(0.75, 1, 1.25))


@pytest.fixture
def create_monitor(store, predictor):
    def start_monitor(reference=predictor.reference):
        drift_monitor = DriftMonitor(store)
        drift_monitor.set_model(predictor.spec, reference)
        return drift_monitor

    return start_monitor


@pytest.fixture
def send_images(predictor, run_inference):
    """Return a function that observes images or inference outputs, and returns the site's report."""

    def observe_site(monitor, site, images):
        for image in images:
            monitor.observe_image(
                site, predictor.spec, run_inference(image) if isinstance(image, bytes) else image
            )
        monitor.synchronize_windows(timeout=120)
        return monitor.compute_reports()[site]

    return observe_site


def get_drifted_signals(report):
    return {name: signal.detail for name, signal in report.signals.items() if signal.drifted}


def test_known_site_uses_its_reference_and_new_site_uses_the_nearest(
    create_monitor, send_images, generate_ear_images
):
    drift_monitor, south_images = create_monitor(), generate_ear_images(CAMERAS["south"])
    reports = [send_images(drift_monitor, site, south_images) for site in ("South", "newcomer", "north")]
    expected = [("south", "steady")] * 2 + [("north", "drifted")]
    assert [(report.reference, report.status) for report in reports] == expected


@pytest.mark.parametrize(
    ("camera", "signal", "direction"),
    [(BLURRED_CAMERA, "sharpness", "down"), (BLUE_CAMERA, "blueness", "up")],
)
def test_blur_and_colour_cast_are_reported_by_signal(
    create_monitor, send_images, generate_ear_images, camera, signal, direction
):
    drift_monitor = create_monitor()
    assert send_images(drift_monitor, "north", generate_ear_images()).status == "steady"
    report = send_images(drift_monitor, "north", generate_ear_images(camera))
    assert get_drifted_signals(report)[signal] == direction
    assert report.signals[signal].images >= 20


def test_an_adapted_profile_is_its_own_site_s_reference_only(
    create_monitor, send_images, generate_ear_images, predictor, run_inference
):
    blue = list(map(run_inference, generate_ear_images(BLUE_CAMERA)))
    profile = build_profile(
        predictor.reference.create_feature_extractor(predictor.spec), blue, list(map(str, range(len(blue))))
    )
    drift = create_monitor(predictor.reference.with_sites({"Blue": profile, "north": profile}))
    report = send_images(drift, "blue", blue)
    assert (report.reference, report.status) == ("Blue", "steady")
    assert send_images(drift, "newcomer", blue) == send_images(create_monitor(), "other", blue)
    assert send_images(drift, "newcomer", blue).status == "drifted"


def test_the_cached_status_follows_new_images_without_a_report(
    create_monitor, generate_ear_images, predictor, run_inference
):
    drift = create_monitor()
    assert not drift.is_drifted("north")
    statuses = []
    for image in generate_ear_images() + generate_ear_images(BLUE_CAMERA):
        drift.observe_image("north", predictor.spec, run_inference(image))
        statuses.append(drift.is_drifted("north"))
    assert not any(statuses[:30])
    assert statuses[-1]


def test_a_baseline_applies_to_its_site_in_any_letter_case(
    create_monitor, send_images, generate_ear_images, store
):
    earlier_monitor = create_monitor()
    send_images(earlier_monitor, "North", generate_ear_images(BLUE_CAMERA))
    earlier_monitor.accept_baseline("North", "an operator", "a new camera")
    drift = create_monitor()
    assert send_images(drift, "north", generate_ear_images(BLUE_CAMERA)).reference == ACCEPTED_BASELINE_NAME
    assert list(drift.compute_reports()) == ["north"]
    drift.accept_baseline("north", "an operator", "more ears")
    assert store.keys(BASELINES_PREFIX) == [f"{BASELINES_PREFIX}/north.json"]
    assert drift.reset_baseline("NORTH")
    assert store.keys(BASELINES_PREFIX) == []


def test_a_model_with_no_profile_has_no_drift_until_a_baseline_is_accepted(
    create_monitor, send_images, generate_ear_images, create_reference
):
    drift = create_monitor(create_reference({}))
    assert send_images(drift, "north", generate_ear_images()).status == "too little data"
    drift.accept_baseline("north", "an operator", "first ears")
    assert send_images(drift, "north", generate_ear_images(BLUE_CAMERA)).status == "drifted"


def test_eight_images_are_too_little_data(create_monitor, send_images, generate_ear_images):
    report = send_images(create_monitor(), "north", generate_ear_images(BLUE_CAMERA)[:8])
    assert (report.status, report.images, report.signals) == ("too little data", 8, {})


def test_a_video_of_one_unusual_ear_is_one_observation(create_monitor, send_images, generate_ear_images):
    video = [
        render_ear_image(["acute_otitis_media", "ventilation_tube"], 1, frame) for frame in range(10)
    ] * 20
    drift_monitor = create_monitor()
    assert send_images(drift_monitor, "north", video).status == "too little data"
    assert send_images(drift_monitor, "north", generate_ear_images() + video).status == "steady"


def test_label_rates_drift_independently(create_monitor, send_images, hospital_outputs, create_reference):
    def with_finding(outputs, column):
        return [
            replace(output, logits=np.where(np.arange(len(output.logits)) == column, 50, -50))
            for output in outputs
        ]

    drift_monitor = create_monitor(
        create_reference({"turkey": with_finding(hospital_outputs["turkey"][:70], 0)})
    )
    assert list(
        get_drifted_signals(
            send_images(drift_monitor, "turkey", with_finding(hospital_outputs["turkey"][70:], 1))
        )
    ) == ["label_rates"]


@pytest.mark.parametrize("sigma", [0, 2], ids=["exact", "private"])
@pytest.mark.parametrize(("own_site", "other_site"), [("chile", "turkey"), ("turkey", "chile")])
def test_the_other_hospital_drifts_within_thirty_images(
    create_monitor, send_images, hospital_outputs, create_reference, own_site, other_site, sigma
):
    drift_monitor = create_monitor(create_reference({own_site: hospital_outputs[own_site][:100]}, sigma))
    assert send_images(drift_monitor, own_site, hospital_outputs[own_site][100:]).status == "steady"
    assert "embedding" in get_drifted_signals(
        send_images(drift_monitor, own_site, hospital_outputs[other_site][:30])
    )


def test_a_caller_that_relays_both_hospitals_is_steady(
    create_monitor, send_images, hospital_outputs, create_reference
):
    drift_monitor = create_monitor(
        create_reference({site: ears[:100] for site, ears in hospital_outputs.items()})
    )
    mixed = [
        output
        for pair in zip(*(ears[100:] for ears in hospital_outputs.values()), strict=True)
        for output in pair
    ]
    report = send_images(drift_monitor, "gateway", mixed)
    assert (report.reference, report.status) == (ALL_SITES, "steady")


def test_an_accepted_camera_is_steady_on_every_replica_and_after_a_restart(
    create_monitor, send_images, generate_ear_images
):
    replicas, new_camera = (create_monitor(), create_monitor()), generate_ear_images(BLUE_CAMERA, 60)
    for traffic in (generate_ear_images(), new_camera[30:]):
        for replica in replicas:
            send_images(replica, "north", traffic)
    baseline = replicas[0].accept_baseline("north", "ana", "new camera")
    assert 20 <= baseline.profile.ears <= 30  # None of the old camera's.

    restarted = create_monitor()
    assert restarted.compute_reports()["north"].accepted.by == "ana"
    for drift_replica in (*replicas, restarted):
        report = send_images(drift_replica, "north", new_camera[:30])
        assert (report.reference, report.status) == (ACCEPTED_BASELINE_NAME, "steady")
    assert send_images(restarted, "north", generate_ear_images()).status == "drifted"

    send_images(replicas[0], "north", new_camera)
    assert replicas[0].reset_baseline("north")
    assert replicas[1].compute_reports()["north"].status == "drifted"


def test_a_baseline_needs_enough_ears_since_the_change(
    create_monitor, send_images, generate_ear_images, store
):
    drift_monitor = create_monitor()
    with pytest.raises(TooFewEarsError, match="no image"):
        drift_monitor.accept_baseline("north", "ana", "new camera")
    send_images(drift_monitor, "north", generate_ear_images(BLUE_CAMERA)[:8] * 3)
    with pytest.raises(TooFewEarsError, match="needs 12 different ears"):
        drift_monitor.accept_baseline("north", "ana", "new camera")
    assert not store.keys(BASELINES_PREFIX)


def test_another_encoder_keeps_a_baselines_pixel_signals_only(
    create_monitor, send_images, generate_ear_images, predictor
):
    drift_monitor, reference = create_monitor(), predictor.reference
    send_images(drift_monitor, "north", generate_ear_images(BLUE_CAMERA))
    drift_monitor.accept_baseline("north", "ana", "new camera")
    distant_profile = reference.sites["north"].replace(
        sketch=[-value for value in reference.sites["north"].sketch]
    )
    for centre, signals in ((reference.centre, []), (np.multiply(reference.centre, 1.01), ["embedding"])):
        drift_monitor.set_model(
            predictor.spec, reference.replace(centre=centre, sites={"north": distant_profile})
        )
        assert (
            list(get_drifted_signals(send_images(drift_monitor, "north", generate_ear_images(BLUE_CAMERA))))
            == signals
        )


def test_late_output_of_the_previous_model_is_ignored(create_monitor, predictor, run_inference, jpeg):
    drift_monitor = create_monitor()
    drift_monitor.observe_image("north", predictor.spec.replace(), run_inference(jpeg))
    assert drift_monitor.compute_reports() == {}


def test_baselines_stay_cached_when_the_store_fails_or_hangs(
    create_monitor, send_images, generate_ear_images, store, monkeypatch
):
    drift_monitor, release = create_monitor(), threading.Event()
    send_images(drift_monitor, "north", generate_ear_images(BLUE_CAMERA))
    drift_monitor.accept_baseline("north", "ana", "new camera")
    store.write(f"{BASELINES_PREFIX}/south.json", b"{")
    assert drift_monitor.compute_reports()["north"].status == "steady"
    assert "south.json is damaged" in drift_monitor.baseline_reader.last_error

    def raise_store_error(prefix):
        raise OtoflowError("it is down")

    for keys in (raise_store_error, lambda prefix: release.wait() and []):
        monkeypatch.setattr(store, "keys", keys)
        assert drift_monitor.compute_reports()["north"].status == "steady"
        assert "it is down" in drift_monitor.baseline_reader.last_error
    release.set()


def test_baseline_label_rates_do_not_apply_to_the_next_model(
    create_monitor, send_images, hospital_outputs, predictor
):
    drift_monitor, ears = create_monitor(), hospital_outputs["turkey"]
    send_images(drift_monitor, "turkey", ears)
    drift_monitor.accept_baseline("turkey", "ana", "a new site")
    assert "label_rates" in drift_monitor.compute_reports()["turkey"].signals

    promoted = predictor.spec.replace(dataset="a later one")
    drift_monitor.set_model(promoted, predictor.reference)
    for ear in ears:
        drift_monitor.observe_image("turkey", promoted, replace(ear, logits=-ear.logits))
    assert drift_monitor.compute_reports()["turkey"].status == "steady"
