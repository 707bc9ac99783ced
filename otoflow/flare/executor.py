"""The site side of an NVFlare job, which passes each request to the installed request handler."""

import logging
import os
import threading
from functools import cached_property
from pathlib import Path
from typing import Protocol

from nvflare.apis.event_type import EventType
from nvflare.apis.executor import Executor
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable, make_reply
from nvflare.apis.signal import Signal

from otoflow.flare.job import PING_TOPIC, REQUEST_TOPIC
from otoflow.flare.lifetime import exit_with_parent

# Set by the site's entry point. A job cannot set it.
POLICY_VARIABLE = "OTOFLOW_SITE_POLICY"


class BytesHandler(Protocol):
    def handle_request(self, request: bytes) -> bytes: ...


def open_request_handler(policy_file: Path) -> BytesHandler:
    """Return the request handler of the site that `policy_file` configures."""
    # Imported here so that only job processes, and not the idle site or the server, load the numerical code.
    from otoflow.federation.client.request_handler import Site

    return Site.open(policy_file)


class SiteExecutor(Executor):
    """Receives requests as auxiliary messages, since an NVFlare task would wait for the site's next poll."""

    def __init__(self) -> None:
        super().__init__()
        self._request_lock = threading.Lock()

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.START_RUN:
            exit_with_parent()
            engine = fl_ctx.get_engine()
            engine.register_aux_message_handler(REQUEST_TOPIC, self._handle_message)
            engine.register_aux_message_handler(PING_TOPIC, lambda **_: make_reply(ReturnCode.OK))

    def execute(
        self, task_name: str, shareable: Shareable, fl_ctx: FLContext, abort_signal: Signal
    ) -> Shareable:
        return make_reply(ReturnCode.TASK_UNKNOWN)

    @cached_property
    def _request_handler(self) -> BytesHandler:
        return open_request_handler(Path(os.environ[POLICY_VARIABLE]))

    def _handle_message(self, topic: str, request: Shareable, fl_ctx: FLContext) -> Shareable:
        try:
            with self._request_lock:
                return Shareable({"data": self._request_handler.handle_request(bytes(request["data"]))})
        except Exception as error:
            # Only the type is logged: the message might name a file, and logs are often collected off site.
            logging.getLogger(__name__).error("the request handler raised %s", type(error).__name__)
            return make_reply(ReturnCode.EXECUTION_EXCEPTION)
