"""Metrics computed at scrape time: drift, and the federation status that the coordinator stores."""

import math
from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from otoflow.monitoring.drift_monitor import DriftMonitor
from otoflow.monitoring.federation_status import (
    BUDGETS_PREFIX,
    RUNS_PREFIX,
    RunProgress,
    RunState,
    SiteBudget,
)
from otoflow.storage.cached_reader import CachedDocumentReader
from otoflow.storage.store import Store


def _create_gauge(name: str, description: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"otoflow_{name}", description, labels=labels)


class DriftCollector(Collector):
    """Exports each site's drift report."""

    def __init__(self, drift_monitor: DriftMonitor) -> None:
        self._drift_monitor = drift_monitor

    def collect(self) -> Iterator[GaugeMetricFamily]:
        score = _create_gauge(
            "drift_score", "A shift's size over its limit; above 1 is drift.", "site", "signal"
        )
        detected = _create_gauge("drift_detected", "1 while the signal has drifted.", "site", "signal")
        image_count = _create_gauge("drift_sample_images", "Images behind the score.", "site", "signal")
        ear_count = _create_gauge("drift_sample_ears", "Different ears behind the score.", "site", "signal")
        enough_data = _create_gauge(
            "drift_enough_data", "0 while the site has sent too little for a verdict.", "site"
        )
        window_ear_count = _create_gauge(
            "drift_window_ears", "Different ears among the site's recent images.", "site"
        )
        reference = _create_gauge(
            "drift_reference_info", "What the site is compared with.", "site", "reference"
        )
        for site, report in self._drift_monitor.compute_reports().items():
            enough_data.add_metric([site], report.status != "too little data")
            window_ear_count.add_metric([site], report.ears)
            if report.reference:
                reference.add_metric([site, report.reference], 1)
            for name, signal in report.signals.items():
                score.add_metric([site, name], signal.score)
                detected.add_metric([site, name], signal.drifted)
                image_count.add_metric([site, name], signal.images)
                ear_count.add_metric([site, name], signal.ears)
        readable = _create_gauge("drift_baselines_readable", "0 while accepted baselines cannot be read.")
        readable.add_metric([], self._drift_monitor.baseline_reader.last_error is None)
        pooled = _create_gauge("drift_windows_pooled", "0 while windows cannot be exchanged or stored.")
        pooled.add_metric([], self._drift_monitor.is_pooled())
        yield from (
            score,
            detected,
            image_count,
            ear_count,
            enough_data,
            window_ear_count,
            reference,
            readable,
            pooled,
        )


class FederationCollector(Collector):
    """Exports privacy budgets and the progress of federated runs."""

    def __init__(self, store: Store) -> None:
        self._budget_reader = CachedDocumentReader(store, BUDGETS_PREFIX, SiteBudget)
        self._run_reader = CachedDocumentReader(store, RUNS_PREFIX, RunProgress)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield from self._collect_privacy_metrics()
        yield from self._collect_round_metrics()
        readable = _create_gauge(
            "federation_status_readable", "0 while the coordinator's status cannot be read."
        )
        readable.add_metric([], not (self._budget_reader.last_error or self._run_reader.last_error))
        yield readable

    def _collect_privacy_metrics(self) -> Iterator[GaugeMetricFamily]:
        spent = _create_gauge(
            "privacy_epsilon_spent", "The site's lifetime epsilon; +Inf without privacy.", "site"
        )
        budget = _create_gauge(
            "privacy_epsilon_budget", "The maximum epsilon that the site's policy allows.", "site"
        )
        for site_budget in self._budget_reader.read():
            spent.add_metric(
                [site_budget.site],
                math.inf if site_budget.epsilon_spent is None else site_budget.epsilon_spent,
            )
            budget.add_metric(
                [site_budget.site],
                math.inf if site_budget.epsilon_budget is None else site_budget.epsilon_budget,
            )
        yield from (spent, budget)

    def _collect_round_metrics(self) -> Iterator[GaugeMetricFamily]:
        completed = _create_gauge("federation_round", "Rounds that the run has finished.", "run")
        planned = _create_gauge("federation_rounds_planned", "Rounds planned for the run.", "run")
        state = _create_gauge("federation_state", "1 for the state that the run is in.", "run", "state")
        updated = _create_gauge(
            "federation_updated_timestamp_seconds", "When the run last progressed.", "run"
        )
        last_round = _create_gauge(
            "federation_site_round", "The latest round that the site answered.", "run", "site"
        )
        absent = _create_gauge(
            "federation_site_absent", "1 if the site missed the last round.", "run", "site"
        )
        for progress in self._run_reader.read():
            completed.add_metric([progress.run], progress.round)
            planned.add_metric([progress.run], progress.rounds)
            updated.add_metric([progress.run], progress.updated)
            for state_name in get_args(RunState):
                state.add_metric([progress.run, state_name], progress.state == state_name)
            for site, round_number in progress.last_round.items():
                last_round.add_metric([progress.run, site], round_number)
                absent.add_metric([progress.run, site], site in progress.absent)
        yield from (completed, planned, state, updated, last_round, absent)
