"""Reads and updates one model's stored drift windows, which all replicas share."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from otoflow.errors import OtoflowError
from otoflow.monitoring.drift import SiteDrift
from otoflow.monitoring.stored_window import StoredWindow
from otoflow.monitoring.window import DriftWindow
from otoflow.storage.cached_reader import CachedDocumentReader, build_document_key
from otoflow.storage.store import Store, open_store

WINDOWS_PREFIX = "monitoring/windows"
RETENTION_SECONDS = 30 * 24 * 3600
"""The age of its latest ear at which another model's window is deleted."""


class WindowStore:
    """The stored windows of the model `model_id`, whose findings are `labels`."""

    def __init__(self, store: Store, model_id: str, labels: Sequence[str]) -> None:
        self._store = store
        self._prefix = f"{WINDOWS_PREFIX}/{model_id}"
        self._labels = labels
        self._stored_times: dict[str, set[float]] = {}
        """For each site, the `changed_at` of live ears that are or were in a block."""
        self.reader = CachedDocumentReader(store, self._prefix, StoredWindow)

    def get_cached_window(self, site: str) -> StoredWindow:
        """Return `site`'s window as `reader` last read it, or an empty one."""
        windows = (
            window for window in self.reader.cached_documents if window.site.casefold() == site.casefold()
        )
        return next(windows, None) or StoredWindow(site=site)

    def lock_windows(self) -> AbstractContextManager[object]:
        """Return a context manager that excludes other replicas' updates."""
        # A predictor's account may write below monitoring/, but not below the store's own locks/.
        return open_store(f"{self._store.uri}/monitoring").lock("windows")

    def update_window(
        self, site: str, live_window: DriftWindow, assess_site: Callable[[StoredWindow], SiteDrift]
    ) -> None:
        """Store the ears of `live_window` that no block has held, and any alert. Hold `lock_windows`."""
        key = build_document_key(self._prefix, site.casefold())
        stored_window = self._read_window(key) or StoredWindow(site=site)
        stored_times = {*self._stored_times.get(key, ()), *stored_window.list_ear_times()}
        unstored_ears = [ear for ear in live_window.ears if ear.changed_at not in stored_times]
        report = assess_site(stored_window)
        alert = report if report.status == "drifted" else None
        updated_window = stored_window.add_blocks(unstored_ears, self._labels).replace(alert=alert)
        if (updated_window.blocks, alert) != (stored_window.blocks, stored_window.alert):
            self._store.write(key, updated_window.to_json())
        stored_times.update(updated_window.list_ear_times())
        self._stored_times[key] = stored_times & {ear.changed_at for ear in live_window.ears}

    def delete_expired_windows(self) -> None:
        """Delete other models' windows that have no ear within RETENTION_SECONDS. Hold `lock_windows`."""
        for key in self._store.keys(WINDOWS_PREFIX):
            if key.startswith(f"{self._prefix}/") or not (window := self._read_window(key)):
                continue
            ear_times = window.list_ear_times()
            if ear_times and time.time() - max(ear_times) > RETENTION_SECONDS:
                self._store.delete(key)

    def _read_window(self, key: str) -> StoredWindow | None:
        """Return the window at `key`, or None if it is missing or invalid, so that it is written again."""
        try:
            data = self._store.read(key)
        except FileNotFoundError:
            return None
        try:
            return StoredWindow.from_json(data, key)
        except OtoflowError:
            return None
