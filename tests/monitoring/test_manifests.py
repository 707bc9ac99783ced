"""The alert rules and dashboards, against promtool and a real Prometheus that scrapes a live endpoint."""

import json
import math
import re
import runpy
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml

from otoflow.data.synthetic import CAMERAS
from otoflow.monitoring.federation_status import FederationStatusWriter
from otoflow.storage.store import open_store
from otoflow_serving.authentication import Authenticator
from otoflow_serving.prediction_service import PredictionService
from otoflow_serving.server import ModelServer
from otoflow_serving.tokens import TokenFile
from tests.serving.conftest import run_in_background

ROOT = Path(__file__).parents[2]
MANIFESTS = ROOT / "manifests/monitoring"
RULE_TESTS = sorted(Path(__file__).with_name("alerts").glob("*.yaml"))
RULES = [
    rule
    for file in sorted(MANIFESTS.glob("rules/*.yaml"))
    for group in yaml.safe_load(file.read_bytes())["groups"]
    for rule in group["rules"]
]
DASHBOARDS = {file.name: file.read_text("utf-8") for file in sorted(MANIFESTS.glob("dashboards/*.json"))}


def test_the_dashboards_are_what_the_script_builds():
    rendered = runpy.run_path(str(MANIFESTS / "build_dashboards.py"))["render_dashboards"]()
    assert rendered == DASHBOARDS, "run python manifests/monitoring/build_dashboards.py"


def test_the_rules_pass_their_promtool_tests(find_program):
    for arguments in (["check", "config", MANIFESTS / "prometheus.yaml"], ["test", "rules", *RULE_TESTS]):
        result = subprocess.run([find_program("promtool"), *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_an_alert_links_its_section_of_the_runbook(rule):
    assert rule["annotations"]["runbook_url"].endswith(f"docs/runbook.md#{rule['alert'].lower()}")
    assert f"\n## {rule['alert']}\n" in (ROOT / "docs/runbook.md").read_text("utf-8")


def wait_until(check):
    deadline = time.monotonic() + 120
    while True:
        result = check()
        if result:
            return result
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture(scope="module")
def prometheus(
    find_program, model, generate_ear_images, run_server_process, find_free_port, tmp_path_factory
):
    """Yield a client of Prometheus's API, after steady traffic from north, drift at south, and one round."""
    executable, directory = find_program("prometheus"), tmp_path_factory.mktemp("prometheus")
    store, tokens = open_store(directory / "store"), TokenFile(directory / "tokens.json")
    secrets = {
        site: tokens.add_token(site, site, operator=site == "ops") for site in ("north", "south", "ops")
    }
    server = ModelServer(
        PredictionService(model, "7", store), authenticator=Authenticator(tokens, allows_anonymous=False)
    )
    address = f"127.0.0.1:{find_free_port()}"
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(MANIFESTS / "rules/*.yaml")],
        "scrape_configs": [
            {
                "job_name": "otoflow",
                "authorization": {"credentials": secrets["ops"]},
                "static_configs": [{"targets": [server.url.removeprefix("http://")]}],
            }
        ],
    }
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    command = [executable, f"--config.file={directory}/config.yaml", f"--storage.tsdb.path={directory}/data"]
    command += [f"--web.listen-address={address}", "--log.level=warn"]

    def post_request(site, verb, **body):
        headers = {"Authorization": f"Bearer {secrets[site]}"}
        return client.post(f"{server.url}/v1/models/otoflow:{verb}", headers=headers, **body).json()

    def query_api(path, **parameters):
        return (
            client.get(f"http://{address}/api/v1/{path}", params=parameters).raise_for_status().json()["data"]
        )

    def send_traffic(site, images):
        files = [("file", image) for image in (*images, b"no picture")]
        for index, answer in enumerate(post_request(site, "predict", files=files)["predictions"][:4]):
            post_request(
                site,
                "feedback",
                json={"id": answer["id"], "labels": answer["labels"] if index else ["normal"]},
            )

    def wait_for_scrape(images):
        return wait_until(
            lambda: query_api("query", query=f"sum(otoflow_images_total) == {images}")["result"]
        )

    with (
        httpx.Client(timeout=120, trust_env=False) as client,
        run_in_background(server),
        run_server_process(command, f"http://{address}/-/ready"),
        FederationStatusWriter(store, "spring") as recorder,
    ):
        standings = {"north": SimpleNamespace(epsilon_spent=7.5, epsilon_budget=8)}
        recorder.record_round(
            SimpleNamespace(
                number=3, round_count=9, sites=["north"], absent_sites=["south"], budget_statuses=standings
            )
        )
        send_traffic("north", generate_ear_images(ears=110))
        wait_for_scrape(110)
        send_traffic("south", generate_ear_images(replace(CAMERAS["north"], tint=(0.75, 1, 1.25))))
        wait_for_scrape(140)
        yield query_api


def test_the_drift_alert_names_the_site_the_signal_and_the_sample(prometheus):
    def list_firing_alerts():
        alerts = prometheus("alerts")["alerts"]
        return [
            alert_status
            for alert_status in alerts
            if alert_status["labels"]["alertname"] == "OtoflowDrift" and alert_status["state"] == "firing"
        ]

    alerts = wait_until(list_firing_alerts)
    assert {alert["labels"]["site"] for alert in alerts} == {"south"}
    (colour,) = (alert["annotations"] for alert in alerts if alert["labels"]["signal"] == "blueness")
    assert re.search(r"blueness signal of south .* sample of (2\d|30) images", colour["description"])


@pytest.mark.parametrize("name", DASHBOARDS)
def test_every_panels_query_returns_data(prometheus, name):
    dashboard = json.loads(DASHBOARDS[name])
    series = re.fullmatch(r"label_values\((\w+), site\)", dashboard["templating"]["list"][1]["query"])[1]
    assert "north" in prometheus("label/site/values", **{"match[]": series})
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            query = target["expr"].replace("$site", ".*").replace("$__rate_interval", "10m")
            results = prometheus("query", query=query.replace("$__range", "1h"))["result"]
            assert any(math.isfinite(float(sample["value"][1])) for sample in results), panel["title"]
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= set(results[0]["metric"])


def test_every_series_that_a_rule_reads_exists(prometheus):
    # Certificates' expiry comes from the cluster, not from this endpoint.
    expressions = " ".join(rule["expr"] for rule in RULES if "Certificate" not in rule["alert"])
    assert set(re.findall(r"otoflow_\w+", expressions)) <= set(prometheus("label/__name__/values"))
