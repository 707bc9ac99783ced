"""A server's drift state: windows that are pooled across replicas and stored, and accepted baselines."""

import itertools
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from urllib.parse import unquote

from otoflow.errors import OtoflowError
from otoflow.model.inference_output import InferenceOutput
from otoflow.model.reference_profile import DriftReference
from otoflow.model.spec import ModelSpec
from otoflow.monitoring.drift import Acceptance, DriftBaseline, DriftDetector, SiteDrift
from otoflow.monitoring.replica_channel import ReplicaChannel
from otoflow.monitoring.stored_window import StoredWindow, compute_masked_mean_sketch
from otoflow.monitoring.window import DriftWindow, get_same_ear_cosine
from otoflow.monitoring.window_pool import WindowPool
from otoflow.monitoring.window_store import WindowStore
from otoflow.serialization import compute_sha256
from otoflow.storage.background_task import BackgroundTask
from otoflow.storage.cached_reader import CachedDocumentReader, build_document_key
from otoflow.storage.store import Store

BASELINES_PREFIX = "monitoring/baselines"
MIN_BASELINE_EAR_COUNT = 12
STATUS_MAX_AGE_SECONDS = 2.0
STATUS_MAX_AGE_IMAGES = 10
"""`DriftMonitor.is_drifted` assesses a site again after this many seconds or images, whichever is first."""
SYNC_INTERVAL_SECONDS = 1.0
RELOAD_SYNC_COUNT = 10
"""Stored windows are read on every tenth synchronization, since they matter only after a restart."""
REPORT_TIMEOUT_SECONDS = 2.0
STORE_TIMEOUT_SECONDS = 5.0
CLEANUP_INTERVAL_SECONDS = 24 * 3600


class TooFewEarsError(OtoflowError):
    """A site has not sent enough distinct ears for a baseline."""


@dataclass
class _CachedStatus:
    drifted: bool
    expires_at: float
    image_count: int = 0
    """Images observed since the assessment."""

    def is_fresh(self) -> bool:
        return self.image_count < STATUS_MAX_AGE_IMAGES and time.monotonic() < self.expires_at


class _ModelState:
    """The windows of one model, and the tasks that share and store them."""

    def __init__(
        self,
        store: Store,
        spec: ModelSpec,
        reference: DriftReference,
        baseline_reader: CachedDocumentReader[DriftBaseline],
    ) -> None:
        self.detector = DriftDetector(spec, reference)
        self._baseline_reader = baseline_reader
        self._next_cleanup_time = time.monotonic()
        model_id = compute_sha256(f"{self.detector.model_fingerprint} {self.detector.landmark}".encode())[:16]
        channel = ReplicaChannel(store, model_id)
        self.pool = WindowPool(channel, get_same_ear_cosine(spec))
        self.window_store = WindowStore(store, model_id, spec.labels)
        # Separate tasks, so that waiting for the windows' lock does not delay the exchange.
        self.exchange_task = BackgroundTask(self.pool.exchange_ears, "drift is not shared between replicas")
        self.save_task = BackgroundTask(self._save_windows, "drift windows are not stored")
        self.close_task = BackgroundTask(channel.close, "this replica's heartbeat was not deleted")

    def get_window(self, site: str) -> DriftWindow:
        """Return `site`'s stored ears, followed by those that running replicas have seen."""
        return self.window_store.get_cached_window(site).extend_window(self.pool.get_window(site))

    def assess_site(self, site: str, stored_window: StoredWindow | None = None) -> SiteDrift:
        """Return `site`'s report, with no I/O. `stored_window` replaces the cached one."""
        stored_window = stored_window or self.window_store.get_cached_window(site)
        live_window = self.pool.get_window(site)
        baseline = _find_baseline(self._baseline_reader.cached_documents, site)
        report = self.detector.assess_window(site, stored_window.extend_window(live_window), baseline)
        return stored_window.apply_alert(report, live_window)

    def _save_windows(self) -> None:
        sites = self.pool.pop_changed_sites()
        if not sites:
            return
        try:
            # An alert that was assessed against an outdated baseline would replace a valid one.
            self._baseline_reader.read(STORE_TIMEOUT_SECONDS)
            with self.window_store.lock_windows():
                for site in sites:
                    live_window = self.pool.get_window(site)
                    self.window_store.update_window(site, live_window, partial(self.assess_site, site))
                if time.monotonic() >= self._next_cleanup_time:
                    self.window_store.delete_expired_windows()
                    self._next_cleanup_time = time.monotonic() + CLEANUP_INTERVAL_SECONDS
        except OtoflowError, OSError:
            self.pool.mark_changed(sites)
            raise


