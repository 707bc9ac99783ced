"""The server side of an NVFlare job, which relays bytes between coordinator and sites and stores nothing."""

import math
import threading
import time
from base64 import b64decode, b64encode
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal

from otoflow.flare.job import CHUNK_BYTES, COMMAND_TOPIC, MAX_MESSAGE_BYTES, PING_TOPIC, REQUEST_TOPIC
from otoflow.flare.lifetime import exit_with_parent

# A site that answers no ping for this long is marked gone. A job that gets no command for this long ends.
IDLE_TIMEOUT_SECONDS = 120
# The server holds a global lock while it handles a command, so a poll may block only briefly.
_POLL_SECONDS = 0.1


class SiteState(StrEnum):
    STARTING = "starting"
    READY = "ready"
    WORKING = "working"
    ANSWERED = "answered"
    FAILED = "failed"
    GONE = "gone"


@dataclass
class _PendingRequest:
    """One request to one site. A late reply is written to an instance that was replaced, and is discarded."""

    request: bytearray = field(default_factory=bytearray)
    reply: bytes = b""
    state: SiteState = SiteState.READY


class Relay(Controller):
    """Executes the coordinator's `put`, `get`, `poll` and `end` commands. Sites compare this class's path."""

    def __init__(self) -> None:
        super().__init__()
        self._connection_states: dict[str, SiteState] = {}
        self._pending_requests: dict[str, _PendingRequest] = {}
        self._state_changed = threading.Event()
        self._last_command_time = time.monotonic()

    def start_controller(self, fl_ctx: FLContext) -> None:
        exit_with_parent()
        self._server = fl_ctx.get_engine()
        self._connection_states = {client.name: SiteState.STARTING for client in self._server.get_clients()}
        self._server.register_app_command(COMMAND_TOPIC, self._handle_command)

    def stop_controller(self, fl_ctx: FLContext) -> None:
        self._pending_requests.clear()

    def control_flow(self, abort_signal: Signal, fl_ctx: FLContext) -> None:
        """Ping the sites and track their liveness, so that no request waits for a dead site."""
        last_pong_times = dict.fromkeys(self._connection_states, time.monotonic())
        while (
            not abort_signal.triggered and time.monotonic() - self._last_command_time < IDLE_TIMEOUT_SECONDS
        ):
            live_sites = [site for site, state in self._connection_states.items() if state != SiteState.GONE]
            if not live_sites:
                return
            ping_replies = self._server.send_aux_request(
                live_sites, PING_TOPIC, Shareable(), 2, fl_ctx, optional=True
            )
            for site, ping_reply in ping_replies.items():
                return_code = ping_reply.get_return_code()
                if return_code == ReturnCode.OK and self._connection_states[site] != SiteState.GONE:
                    last_pong_times[site] = time.monotonic()
                    self._connection_states[site] = SiteState.READY
                elif return_code != ReturnCode.TIMEOUT and self._connection_states[site] == SiteState.READY:
                    self._connection_states[site] = SiteState.GONE
            for site in live_sites:
                if time.monotonic() - last_pong_times[site] > IDLE_TIMEOUT_SECONDS:
                    self._connection_states[site] = SiteState.GONE
            time.sleep(0.1 if SiteState.STARTING in self._connection_states.values() else 0.5)

    def _handle_command(self, topic: str, command: dict[str, Any], fl_ctx: FLContext) -> dict[str, Any]:
        self._last_command_time = time.monotonic()
        match command:
            case {
                "do": "put",
                "site": site,
                "offset": offset,
                "data": data,
                "size": size,
                "timeout": timeout,
            }:
                if offset == 0:
                    self._pending_requests[site] = _PendingRequest()
                pending_request = self._pending_requests[site]
                if offset != len(pending_request.request) or size > MAX_MESSAGE_BYTES:
                    raise ValueError(f"request size {size} is over the limit, or offset {offset} is wrong")
                pending_request.request += b64decode(data)
                if len(pending_request.request) == size:
                    pending_request.state = SiteState.WORKING
                    threading.Thread(
                        target=self._deliver_request, args=(site, pending_request, timeout), daemon=True
                    ).start()
                return {}
            case {"do": "get", "site": site, "offset": offset}:
                reply = self._pending_requests[site].reply
                return {"data": b64encode(reply[offset : offset + CHUNK_BYTES]).decode(), "size": len(reply)}
            case {"do": "poll", "wait": wait}:
                self._state_changed.wait(_POLL_SECONDS if wait else 0)
                self._state_changed.clear()
                return {site: self._get_site_state(site).value for site in self._connection_states}
            case {"do": "end"}:
                self._last_command_time = -math.inf
                return {}
        raise ValueError("unknown command")

    def _get_site_state(self, site: str) -> SiteState:
        pending_request = self._pending_requests.get(site)
        if pending_request and (
            pending_request.state == SiteState.ANSWERED or self._connection_states[site] == SiteState.READY
        ):
            return pending_request.state
        return self._connection_states[site]

    def _deliver_request(self, site: str, pending_request: _PendingRequest, timeout: float) -> None:
        request = Shareable({"data": bytes(pending_request.request)})
        pending_request.request.clear()
        with self._server.new_context() as fl_ctx:
            replies = self._server.send_aux_request([site], REQUEST_TOPIC, request, timeout, fl_ctx, True)
        reply = replies.get(site, Shareable())
        data = reply.get("data")
        if isinstance(data, bytes | bytearray | memoryview) and len(data) <= MAX_MESSAGE_BYTES:
            pending_request.reply = bytes(data)
            pending_request.state = SiteState.ANSWERED
        elif data is not None or reply.get_return_code() == ReturnCode.EXECUTION_EXCEPTION:
            pending_request.state = SiteState.FAILED
        elif reply.get_return_code() == ReturnCode.TIMEOUT:
            pending_request.state = SiteState.READY
        else:
            self._connection_states[site] = SiteState.GONE
        self._state_changed.set()
