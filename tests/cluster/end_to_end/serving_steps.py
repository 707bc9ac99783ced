"""The end-to-end steps of the central endpoint. Each returns a summary of what it observed."""

import re
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import cycle

import httpx

from otoflow.cluster.installation import SERVING_NAMESPACE
from otoflow.data.synthetic import NEW_SITE_PREVALENCE
from otoflow_cli.commands.generate import NEW_SITE, NEW_SITE_PATIENT_COUNT
from otoflow_serving.deployer.service import VERSION_VARIABLE
from tests.cluster.end_to_end import environment
from tests.cluster.end_to_end.kubectl import require_condition, wait_until
from tests.cluster.end_to_end.scenario import post_image, request_prediction

REPLICA_COUNT = 2
DRIFT_IMAGE_COUNT = 40
TRAINING_SITES = ("north", "south")


def train_centrally(scenario):
    for seed, site in enumerate(TRAINING_SITES):
        scenario.upload_files(None, scenario.generate_source(site, 120, seed), f"s3://images/{site}")
    uris = " ".join(f"s3://images/{site}" for site in TRAINING_SITES)
    log = environment.run_task(scenario.kubectl, "train", f"otoflow run {uris}")
    require_condition(
        not scenario.kubectl.get(SERVING_NAMESPACE, "inferenceservice", "otoflow"),
        "a challenger was deployed",
    )
    return f"the central pipeline read the bucket images and registered version {_parse_version(log)}"


def serve_champion(scenario):
    tokens = [scenario.get_token(site) for site in TRAINING_SITES]
    scenario.kubectl.apply_directory(scenario.installation_directory)
    version = _promote_challenger(scenario)
    (image,) = _list_new_images(scenario, "north", 1, seed=20)
    with _forward_replicas(scenario) as urls:
        for url in urls.values():
            require_condition(post_image(url, None, image).status_code == 401, "no token was needed")
            prediction = request_prediction(url, tokens[0], image)
            require_condition(prediction["model_version"] == version, f"a replica answered {prediction}")
    return f"version {version} passed the gate; {len(urls)} replicas serve it, and only with a token"


def scrape_metrics(scenario):
    environment.start_prometheus(scenario.kubectl)
    expected_values = {
        "sum(up)": REPLICA_COUNT,
        "sum(otoflow_images_total)": REPLICA_COUNT,
        "count(count by (site) (otoflow_privacy_epsilon_spent))": 2,
        "count(otoflow_certificate_expiry_timestamp_seconds)": 3,
    }
    with _forward_prometheus(scenario) as url:
        for expression, value in expected_values.items():
            wait_until(
                f"{expression} == {value}", partial(_query_prometheus, url, f"{expression} == {value}"), 180
            )
    return "Prometheus has both replicas' requests, both sites' budgets and three certificates' dates"


def detect_drift(scenario):
    """Send north images from another camera, and south its usual ones, alternating between the replicas."""
    kubectl = scenario.kubectl
    with _forward_prometheus(scenario) as prometheus_url:
        with _forward_replicas(scenario) as urls:
            require_condition(not _list_drift_alerts(prometheus_url), "an alert fired before any drift")
            for seed, (site, camera) in enumerate({"south": "south", "north": NEW_SITE}.items(), 21):
                images = _list_new_images(scenario, camera, DRIFT_IMAGE_COUNT, seed)
                for image, url in zip(images, cycle(urls.values())):
                    request_prediction(url, scenario.get_token(site), image)
        _wait_until_replicas_report_drift(scenario, prometheus_url)
        alerts = wait_until("the drift alert", partial(_list_drift_alerts, prometheus_url), 60)
        require_condition({site for site, _, _ in alerts} == {"north"}, f"the alerts are {alerts}")

        for pod_name in urls:
            kubectl("delete", "pod", "-n", SERVING_NAMESPACE, pod_name)
            _wait_until_replicas_report_drift(scenario, prometheus_url)
            later_alerts = _list_drift_alerts(prometheus_url)
            require_condition(alerts <= later_alerts, f"the alerts {alerts} became {later_alerts}")
    signals = ", ".join(sorted(signal for _, signal, _ in alerts))
    return (
        f"OtoflowDrift fired for north ({signals}) on {DRIFT_IMAGE_COUNT} images split between the replicas, "
        "and not for south; it kept firing while each pod was deleted in turn, and the new pods report it"
    )