class DriftMonitor:
    """A replica's thread-safe drift state. `observe_image` and `is_drifted` never wait for the store."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.baseline_reader = CachedDocumentReader(store, BASELINES_PREFIX, DriftBaseline)
        self._state: _ModelState | None = None
        self._statuses: dict[str, _CachedStatus] = {}
        self._stop_event = threading.Event()

    def set_model(self, spec: ModelSpec, reference: DriftReference | None) -> None:
        """Switch to a model and to its own windows, since its embeddings and findings differ."""
        self._state = _ModelState(self._store, spec, reference, self.baseline_reader) if reference else None
        self._statuses = {}

    def start(self) -> None:
        """Synchronize with the store on a background thread, until `stop`."""
        threading.Thread(target=self._synchronize_periodically, daemon=True).start()

    def stop(self) -> None:
        """Send the last ears to the other replicas and store the windows, within STORE_TIMEOUT_SECONDS."""
        self._stop_event.set()
        deadline = time.monotonic() + STORE_TIMEOUT_SECONDS
        self.synchronize_windows(STORE_TIMEOUT_SECONDS)
        if state := self._state:
            _run_tasks([state.close_task], deadline)

    def synchronize_windows(self, timeout: float) -> None:
        """Exchange ears, read the store and save the windows. Wait at most `timeout` seconds for that."""
        if state := self._state:
            deadline = time.monotonic() + timeout
            readers = (self.baseline_reader, state.window_store.reader)
            _run_tasks([state.exchange_task, *(reader.refresh_task for reader in readers)], deadline)
            _run_tasks([state.save_task], deadline)

    def is_pooled(self) -> bool:
        """Return whether the latest exchange of ears, and read and save of the windows, all succeeded."""
        state = self._state
        tasks = (
            (state.exchange_task, state.window_store.reader.refresh_task, state.save_task) if state else ()
        )
        return not any(task.last_error for task in tasks)

    def observe_image(self, site: str, spec: ModelSpec, inference_output: InferenceOutput) -> None:
        """Add one image to `site`'s window, unless `spec` is no longer the monitored model's."""
        state = self._state
        if state is None or state.detector.feature_extractor.spec is not spec:
            return
        state.pool.add_frame(site, state.detector.feature_extractor.extract_drift_features(inference_output))
        if status := self._statuses.get(site):
            status.image_count += 1

    def is_drifted(self, site: str) -> bool:
        """Return whether `site` has drifted, from a cached assessment."""
        state = self._state
        statuses = self._statuses
        status = statuses.get(site)
        if status and status.is_fresh():
            return status.drifted
        report = state.assess_site(site) if state else None
        if not (report and report.images):
            return False
        drifted = report.status == "drifted"
        statuses[site] = _CachedStatus(drifted, time.monotonic() + STATUS_MAX_AGE_SECONDS)
        return drifted

    def compute_reports(self) -> dict[str, SiteDrift]:
        """Return the drift report of each site that has sent images to any replica or has a baseline."""
        state = self._state
        if state is None:
            return {}
        self.synchronize_windows(REPORT_TIMEOUT_SECONDS)
        self._statuses = {}  # So that no answer after this report contradicts it.
        names = [
            *(baseline.site.casefold() for baseline in self.baseline_reader.cached_documents),
            *(window.site for window in state.window_store.reader.cached_documents),
            *state.pool.list_sites(),
        ]
        sites = {name.casefold(): name for name in names}.values()
        return {site: state.assess_site(site) for site in sorted(sites)}

    def accept_baseline(self, site: str, accepted_by: str, reason: str) -> DriftBaseline:
        """Store and return a baseline of `site`'s ears since its last change point, from all replicas.

        Raises:
            TooFewEarsError: There are fewer than MIN_BASELINE_EAR_COUNT such ears.
        """
        state = self._state
        self.synchronize_windows(STORE_TIMEOUT_SECONDS)
        window = state.get_window(site) if state else DriftWindow()
        if not (state and window.ears):
            raise TooFewEarsError(f'no image has arrived from a site named "{site}" under the current model')
        previous_baseline = _find_baseline(self.baseline_reader.cached_documents, site)
        window = state.detector.select_since_change_point(site, window, previous_baseline)
        if len(window.ears) < MIN_BASELINE_EAR_COUNT:
            raise TooFewEarsError(
                f"a baseline needs {MIN_BASELINE_EAR_COUNT} different ears, and {site} has sent "
                f"{len(window.ears)} since its images changed; accept it once more have arrived"
            )
        profile = window.compute_profile(state.detector.feature_extractor.spec.labels)
        baseline = DriftBaseline(
            site=site,
            profile=profile.replace(sketch=compute_masked_mean_sketch(window).tolist()),
            since=window.ears[0].last_seen_at,
            landmark=state.detector.landmark,
            model=state.detector.model_fingerprint,
            accepted=Acceptance(by=accepted_by, reason=reason, at=datetime.now(UTC)),
        )
        key = build_document_key(BASELINES_PREFIX, site)
        self._store.write(key, baseline.to_json())
        for stale_key in self._find_baseline_keys(site) - {key}:
            self._store.delete(stale_key)
        state.pool.mark_changed([site])
        return baseline

    def reset_baseline(self, site: str) -> bool:
        """Delete `site`'s baseline, so that the model's reference applies. Return whether it had one."""
        keys = self._find_baseline_keys(site)
        for key in keys:
            self._store.delete(key)
        if keys and (state := self._state):
            state.pool.mark_changed([site])
        return bool(keys)

    def _find_baseline_keys(self, site: str) -> set[str]:
        """Return the store keys of `site`'s baselines, in any letter case."""
        expected = f"{BASELINES_PREFIX}/{site}.json".casefold()
        return {key for key in self._store.keys(BASELINES_PREFIX) if unquote(key).casefold() == expected}

    def _synchronize_periodically(self) -> None:
        for sync_index in itertools.count():
            if state := self._state:
                tasks = [state.exchange_task, self.baseline_reader.refresh_task]
                if sync_index % RELOAD_SYNC_COUNT == 0:
                    tasks.append(state.window_store.reader.refresh_task)
                _run_tasks(tasks, time.monotonic() + SYNC_INTERVAL_SECONDS)
                state.save_task.request_call()
            if self._stop_event.wait(SYNC_INTERVAL_SECONDS):
                return


def _run_tasks(tasks: Sequence[BackgroundTask], deadline: float) -> None:
    """Run `tasks` concurrently, and wait for them until `time.monotonic()` reaches `deadline`."""
    for finished in [task.request_call() for task in tasks]:
        finished.wait(max(0, deadline - time.monotonic()))


def _find_baseline(baselines: Sequence[DriftBaseline], site: str) -> DriftBaseline | None:
    """Return `site`'s latest baseline, in any letter case."""
    matches = (baseline for baseline in baselines if baseline.site.casefold() == site.casefold())
    return max(matches, key=lambda baseline: baseline.accepted.at, default=None)
