"""Authentication of callers, from the same headers in HTTP and gRPC."""

import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from ipaddress import ip_address
from typing import Self

from otoflow.errors import OtoflowError
from otoflow_serving.limits import RequestError
from otoflow_serving.tokens import NAME_PATTERN, TokenFile

LOCAL_SITE = "local"
SITE_HEADER = "x-otoflow-site"
_MAX_SPELLINGS = 10_000


@dataclass(frozen=True)
class Caller:
    """The authenticated sender of a request."""

    site: str
    is_operator: bool = False
    token_name: str | None = None
    """The name of the token that the request presented, if any."""
    first_spelling: str | None = None

    @property
    def site_key(self) -> str:
        """The name under which the site is counted, limited and monitored, in any letter case."""
        return self.first_spelling or self.site


CURRENT_CALLER: ContextVar[Caller] = ContextVar("caller")
"""The caller of the current request."""


@dataclass(frozen=True)
class Authenticator:
    """Identifies callers by token, by a gateway's header, or anonymously on loopback."""

    token_file: TokenFile = field(default_factory=TokenFile)
    allows_anonymous: bool = True
    """Whether requests need no credential. It is for loopback addresses only."""
    gateway_header: str | None = None
    _spellings: dict[str, str] = field(default_factory=dict, init=False, compare=False)
    """The first spelling that a caller used for each case-folded site name."""

    @classmethod
    def for_host(cls, host: str, gateway_header: str | None = None) -> Self:
        """Return the authenticator for a server on `host`. Beyond loopback it needs tokens or a gateway."""
        tokens = TokenFile()
        has_tokens = bool(tokens.list_tokens())
        if gateway_header:
            return cls(tokens, allows_anonymous=False, gateway_header=gateway_header.lower())
        if not is_loopback(host) and not has_tokens:
            raise OtoflowError(
                f"listening on {host} lets other machines in, and {tokens.path} holds no token; make one "
                "with `otoflow token add NAME --site SITE`, or name the header in which an authenticating "
                "gateway puts the site (--site-header)"
            )
        return cls(tokens, allows_anonymous=is_loopback(host))

    def identify_caller(self, headers: Mapping[str, str]) -> Caller:
        """Return the caller, or raise RequestError. The names in `headers` are lower-case."""
        caller = self._authenticate_request(headers)
        if len(self._spellings) < _MAX_SPELLINGS:
            self._spellings.setdefault(caller.site.casefold(), caller.site)
        return replace(caller, first_spelling=self.get_site_key(caller.site))

    def get_site_key(self, site: str) -> str:
        """Return `site` as its first caller spelled it, or else in lower case."""
        return self._spellings.get(site.casefold(), site.casefold())

    def _authenticate_request(self, headers: Mapping[str, str]) -> Caller:
        secret = get_bearer_token(headers)
        if self.gateway_header:
            with suppress(RequestError):  # Any other bearer token is meant for the gateway.
                if secret:
                    token_caller = self._identify_token_holder(secret)
                    if token_caller.is_operator:
                        return token_caller
            if self.gateway_header not in headers:
                raise RequestError("this endpoint takes requests through its gateway only", 401)
            return Caller(_validate_site_name(headers[self.gateway_header]))
        if secret:
            return self._identify_token_holder(secret)
        if self.allows_anonymous:
            return Caller(_validate_site_name(headers.get(SITE_HEADER, LOCAL_SITE)), is_operator=True)
        raise RequestError("this endpoint needs a token; send the header `Authorization: Bearer TOKEN`", 401)

    def check_operator(self, headers: Mapping[str, str]) -> None:
        """Raise RequestError unless the caller may read the metrics.

        Behind a gateway, a request that bypassed the gateway comes from the cluster's Prometheus.
        """
        if self.gateway_header and self.gateway_header not in headers and not get_bearer_token(headers):
            return
        if not self.identify_caller(headers).is_operator:
            raise RequestError("the metrics cover every site, so they need an operator's token", 403)

    def _identify_token_holder(self, secret: str) -> Caller:
        try:
            token = self.token_file.find_token(secret)
        except (OtoflowError, OSError) as error:
            logging.getLogger(__name__).error("No token is accepted: %s", error)
            raise RequestError("the server cannot read its tokens; tell its operator", 503) from None
        if token is None:
            raise RequestError("the token is unknown or was revoked; ask the operator for a new one", 401)
        return Caller(token.site, token.operator, token.name)


def merge_headers(headers: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return `headers` as a dict. Repeated values are joined, so a caller cannot override a gateway's."""
    joined: dict[str, str] = {}
    for name, value in headers:
        joined[name] = f"{joined[name]}, {value}" if name in joined else value
    return joined


def get_bearer_token(headers: Mapping[str, str]) -> str:
    """Return the bearer token of the Authorization header, or an empty string."""
    scheme, _, secret = headers.get("authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _validate_site_name(name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise RequestError(f"{name!r:.80} is no site's name: use up to 63 letters, digits, dots, - and _")
    return name
