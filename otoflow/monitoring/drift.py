"""Compares each site's recent ears with its reference profile, or with a baseline accepted later."""

from datetime import datetime
from typing import ClassVar, Literal

import numpy as np

from otoflow.model.reference_profile import DriftProfile, DriftReference
from otoflow.model.spec import ModelSpec
from otoflow.monitoring.drift_tests import (
    SignalShift,
    compute_distance_upper_bound,
    compute_embedding_shift,
    compute_quality_shifts,
    compute_rate_shift,
)
from otoflow.monitoring.window import MAX_EAR_COUNT, DriftWindow
from otoflow.serialization import ImmutableModel, VersionedDocument

MIN_IMAGE_COUNT = 20
MIN_EAR_COUNT = 4
WINDOW_SPANS = (6, 12, 25, 50, MAX_EAR_COUNT)
"""The numbers of latest ears tested. A short span detects a large shift early, a long one a small shift."""
MIN_RATE_EAR_COUNT = 50
"""The minimum ear count for comparing label rates, since a short run of one diagnosis is not drift."""

ALL_SITES = "all sites"
ACCEPTED_BASELINE_NAME = "accepted baseline"


class Acceptance(ImmutableModel):
    """Who accepted a baseline, why and when."""

    by: str
    reason: str
    at: datetime


class DriftBaseline(VersionedDocument):
    """A profile that an operator accepted in place of a site's reference."""

    FORMAT: ClassVar[str] = "otoflow.baseline"
    VERSION: ClassVar[int] = 1

    site: str
    profile: DriftProfile
    since: float
    """When its first ear was seen. Earlier ears come from the old camera, and every replica ignores them."""
    landmark: tuple[float, ...]
    """A sample of the embedding centre. A model with the same values can use the profile's sketch."""
    model: str
    """The fingerprint of the model whose findings the profile counts."""
    accepted: Acceptance


class Signal(ImmutableModel):
    """One signal's highest-scoring shift over all spans. A score above 1 is drift."""

    score: float
    detail: str
    """The direction in which a quality measure shifted, or the label whose rate did."""
    images: int
    ears: int

    @property
    def drifted(self) -> bool:
        return self.score > 1


class SiteDrift(ImmutableModel):
    """The drift report of one site."""

    status: Literal["too little data", "steady", "drifted"]
    images: int
    ears: int
    reference: str | None = None
    signals: dict[str, Signal]
    accepted: Acceptance | None = None


