"""Permitted connections. NetworkPolicies are evaluated by their specification, with no CNI plugin."""

from ipaddress import ip_address, ip_network
from itertools import permutations

NORTH, SOUTH, SERVING = "otoflow-site-north", "otoflow-site-south", "otoflow-serving"
TASK, UNRELATED_POD, DNS = "otoflow-pipelines/task", "default/stranger", "kube-system/dns"
PUBLIC_SERVER, INTERNET = "192.0.2.7", "198.51.100.1"
UNRESTRICTED_ENDPOINTS = {TASK, UNRELATED_POD, DNS, PUBLIC_SERVER, INTERNET}
PORTS = (22, 53, 80, 443, 5000, 5432, 6443, 8002, 8080, 8081, 9000)

PUBLIC_PORTS = {
    "otoflow/flare": {8002},
    f"{SERVING}/otoflow-predictor": {8080, 8081},
    f"{SOUTH}/predictor": {8080, 8081},
}
ALLOWED_CONNECTIONS = {
    f"{NORTH}/site": {f"{NORTH}/minio": {9000}, "otoflow/flare": {8002}},
    f"{NORTH}/minio": {},
    f"{SOUTH}/site": {f"{SOUTH}/minio": {9000}, "otoflow/flare": {8002}, PUBLIC_SERVER: {443}},
    f"{SOUTH}/minio": {},
    f"{SOUTH}/predictor": {f"{SOUTH}/minio": {9000}},
    "otoflow/flare": {},
    "otoflow/minio": {},
    "otoflow/postgres": {},
    "otoflow/mlflow": {"otoflow/postgres": {5432}, "otoflow/minio": {9000}},
    f"{SERVING}/otoflow-predictor": {"otoflow/minio": {9000}},
    f"{SERVING}/deployer": {"otoflow/mlflow": {5000}}
    | {name: {443, 6443} for name in UNRESTRICTED_ENDPOINTS},
    TASK: PUBLIC_PORTS | {"otoflow/minio": {9000}, "otoflow/mlflow": {5000}},
    UNRELATED_POD: PUBLIC_PORTS,
    DNS: PUBLIC_PORTS,
    PUBLIC_SERVER: PUBLIC_PORTS,
    INTERNET: PUBLIC_PORTS,
}
"""Every pod may also connect to DNS on port 53. Nothing else is allowed."""


def matches_selector(selector, labels):
    expressions = selector.get("matchExpressions", [])
    assert all(expression["operator"] == "In" for expression in expressions)
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(expression["key"]) in expression["values"] for expression in expressions
    )


class NetworkPolicyEvaluator:
    """Evaluates NetworkPolicies. An endpoint is a pod's `namespace/name` or an external IP address."""

    def __init__(self, objects, labels):
        self.policies = [manifest for manifest in objects if manifest["kind"] == "NetworkPolicy"]
        self.labels = labels

    def allows_connection(self, source, target, port):
        return self._allows_direction(source, "egress", "to", target, port) and self._allows_direction(
            target, "ingress", "from", source, port
        )

    def _allows_direction(self, endpoint, direction, side, remote_endpoint, port):
        namespace = endpoint.partition("/")[0]
        applicable_policies = [
            entry["spec"]
            for entry in self.policies
            if entry["metadata"]["namespace"] == namespace
            and direction.title() in entry["spec"]["policyTypes"]
            and matches_selector(entry["spec"]["podSelector"], self.labels[endpoint])
        ]
        return not applicable_policies or any(
            (not rule.get("ports") or port in [entry["port"] for entry in rule["ports"]])
            and (
                not rule.get(side)
                or any(self._matches_peer(peer, namespace, remote_endpoint) for peer in rule[side])
            )
            for policy in applicable_policies
            for rule in policy.get(direction, [])
        )

    def _matches_peer(self, peer, policy_namespace, endpoint):
        namespace, is_pod, _ = endpoint.partition("/")
        if not is_pod:
            return "ipBlock" in peer and ip_address(endpoint) in ip_network(peer["ipBlock"]["cidr"])
        same_namespace = {"matchLabels": {"kubernetes.io/metadata.name": policy_namespace}}
        return (
            "ipBlock" not in peer
            and matches_selector(
                peer.get("namespaceSelector", same_namespace), {"kubernetes.io/metadata.name": namespace}
            )
            and matches_selector(peer.get("podSelector", {}), self.labels[endpoint])
        )


def test_exactly_the_connections_in_the_table_are_allowed(cluster_objects, pod_templates):
    labels = {name: template["metadata"]["labels"] for name, template in pod_templates.items()}
    # The untrusted pod has a trusted pod's label, which must grant nothing in another namespace.
    labels |= {TASK: {}, UNRELATED_POD: {"app": "site"}, DNS: {"k8s-app": "kube-dns"}}
    assert set(ALLOWED_CONNECTIONS) == set(labels) | UNRESTRICTED_ENDPOINTS
    network = NetworkPolicyEvaluator(cluster_objects, labels)
    for source, target in permutations(ALLOWED_CONNECTIONS, 2):
        if not {source, target} <= UNRESTRICTED_ENDPOINTS:
            expected = ALLOWED_CONNECTIONS[source].get(target, set()) | ({53} if target == DNS else set())
            assert {port for port in PORTS if network.allows_connection(source, target, port)} == expected, (
                source,
                target,
            )
