"""The server's Prometheus metrics. Every label has bounded cardinality, and no value comes from an image."""

import threading
from collections.abc import Collection
from contextlib import AbstractContextManager
from functools import cache
from itertools import chain

from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from otoflow.model.inference_output import InferenceOutput
from otoflow.model.input_filter import ReviewReason
from otoflow.model.predictor import Prediction, Predictor
from otoflow.monitoring.drift_monitor import DriftMonitor
from otoflow.storage.store import Store
from otoflow_serving.collectors import DriftCollector, FederationCollector

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4

MAX_SITES = 100
OTHER_SITES = "(other)"
ERROR_KINDS = (
    "bad_image",
    "bad_request",
    "too_large",
    "unauthorised",
    "overloaded",
    "model_load",
    "internal",
)

_LATENCY_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_FEEDBACK_OUTCOMES = {(True, True): "confirmed", (True, False): "removed", (False, True): "added"}
"""Keyed by (the model predicted the label, the clinician confirmed it)."""

disable_created_metrics()


class ServerMetrics:
    """The Prometheus registry and the drift monitor of one server. It is thread-safe."""

    def __init__(self, store: Store) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        self.drift_monitor = DriftMonitor(store)
        ProcessCollector(registry=registry)
        registry.register(DriftCollector(self.drift_monitor))
        registry.register(FederationCollector(store))

        def create_counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(name, description, labels, "otoflow", registry=registry)

        def create_histogram(name: str, description: str, label: str) -> Histogram:
            return Histogram(
                name, description, [label], "otoflow", registry=registry, buckets=_LATENCY_BUCKETS
            )

        self._requests = create_counter(
            "requests", "Requests, by HTTP status or its equivalent.", "site", "protocol", "code"
        )
        self._errors = create_counter(
            "errors", "Refused requests, unreadable images and failed loads.", "kind"
        )
        self._images = create_counter("images", "Images that were answered.", "site")
        self._findings = create_counter("findings", "Images with each finding.", "site", "label")
        self._reviews = create_counter("reviews", "Images flagged for review.", "site", "reason")
        self._feedback = create_counter("feedback", "Answers checked by a clinician.", "site", "verdict")
        self._corrections = create_counter(
            "feedback_labels", "What clinicians did with each label.", "label", "outcome"
        )
        self._request_seconds = create_histogram(
            "request_seconds", "From a request's start to its end.", "protocol"
        )
        self._get_stage_histogram = cache(
            create_histogram("stage_seconds", "One image's time in each stage.", "stage").labels
        )
        self._model_info = Gauge(
            "otoflow_model_info",
            "The model being served.",
            ["version", "synthetic", "private"],
            registry=registry,
        )
        for kind in ERROR_KINDS:
            self._errors.labels(kind)
        self._predictor: Predictor | None = None
        self._known_sites: Collection[str] = ()
        self._sites: set[str] = set()
        self._lock = threading.Lock()

    def set_served_model(self, version: str, predictor: Predictor) -> None:
        """Export `version` as the served model, and restart drift monitoring with its reference."""
        spec = predictor.spec
        self.drift_monitor.set_model(spec, predictor.reference)
        self._model_info.clear()
        self._model_info.labels(
            version, str(spec.synthetic).lower(), str(spec.privacy is not None).lower()
        ).set(1)
        with self._lock:
            self._predictor = predictor
            reference_sites = predictor.reference.sites if predictor.reference else ()
            known_sites = {site.casefold(): site for site in (*predictor.adapted_sites, *reference_sites)}
            self._known_sites = known_sites.keys()
            for site in {*self._sites, *known_sites.values()}:
                self._initialize_series(site)
        adapted_labels = chain.from_iterable(map(self._get_labels, predictor.adapted_sites))
        for label in {*spec.labels, *adapted_labels}:
            for outcome in _FEEDBACK_OUTCOMES.values():
                self._corrections.labels(label, outcome)

    def record_prediction(
        self, site: str, predictor: Predictor, inference_output: InferenceOutput, prediction: Prediction
    ) -> None:
        """Count one image's findings and review reason, and add it to `site`'s drift window."""
        site = self._get_site_label(site)
        self._images.labels(site).inc()
        for label in prediction.labels:
            self._findings.labels(site, label).inc()
        if prediction.review_reason:
            self._reviews.labels(site, ReviewReason(prediction.review_reason).name.lower()).inc()
        if site != OTHER_SITES:
            self.drift_monitor.observe_image(site, predictor.spec, inference_output)

    def record_request(self, site: str, protocol: str, status: int, seconds: float) -> None:
        self._requests.labels(self._get_site_label(site), protocol, status).inc()
        self._request_seconds.labels(protocol).observe(seconds)

    def record_error(self, kind: str) -> None:
        self._errors.labels(kind).inc()

    def record_stage_time(self, name: str, seconds: float) -> None:
        self._get_stage_histogram(name).observe(seconds)

    def time_stage(self, name: str) -> AbstractContextManager[object]:
        """Return a context manager that records its duration under the stage `name`."""
        return self._get_stage_histogram(name).time()

    def record_feedback(self, site: str, predicted: Collection[str], confirmed: Collection[str]) -> None:
        """Count one feedback. A confirmed label that the model does not assess is not a disagreement."""
        predicted = set(predicted)
        confirmed = set(confirmed) & {*self._get_labels(site), *predicted}
        verdict = "agreed" if predicted == confirmed else "corrected"
        self._feedback.labels(self._get_site_label(site), verdict).inc()
        for label in predicted | confirmed:
            self._corrections.labels(label, _FEEDBACK_OUTCOMES[label in predicted, label in confirmed]).inc()

    def render_exposition(self) -> bytes:
        """Return the scrape body. It reads the store and computes drift, so call it off the event loop."""
        return generate_latest(self.registry)

    def _get_labels(self, site: str) -> Collection[str]:
        return self._predictor.get_spec(site).labels if self._predictor else ()

    def _get_site_label(self, site: str) -> str:
        """Return `site`, or OTHER_SITES once MAX_SITES is reached and the model does not know `site`."""
        if site in self._sites:
            return site
        with self._lock:
            if len(self._sites) >= MAX_SITES and site.casefold() not in self._known_sites:
                site = OTHER_SITES
            if site not in self._sites:
                self._sites.add(site)
                self._initialize_series(site)
        return site

    def _initialize_series(self, site: str) -> None:
        """Create `site`'s series at 0, since Prometheus sees no increase in a series' first sample."""
        self._images.labels(site)
        for label in self._get_labels(site):
            self._findings.labels(site, label)
        for reason in ReviewReason:
            self._reviews.labels(site, reason.name.lower())
        for verdict in ("agreed", "corrected"):
            self._feedback.labels(site, verdict)