def serve_adaptation(scenario):
    token = scenario.get_token(NEW_SITE)
    scenario.kubectl.apply_directory(scenario.installation_directory)
    source = scenario.generate_source(
        NEW_SITE, NEW_SITE_PATIENT_COUNT, seed=2, prevalence=NEW_SITE_PREVALENCE
    )
    scenario.upload_files(None, source, f"s3://images/{NEW_SITE}")
    environment.run_task(scenario.kubectl, "adapt", f"otoflow adapt s3://images/{NEW_SITE} --site={NEW_SITE}")
    images = _list_new_images(scenario, NEW_SITE, 10, seed=23)

    def request_predictions():
        with _forward_replicas(scenario) as urls:
            for url in urls.values():
                wait_until("the new token", lambda url=url: post_image(url, token, images[0]).is_success, 300)
            return [request_prediction(url, token, image) for image, url in zip(images, cycle(urls.values()))]

    before = request_predictions()
    version = _promote_challenger(scenario)
    after = request_predictions()
    require_condition(not any(entry["site_validated"] for entry in before), f"before: {before}")
    require_condition(
        all(entry["site_validated"] and entry["model_version"] == version for entry in after),
        f"after: {after}",
    )
    answered_before, answered_after = (
        sum(not entry["needs_review"] for entry in predictions) for predictions in (before, after)
    )
    require_condition(answered_after > max(answered_before, len(images) // 2), f"{before} became {after}")
    return (
        f"version {version}, adapted to {NEW_SITE}, passed the gate; with that site's token the replicas "
        f"answer {answered_after} of {len(images)} new images without review, up from {answered_before}"
    )


def _parse_version(output):
    return re.search(r"(?m)^(?:Registered version|Version) (\d+) ", output)[1]


def _list_new_images(scenario, camera, count, seed):
    """Return one image of each of `count` generated patients."""
    return sorted(scenario.generate_source(camera, count, seed).glob("images/*-0.jpg"))


def _promote_challenger(scenario):
    """Promote with no override, wait until the deployer reports the rollout, and return the version."""
    kubectl = scenario.kubectl

    output = scenario.run_with_registry("promote", "challenger")
    print(output)
    version = _parse_version(output)

    def get_updated_service():
        service = kubectl.get(SERVING_NAMESPACE, "inferenceservice", "otoflow")
        variable = {"name": VERSION_VARIABLE, "value": version}
        return service and variable in service["spec"]["predictor"]["model"]["env"] and service

    service = wait_until("the deployer", get_updated_service, 300)
    service["spec"]["predictor"]["minReplicas"] = REPLICA_COUNT  # As the autoscaler would.
    environment.simulate_kserve_controller(kubectl, service)
    read_log = partial(kubectl, "logs", "-n", SERVING_NAMESPACE, "deployment/deployer")
    wait_until("the deployer to see it ready", lambda: f"Version {version}: serving" in read_log(), 300)
    return version


def _list_replicas(scenario):
    """Wait until every replica is ready, and return each one's IP address by its pod's name."""

    def list_ready_pods():
        pods = scenario.kubectl.get(SERVING_NAMESPACE, "pods", "-l", "serving.kserve.io/inferenceservice")
        addresses = {
            pod["metadata"]["name"]: pod["status"]["podIP"]
            for pod in pods["items"]
            if "deletionTimestamp" not in pod["metadata"]
            and any(status["ready"] for status in pod["status"].get("containerStatuses", []))
        }
        return len(addresses) == REPLICA_COUNT and addresses

    return wait_until(f"{REPLICA_COUNT} ready replicas", list_ready_pods)


@contextmanager
def _forward_replicas(scenario):
    """Yield each replica's URL by its pod's name."""
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(scenario.kubectl.forward_port(SERVING_NAMESPACE, f"pod/{name}", 8080))
            for name in _list_replicas(scenario)
        }


def _forward_prometheus(scenario):
    return scenario.kubectl.forward_port(SERVING_NAMESPACE, f"deployment/{environment.PROMETHEUS_NAME}", 9090)


def _query_prometheus(url, expression):
    """Return the series of a PromQL expression."""
    response = httpx.get(f"{url}/api/v1/query", params={"query": expression}, timeout=60, trust_env=False)
    return response.json()["data"]["result"]


def _list_drift_alerts(url):
    """Return each firing drift alert's site, signal and start time, which an interruption would reset."""
    alerts = httpx.get(f"{url}/api/v1/alerts", timeout=60, trust_env=False).json()["data"]["alerts"]
    return {
        (alert["labels"]["site"], alert["labels"]["signal"], alert["activeAt"])
        for alert in alerts
        if (alert["labels"]["alertname"], alert["state"]) == ("OtoflowDrift", "firing")
    }


def _wait_until_replicas_report_drift(scenario, prometheus_url):
    for address in _list_replicas(scenario).values():
        expression = f'otoflow_drift_detected{{site="north", instance="{address}:8080"}} == 1'
        wait_until(expression, partial(_query_prometheus, prometheus_url, expression), 120)
