"""The coordinator's NVFlare transport, which tolerates a crash of any site or of the server.

NVFlare never readmits a restarted site to a job, and loses its jobs when the server crashes. A site without a
running job therefore gets a new one, alongside the other sites' job, and is sent the same request again. Its
ledger makes the retry idempotent: a step that it has already answered is answered with the same bytes.
"""

import logging
import tempfile
import time
from base64 import b64decode, b64encode
from collections.abc import Collection, Iterable, Mapping
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from io import StringIO
from pathlib import Path
from typing import Any, Self

from nvflare.apis.fl_exception import FLCommunicationError
from nvflare.fuel.flare_api import api_spec
from nvflare.fuel.flare_api.flare_api import Session, new_secure_session

from otoflow import progress
from otoflow.errors import OtoflowError
from otoflow.flare.certificates import Kit
from otoflow.flare.job import CHUNK_BYTES, COMMAND_TOPIC, MAX_MESSAGE_BYTES, write_job
from otoflow.flare.lifetime import OWNER_FILE
from otoflow.flare.relay import IDLE_TIMEOUT_SECONDS, SiteState
from otoflow.flare.workspace import write_admin_workspace

log = logging.getLogger(__name__)

_COMMAND_TIMEOUT_SECONDS = 10.0
_CONNECTION_ERRORS = (
    api_spec.NoConnection,
    api_spec.SessionClosed,
    api_spec.AuthenticationError,
    api_spec.InternalError,
    api_spec.NoReply,
    FLCommunicationError,
)
_UNRESPONSIVE_JOB_ERRORS = (api_spec.JobNotRunning, api_spec.InternalError, api_spec.NoReply)


def open_session(kit: Kit, directory: Path) -> Session:
    """Return an admin session with the server. NVFlare's workspace is written to `directory`."""
    write_admin_workspace(kit, directory)
    with redirect_stdout(StringIO()):
        return new_secure_session(
            kit.name,
            str(directory),
            timeout=_COMMAND_TIMEOUT_SECONDS,
            command_timeout=_COMMAND_TIMEOUT_SECONDS,
            auto_login_max_tries=1,
        )


@dataclass
class _Exchange:
    requests: Mapping[str, bytes]
    deadline: float
    job_ids: dict[str, str] = field(default_factory=dict)
    """The job through which each site was sent its request."""
    replies: dict[str, bytes] = field(default_factory=dict)
    failed_sites: set[str] = field(default_factory=set)

    def get_pending_sites(self) -> set[str]:
        return self.requests.keys() - self.replies.keys() - self.failed_sites