class DriftDetector:
    """Assesses the drift of one model's traffic. It keeps no state, and does no I/O."""

    def __init__(self, spec: ModelSpec, reference: DriftReference) -> None:
        self.feature_extractor = reference.create_feature_extractor(spec)
        self.model_fingerprint = spec.compute_fingerprint()
        self.landmark = reference.centre[:: max(1, len(reference.centre) // 16)]
        self._profiles_by_site = {
            site.casefold(): {site: profile} for site, profile in reference.sites.items()
        }
        self._trained_profiles = dict(reference.get_trained_sites())
        if len(self._trained_profiles) > 1:
            self._trained_profiles[ALL_SITES] = _pool_profiles(list(self._trained_profiles.values()))

    def assess_window(
        self, site: str, window: DriftWindow, baseline: DriftBaseline | None = None
    ) -> SiteDrift:
        """Return the drift report of `window`, against `baseline` or else the reference for `site`."""
        window = window.select_since(baseline.since) if baseline else window
        report = SiteDrift(
            status="too little data",
            images=window.image_count,
            ears=len(window.ears),
            signals={},
            accepted=baseline.accepted if baseline else None,
        )
        if not (baseline or self._get_candidate_profiles(site)):
            return report
        # An accepted baseline's own ears are in the window, and may be fewer images than a verdict needs.
        if len(window.ears) < MIN_EAR_COUNT or (window.image_count < MIN_IMAGE_COUNT and not baseline):
            return report
        signals: dict[str, Signal] = {}
        for span in sorted({min(span, len(window.ears)) for span in WINDOW_SPANS}):
            span_window = window.select_latest(span)
            if span_window.image_count < min(MIN_IMAGE_COUNT, window.image_count):
                continue
            name, shifts = self._compute_shifts(site, span_window, baseline)
            for signal, shift in shifts.items():
                if signal not in signals or shift.score > signals[signal].score:
                    signals[signal] = Signal(
                        score=shift.score, detail=shift.detail, images=span_window.image_count, ears=span
                    )
        drifted = any(signal.drifted for signal in signals.values())
        return report.replace(status="drifted" if drifted else "steady", reference=name, signals=signals)

    def select_since_change_point(
        self, site: str, window: DriftWindow, baseline: DriftBaseline | None
    ) -> DriftWindow:
        """Return the ears since the most likely change point, or all of them if nothing has drifted."""
        window = window.select_since(baseline.since) if baseline else window
        if self.assess_window(site, window, baseline).status != "drifted":
            return window
        _, embedding_profile, signal_profile = self._select_profiles(site, window, baseline)
        # A direction's variance is spread over about twenty axes; the factor 7 scales each to about 1.
        offsets = np.hstack(
            [
                7 * (window.features.sketch - embedding_profile.sketch),
                window.features.quality - signal_profile.quality,
            ]
        )
        suffix_sums = np.cumsum(offsets[::-1], 0)
        likelihoods = (suffix_sums**2).sum(1) / np.arange(1, len(offsets) + 1)
        return window.select_latest(int(likelihoods.argmax()) + 1)

    def _compute_shifts(
        self, site: str, window: DriftWindow, baseline: DriftBaseline | None
    ) -> tuple[str, dict[str, SignalShift]]:
        """Return the reference's name, and the shift of each signal."""
        name, embedding_profile, signal_profile = self._select_profiles(site, window, baseline)
        features = window.features
        shifts = {
            "embedding": compute_embedding_shift(features.sketch, embedding_profile),
            **compute_quality_shifts(features.quality, signal_profile),
        }
        # Another model has other thresholds, so the baseline's label rates do not apply to it.
        if len(window.ears) >= MIN_RATE_EAR_COUNT and (
            baseline is None or baseline.model == self.model_fingerprint
        ):
            shifts["label_rates"] = compute_rate_shift(
                features.findings, self.feature_extractor.spec.labels, signal_profile
            )
        return name, shifts

    def _get_candidate_profiles(self, site: str) -> dict[str, DriftProfile]:
        """Return the profiles that `site` may be compared with. A model of under ten groups has none."""
        return self._profiles_by_site.get(site.casefold(), self._trained_profiles)

    def _select_profiles(
        self, site: str, window: DriftWindow, baseline: DriftBaseline | None
    ) -> tuple[str, DriftProfile, DriftProfile]:
        """Return the reference's name, the profile for embeddings, and the profile for other signals."""
        candidates = self._get_candidate_profiles(site)
        if not candidates and baseline:
            candidates = {ACCEPTED_BASELINE_NAME: baseline.profile}
        name = min(
            candidates,
            key=lambda name: compute_distance_upper_bound(window.features.sketch, candidates[name]),
        )
        if baseline is None:
            return name, candidates[name], candidates[name]
        baseline_landmark = np.array(baseline.landmark)
        model_landmark = np.array(self.landmark)
        same_encoder = (
            baseline_landmark.shape == model_landmark.shape
            and np.abs(baseline_landmark - model_landmark).max() <= 1e-3 * np.abs(model_landmark).max()
        )
        embedding_profile = baseline.profile if same_encoder else candidates[name]
        return ACCEPTED_BASELINE_NAME, embedding_profile, baseline.profile


def _pool_profiles(profiles: list[DriftProfile]) -> DriftProfile:
    """Return an equal mixture of `profiles`, for a caller that relays several hospitals' images."""
    profile_count = len(profiles)
    return DriftProfile(
        ears=profile_count**2 / sum(1 / profile.ears for profile in profiles),
        noise=sum(profile.noise**2 for profile in profiles) ** 0.5 / profile_count,
        sketch=np.mean([profile.sketch for profile in profiles], 0).tolist(),
        quality=np.mean([profile.quality for profile in profiles], 0).tolist(),
        findings={
            label: sum(profile.findings[label] for profile in profiles) / profile_count
            for label in profiles[0].findings
        },
    )
