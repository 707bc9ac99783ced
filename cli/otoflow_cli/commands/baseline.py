"""The `otoflow baseline` commands."""

import getpass
import json
from typing import Annotated, Any
from urllib.parse import quote, urlsplit

import typer

from otoflow.errors import OtoflowError
from otoflow_cli.options import Json
from otoflow_cli.terminal import print_note, print_table

app = typer.Typer(help="Each site's drift, and the baseline it is measured from.", no_args_is_help=True)

DEFAULT_URL = "http://127.0.0.1:8080"
UrlOption = Annotated[str, typer.Option(envvar="OTOFLOW_URL", help="The running endpoint.")]
SiteArgument = Annotated[str, typer.Argument(help="The site's name, as `show` lists it.")]
TokenOption = Annotated[
    str | None, typer.Option(envvar="OTOFLOW_TOKEN", help="An operator's token, if it needs one.")
]


@app.command("show")
def show_drift(url: UrlOption = DEFAULT_URL, token: TokenOption = None, as_json: Json = False) -> None:
    """Show how far each site's recent images are from its reference."""
    reports = _send_request("GET", url, "/drift", token)
    if as_json:
        print(json.dumps(reports))
    else:
        _print_drift_reports(reports)


@app.command("accept")
def accept_baseline(
    site: SiteArgument,
    reason: Annotated[str, typer.Option(help="What changed, such as a new camera.")],
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
) -> None:
    """Make the site's images since they changed its new baseline."""
    change = {"reason": reason, "by": getpass.getuser()}
    _print_drift_reports(_send_request("PUT", url, f"/baseline/{quote(site, safe='')}", token, change))


@app.command("reset")
def reset_baseline(site: SiteArgument, url: UrlOption = DEFAULT_URL, token: TokenOption = None) -> None:
    """Drop an accepted baseline, and compare the site with the model's reference again."""
    _print_drift_reports(_send_request("DELETE", url, f"/baseline/{quote(site, safe='')}", token))


def _send_request(method: str, url: str, path: str, token: str | None, body: object = None) -> dict[str, Any]:
    """Return the JSON response of the endpoint at `url`, or raise OtoflowError."""
    import httpx

    if urlsplit(url).scheme not in ("http", "https"):
        raise OtoflowError(f'--url "{url}" is not an HTTP or HTTPS URL; give one like {DEFAULT_URL}')
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        response = httpx.request(method, url.rstrip("/") + path, json=body, headers=headers, timeout=60)
        response_body = response.json()
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise OtoflowError(
            f"no otoflow endpoint answers at {url} ({error}); start one, or set --url"
        ) from None
    if not response.is_success:
        raise OtoflowError(response_body.get("error", f"{url} answered {response.status_code}"))
    return response_body


def _print_drift_reports(sites: dict[str, Any]) -> None:
    if not sites:
        print_note("No image has arrived since the model was loaded.")
        return
    rows = []
    for site, drift in sites.items():
        drifted_signals = [
            f"{name} {signal['detail']}".strip()
            for name, signal in drift["signals"].items()
            if signal["score"] > 1
        ]
        sample = f"{drift['images']} images, {drift['ears']} ears"
        rows.append((site, drift["status"], ", ".join(drifted_signals), sample, drift["reference"] or ""))
    print_table(("site", "status", "signals", "sample", "reference"), rows)
    for site, drift in sites.items():
        if accepted := drift["accepted"]:
            print_note(f"{site}: accepted by {accepted['by']} on {accepted['at'][:10]}: {accepted['reason']}")
