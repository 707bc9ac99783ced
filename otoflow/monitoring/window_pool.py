"""Keeps every replica's in-memory drift windows equal to those of one server with all the traffic.

Sums cannot do this: they hide that two replicas saw the same ear, and a replica could publish none until
it had a whole block. So replicas send each other their ears over a `ReplicaChannel`.
"""

import math
import threading
import time
from collections.abc import Iterable
from typing import ClassVar, Self

from otoflow.model.packed_array import PackedArray
from otoflow.model.summary_features import DriftFeatures
from otoflow.monitoring.replica_channel import ReplicaChannel
from otoflow.monitoring.window import DriftWindow, FrameCounterId, ObservedEar, RecentEarBuffer
from otoflow.serialization import ImmutableModel, VersionedDocument


class _SiteEars(ImmutableModel):
    """A non-empty `DriftWindow` in columns."""

    features: tuple[PackedArray, ...]
    frame_counts: tuple[tuple[tuple[FrameCounterId, int], ...], ...]
    times: tuple[tuple[float, float], ...]

    @classmethod
    def from_window(cls, window: DriftWindow) -> Self:
        return cls(
            features=[PackedArray.from_array(column) for column in vars(window.features).values()],
            frame_counts=[tuple(ear.frame_counts.items()) for ear in window.ears],
            times=[(ear.last_seen_at, ear.changed_at) for ear in window.ears],
        )

    def unpack_ears(self) -> list[ObservedEar]:
        rows = zip(*(column.to_array().astype(float) for column in self.features), strict=True)
        return [
            ObservedEar(DriftFeatures(*row), dict(frame_counts), *times)
            for row, frame_counts, times in zip(rows, self.frame_counts, self.times, strict=True)
        ]


class _WindowUpdate(VersionedDocument):
    FORMAT: ClassVar[str] = "otoflow.drift-update"
    VERSION: ClassVar[int] = 1

    sites: dict[str, _SiteEars]


class WindowPool:
    """Each site's latest ears, from all replicas. Site names ignore letter case.

    It is thread-safe, but only one thread at a time may call `exchange_ears`, the only method with I/O.
    """

    def __init__(self, channel: ReplicaChannel, same_ear_cosine: float) -> None:
        self._channel = channel
        self._same_ear_cosine = same_ear_cosine
        self._buffers: dict[str, RecentEarBuffer] = {}
        self._site_names: dict[str, str] = {}
        self._changed_sites: set[str] = set()
        self._sent_times: dict[str, float] = {}
        """For each peer, the time before which it has been sent all of this replica's frames."""
        self._last_frame_time = -math.inf
        self._lock = threading.Lock()

    def add_frame(self, site: str, features: DriftFeatures) -> None:
        with self._lock:
            # Times identify ears, so they must differ even if the clock is coarse or is set back.
            self._last_frame_time = max(time.time(), self._last_frame_time + 1e-6)
            self._open_buffer(site).add_frame(features, self._last_frame_time)
            self._site_names[site.casefold()] = site

    def get_window(self, site: str) -> DriftWindow:
        with self._lock:
            buffer = self._buffers.get(site.casefold())
            return buffer.get_window() if buffer else DriftWindow()

    def list_sites(self) -> list[str]:
        with self._lock:
            return list(self._site_names.values())

    def mark_changed(self, sites: Iterable[str]) -> None:
        with self._lock:
            self._changed_sites.update(map(str.casefold, sites))

    def pop_changed_sites(self) -> list[str]:
        """Return the sites that have changed since the previous call."""
        with self._lock:
            sites, self._changed_sites = self._changed_sites, set()
            return [self._site_names.get(site, site) for site in sites]

    def exchange_ears(self) -> None:
        """Merge the ears that peers have sent. Send peers this replica's new frames, and a new peer all."""
        peer_ids, messages = self._channel.poll_store()
        for message in messages:
            for site, site_ears in _WindowUpdate.from_json(message, "a replica's message").sites.items():
                for ear in site_ears.unpack_ears():
                    with self._lock:
                        self._open_buffer(site).merge_ear(ear)

        last_frame_time = self._last_frame_time
        self._sent_times = {
            peer_id: self._sent_times[peer_id] for peer_id in peer_ids & set(self._sent_times)
        }
        updates: dict[float | None, bytes | None] = {}
        for peer_id in peer_ids:
            sent_time = self._sent_times.get(peer_id)
            if sent_time == last_frame_time:
                continue
            if sent_time not in updates:
                updates[sent_time] = self._serialize_update(sent_time)
            if update := updates[sent_time]:
                self._channel.send_message(peer_id, update)
            self._sent_times[peer_id] = last_frame_time

    def _serialize_update(self, sent_time: float | None) -> bytes | None:
        """Return a message of this replica's ears seen after `sent_time`, or of all ears if that is None."""
        sites = {}
        for site in self.list_sites():
            ears = tuple(
                ear
                for ear in self.get_window(site).ears
                if sent_time is None or (ear.last_seen_at > sent_time and self._has_own_frames(ear))
            )
            if ears:
                sites[site] = _SiteEars.from_window(DriftWindow(ears))
        return _WindowUpdate(sites=sites).to_json() if sites else None

    def _has_own_frames(self, ear: ObservedEar) -> bool:
        return any(counter_id.replica_id == self._channel.replica_id for counter_id in ear.frame_counts)

    def _open_buffer(self, site: str) -> RecentEarBuffer:
        """Return `site`'s buffer for a change, creating it if needed. The caller holds the lock."""
        key = site.casefold()
        if key not in self._buffers:
            self._buffers[key] = RecentEarBuffer(self._same_ear_cosine, self._channel.replica_id)
            self._site_names[key] = site
        self._changed_sites.add(key)
        return self._buffers[key]
