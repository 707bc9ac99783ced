"""The server's limits and request errors. Per-image limits are in `otoflow.images.limits`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from otoflow.errors import OtoflowError

MAX_REQUEST_BYTES = 96 * 2**20
"""Enough for the largest image in base64."""
MAX_METADATA_BYTES = 64 * 2**10
"""For a request's headers, and for a body that holds no image."""
MAX_HEADER_COUNT = 200
MAX_BYTES_IN_FLIGHT = 256 * 2**20
MAX_SITE_BYTES_IN_FLIGHT = 128 * 2**20
MAX_BATCH_IMAGES = 256
MAX_EXPLAIN_IMAGES = 32
MAX_QUEUED_IMAGES = 1024
MAX_SITE_QUEUED_IMAGES = 512
MAX_JSON_VALUES = 20_000
HEADER_TIMEOUT_SECONDS = 10.0
UPLOAD_PROGRESS_SECONDS = 20.0
UPLOAD_PROGRESS_BYTES = 64 * 2**10
"""An upload is aborted unless it sends this much, or finishes, within every progress interval."""
UPLOAD_TIMEOUT_SECONDS = 600.0
FEEDBACK_TIMEOUT_SECONDS = 20.0
GRPC_SLOT_TIMEOUT_SECONDS = 20.0
MAX_SITE_GRPC_UPLOADS = 2
"""Messages with images read at once for one site. A message's size is known only when it has been read."""
GRPC_UPLOAD_TIMEOUT_SECONDS = 60.0

CLIENT_CLOSED_STATUS = 499
"""The status recorded in metrics for a request whose client disconnected before the response."""

_ERROR_KIND_BY_STATUS = {
    401: "unauthorised",
    403: "unauthorised",
    413: "too_large",
    500: "internal",
    503: "overloaded",
}


class RequestError(OtoflowError):
    """A rejected request, with the HTTP status of its response."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status

    @property
    def kind(self) -> str:
        """The `kind` label of the errors metric."""
        return _ERROR_KIND_BY_STATUS.get(self.status, "bad_request")


class BadImageError(RequestError):
    """The only image of a request is unreadable."""

    kind = "bad_image"


def check_batch_size(image_count: int, limit: int = MAX_BATCH_IMAGES) -> None:
    """Raise RequestError unless `image_count` is between 1 and `limit`."""
    if image_count < 1:
        raise RequestError("the request holds no image")
    if image_count > limit:
        raise RequestError(f"the request is over the limit of {limit} images; send them in several", 413)


def check_request_bytes(byte_count: int) -> None:
    if byte_count > MAX_REQUEST_BYTES:
        raise RequestError(f"the request is over the limit of {MAX_REQUEST_BYTES // 2**20} MiB", 413)


class SiteQuota:
    """A capacity that sites share, over HTTP and gRPC together. Use it from the event loop only.

    A site holds at most `site_limit`. The last eighth of `capacity` is reserved for sites that hold at most a
    sixteenth of `site_limit`, so several overloaded sites do not lock out the usual requests of the others.
    """

    def __init__(self, capacity: int, site_limit: int, unit: str, unit_size: int = 1) -> None:
        """Messages give amounts as multiples of `unit_size`, named `unit`."""
        self._capacity = capacity
        self._site_limit = site_limit
        self._unit = unit
        self._unit_size = unit_size
        self._usage_by_site: Counter[str] = Counter()
        self.usage = 0

    def check_capacity(self, site: str, amount: int) -> None:
        """Raise a 503 if `site` cannot acquire `amount` now."""
        site_usage = self._usage_by_site[site] + amount
        if amount and site_usage > self._site_limit:
            limit = f"{self._site_limit // self._unit_size} {self._unit}"
            raise RequestError(f"site {site} is at its limit of {limit}; try again soon", 503)
        reserve = 0 if site_usage <= self._site_limit // 16 else self._capacity // 8
        if amount and self.usage + amount > self._capacity - reserve:
            limit = f"{self._capacity // self._unit_size} {self._unit}"
            raise RequestError(f"the server is near its limit of {limit}; try again soon", 503)

    def acquire(self, site: str, amount: int) -> None:
        """Add `amount` to `site`'s usage, or raise a 503."""
        self.check_capacity(site, amount)
        self._usage_by_site[site] += amount
        self.usage += amount

    @contextmanager
    def hold(self, site: str, amount: int) -> Iterator[None]:
        """Acquire `amount` for the duration of the block."""
        self.acquire(site, amount)
        try:
            yield
        finally:
            self.release(site, amount)

    def release(self, site: str, amount: int) -> None:
        self.usage -= amount
        self._usage_by_site[site] -= amount
        if not self._usage_by_site[site]:
            del self._usage_by_site[site]
