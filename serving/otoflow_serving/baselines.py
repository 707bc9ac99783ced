"""Routes to read drift, and to accept a change as a site's new baseline."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Request
from pydantic import StringConstraints

from otoflow.errors import OtoflowError
from otoflow.monitoring.drift import SiteDrift
from otoflow.monitoring.drift_monitor import DriftMonitor, TooFewEarsError
from otoflow.serialization import ImmutableModel
from otoflow_serving import request_parsing, schemas
from otoflow_serving.authentication import CURRENT_CALLER, Authenticator
from otoflow_serving.limits import RequestError
from otoflow_serving.tokens import NAME_PATTERN

log = logging.getLogger(__name__)

SiteName = Annotated[str, Path(pattern=NAME_PATTERN)]
SingleLineText = Annotated[
    str,
    StringConstraints(
        strip_whitespace=True, min_length=1, max_length=500, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$"
    ),
]


class Change(ImmutableModel):
    reason: SingleLineText
    by: SingleLineText = "unknown"
    """Who accepts the baseline. If the request presents a token, the token's name is used instead."""


def create_baseline_router(drift_monitor: DriftMonitor, authenticator: Authenticator) -> APIRouter:
    """Return the drift and baseline routes. Each route's `name` fixes its OpenAPI operation id."""
    routes = APIRouter(tags=["Monitoring"])
    operators_only = [Depends(_check_operator)]

    @routes.get("/drift", name="report")
    def get_drift_reports() -> dict[str, SiteDrift]:
        """Return the drift of the caller's site or, for an operator, of every site."""
        caller = CURRENT_CALLER.get()
        reports = {
            authenticator.get_site_key(site): report
            for site, report in drift_monitor.compute_reports().items()
        }
        if caller.is_operator:
            return reports
        return {site: report for site, report in reports.items() if site == caller.site_key}

    def select_site_report(site: str) -> dict[str, SiteDrift]:
        return {name: report for name, report in get_drift_reports().items() if name == site}

    @routes.put(
        "/baseline/{site}",
        name="accept",
        dependencies=operators_only,
        openapi_extra=schemas.describe_json_body(Change),
    )
    def accept_baseline(
        site: SiteName, change: Annotated[Change, Depends(_parse_change)]
    ) -> dict[str, SiteDrift]:
        """Make the ears that the site has sent since its images changed its new baseline."""
        site = authenticator.get_site_key(site)
        accepted_by = CURRENT_CALLER.get().token_name or change.by
        with _convert_baseline_errors():
            drift_monitor.accept_baseline(site, accepted_by, change.reason)
        log.info("%s accepted a new baseline for %s: %s", accepted_by, site, change.reason)
        return select_site_report(site)

    @routes.delete("/baseline/{site}", name="reset", dependencies=operators_only)
    def reset_baseline(site: SiteName) -> dict[str, SiteDrift]:
        """Compare the site with the model's reference again."""
        site = authenticator.get_site_key(site)
        with _convert_baseline_errors():
            had_baseline = drift_monitor.reset_baseline(site)
        if not had_baseline:
            raise RequestError(f"{site} has no accepted baseline", 404)
        log.info("%s dropped the baseline of %s", CURRENT_CALLER.get().token_name or "An operator", site)
        return select_site_report(site)

    return routes


async def _check_operator() -> None:
    if not CURRENT_CALLER.get().is_operator:
        raise RequestError("changing a baseline needs an operator's token", 403)


async def _parse_change(request: Request) -> Change:
    """Parse the body here, because FastAPI would parse a body of any size before authorization."""
    return await request_parsing.parse_validated_body(request, Change, "baseline")


@contextmanager
def _convert_baseline_errors() -> Iterator[None]:
    """Convert the errors of a baseline change to HTTP errors."""
    try:
        yield
    except TooFewEarsError as error:
        raise RequestError(str(error), 409) from None
    except (OtoflowError, OSError) as error:
        log.error("A baseline could not be changed: %s", error)
        raise RequestError("the baseline was not changed, because the store failed; try again", 503) from None