class FlareTransport:
    """Sends requests to sites through a running server, authenticated by an admin kit.

    An exchange waits for a missing site until its timeout. With a `quorum`, it returns once that many
    sites
    have replied and every other site has been missing for `grace` seconds.
    """

    def __init__(self, kit: Kit, quorum: int | None = None, grace_seconds: float = 60.0) -> None:
        self._kit = kit
        self._quorum = quorum
        self._grace_seconds = grace_seconds
        # The workspace holds a copy of the private key, which must be deleted with a local federation's kits.
        parent_directory = kit.directory if (kit.directory / OWNER_FILE).exists() else None
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="otoflow-admin-", dir=parent_directory)
        self._session: Session | None = None
        self._job_ids: dict[str, str] = {}
        self._last_response_times: dict[str, float] = {}
        self._missing_since: dict[str, float] = {}
        self._connected_sites: set[str] = set()
        self._lost_sites: set[str] = set()
        self._stale_heartbeats: dict[str, float | None] = {}
        self._deploy_error = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(*_CONNECTION_ERRORS):
            self._drop_sites(set(self._job_ids))
        self._close_session()
        self._temporary_directory.cleanup()

    def connect(self, sites: Collection[str], timeout: float, min_site_count: int | None = None) -> None:
        """Start a job at `sites` in advance of the first exchange.

        Raise unless all are connected within `timeout` seconds. If `min_site_count` is given, that many sites
        suffice after the grace period.
        """
        self._wait_for_server()
        start_time = time.monotonic()
        has_reported_wait = False
        registered_sites: set[str] = set()
        while True:
            elapsed_seconds = time.monotonic() - start_time
            required_count = (
                min_site_count
                if min_site_count and elapsed_seconds > min(self._grace_seconds, timeout)
                else len(sites)
            )
            if len(self._connected_sites & set(sites)) >= required_count:
                return
            available_sites = (
                self._connected_sites if len(registered_sites) >= required_count else registered_sites
            )
            missing_names = ", ".join(sorted(set(sites) - available_sites))
            if elapsed_seconds > timeout:
                raise OtoflowError(
                    f"after {timeout:g} s the server at {self._kit.address} still has no line to "
                    f"{missing_names}{self._deploy_error}; check the names, and that those sites are running"
                )
            if (
                elapsed_seconds > _COMMAND_TIMEOUT_SECONDS
                and len(registered_sites) < required_count
                and not has_reported_wait
            ):
                progress.report_progress(f"Waiting for {missing_names}", 0, 1)
                has_reported_wait = True
            try:
                if (
                    len(registered_sites) < required_count
                ):  # One shared job is cheaper than one job for each site.
                    registered_sites = self._find_live_sites(set(sites))
                else:
                    self._advance_sites(sites, _Exchange({}, 0))
            except _CONNECTION_ERRORS:
                self._close_session()
            time.sleep(0.1)

    def _wait_for_server(self) -> None:
        """Retry the handshake while the server may be restarting, then raise the handshake's error."""
        for _ in range(15):
            with suppress(OtoflowError):
                self._kit.perform_handshake(timeout=2)
                return
            time.sleep(1)
        self._kit.perform_handshake()

    def exchange_messages(self, requests: Mapping[str, bytes], timeout: float) -> Mapping[str, bytes]:
        """Return each site's reply to its request. A site with no reply within `timeout` is omitted."""
        if (size := max(map(len, requests.values()), default=0)) > MAX_MESSAGE_BYTES:
            raise OtoflowError(
                f"a request of {size >> 20} MiB is over the limit of {MAX_MESSAGE_BYTES >> 20} MiB; "
                "train a smaller network, or only its head"
            )
        exchange = _Exchange(requests, time.monotonic() + timeout)
        while exchange.get_pending_sites() and time.monotonic() < exchange.deadline:
            reply_count = len(exchange.replies)
            try:
                self._advance_sites(exchange.get_pending_sites(), exchange)
            except _CONNECTION_ERRORS as error:
                log.warning("lost the server (%s); reconnecting", error)
                self._close_session()
                time.sleep(1)
            if reply_count == len(exchange.replies):
                # Polling takes CPU time from the sites, so the interval grows with the elapsed time.
                elapsed_seconds = time.monotonic() - exchange.deadline + timeout
                time.sleep(
                    min(elapsed_seconds / 30, 1)
                    if self._connected_sites & exchange.get_pending_sites()
                    else 0.2
                )
            if (
                self._quorum
                and len(exchange.replies) >= self._quorum
                and all(map(self._has_grace_expired, exchange.get_pending_sites()))
            ):
                break
        return exchange.replies

    def _has_grace_expired(self, site: str) -> bool:
        return (
            site in self._missing_since and time.monotonic() - self._missing_since[site] > self._grace_seconds
        )

    def _advance_sites(self, sites: Iterable[str], exchange: _Exchange) -> None:
        """Advance each of `sites` by one step: start a job, send its request, or fetch its reply."""
        sites = set(sites)
        for site in sites - self._connected_sites:
            self._missing_since.setdefault(site, time.monotonic())
        sites_without_job = self._find_live_sites(sites - self._job_ids.keys())
        if sites_without_job:
            with tempfile.TemporaryDirectory(dir=self._temporary_directory.name) as directory:
                job_id = self._get_session().submit_job(
                    str(write_job(Path(directory, "otoflow"), sites_without_job))
                )
            self._job_ids |= dict.fromkeys(sites_without_job, job_id)
        for job_id in {self._job_ids[site] for site in sites & self._job_ids.keys()}:
            job_sites = {site for site, site_job_id in self._job_ids.items() if site_job_id == job_id}
            try:
                self._advance_job(job_id, job_sites, exchange)
            except api_spec.JobNotFound:
                self._drop_sites(job_sites)
            except _UNRESPONSIVE_JOB_ERRORS:
                if self._has_ended(job_id):
                    self._drop_sites(job_sites)

    def _find_live_sites(self, sites: set[str]) -> set[str]:
        """Return those of `sites` that are connected to the server.

        The server lists a dead site for another minute, so a site that was lost must show a new
        heartbeat.
        """
        if not sites:
            return set()
        heartbeat_times = {
            client.name: client.last_connect_time
            for client in self._get_session().get_connected_client_list()
        }
        for site in sites & self._lost_sites:
            if self._stale_heartbeats.setdefault(site, heartbeat_times.get(site)) != heartbeat_times.get(
                site
            ):
                self._lost_sites.remove(site)
                del self._stale_heartbeats[site]
        return (sites & heartbeat_times.keys()) - self._lost_sites

    def _advance_job(self, job_id: str, job_sites: set[str], exchange: _Exchange) -> None:
        pending_sites = job_sites & exchange.get_pending_sites()
        states = self._send_command(
            job_id, do="poll", wait=bool(pending_sites) and pending_sites <= exchange.job_ids.keys()
        )
        self._last_response_times[job_id] = time.monotonic()
        for site in sorted(job_sites):
            state = states.get(site, SiteState.GONE)
            if state == SiteState.GONE:
                self._drop_sites({site})
            elif state != SiteState.STARTING:
                self._connected_sites.add(site)
                self._missing_since.pop(site, None)
                if site not in pending_sites:
                    continue
                if exchange.job_ids.get(site) != job_id or state == SiteState.READY:
                    self._upload_request(job_id, site, exchange.requests[site], exchange.deadline)
                    exchange.job_ids[site] = job_id
                elif state == SiteState.ANSWERED:
                    exchange.replies[site] = self._download_reply(job_id, site)
                elif state == SiteState.FAILED:
                    log.warning("the request handler of site %s failed; see that site's log", site)
                    exchange.failed_sites.add(site)

    def _has_ended(self, job_id: str) -> bool:
        try:
            job_metadata = self._get_session().get_job_meta(job_id)
        except api_spec.JobNotFound:
            return True
        except _UNRESPONSIVE_JOB_ERRORS:
            return False
        if job_metadata["status"].startswith("FINISHED"):
            deploy_errors = [
                detail for detail in job_metadata.get("job_deploy_detail", []) if not detail.endswith(": OK")
            ]
            if deploy_errors:
                self._deploy_error = f" ({deploy_errors[0]!r:.300})"
            return True
        if job_metadata["status"] == "SUBMITTED":
            return False
        return (
            time.monotonic() - self._last_response_times.setdefault(job_id, time.monotonic())
            > IDLE_TIMEOUT_SECONDS
        )

    def _upload_request(self, job_id: str, site: str, request: bytes, deadline: float) -> None:
        for offset in range(0, len(request) or 1, CHUNK_BYTES):
            data = b64encode(request[offset : offset + CHUNK_BYTES]).decode()
            timeout = max(deadline - time.monotonic(), 1)
            self._send_command(
                job_id, do="put", site=site, offset=offset, data=data, size=len(request), timeout=timeout
            )

    def _download_reply(self, job_id: str, site: str) -> bytes:
        reply = bytearray()
        while True:
            chunk = self._send_command(job_id, do="get", site=site, offset=len(reply))
            reply += b64decode(chunk["data"])
            if len(reply) >= chunk["size"]:
                return bytes(reply)

    def _send_command(self, job_id: str, **command: object) -> dict[str, Any]:
        return self._get_session().do_app_command(job_id, COMMAND_TOPIC, command)

    def _drop_sites(self, sites: set[str]) -> None:
        """Mark `sites` as lost, and end their jobs unless another site uses them."""
        job_ids = {self._job_ids.pop(site) for site in sites if site in self._job_ids}
        self._connected_sites -= sites
        self._lost_sites |= sites
        for job_id in job_ids - set(self._job_ids.values()):
            if self._session:
                with suppress(api_spec.JobNotFound, *_UNRESPONSIVE_JOB_ERRORS):
                    if job_id in self._last_response_times:
                        self._send_command(job_id, do="end")  # Aborting would take seconds.
                    else:
                        self._session.abort_job(job_id)

    def _get_session(self) -> Session:
        if self._session is None:
            self._session = open_session(self._kit, Path(self._temporary_directory.name))
        return self._session

    def _close_session(self) -> None:
        session, self._session = self._session, None
        if session:
            session.api.close()  # `Session.close` would wait for a dead server to confirm the logout.
