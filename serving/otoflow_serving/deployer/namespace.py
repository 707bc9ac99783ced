"""Gets and applies Kubernetes objects by name, which is all that the deployer's Role allows."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from kubernetes import config
from kubernetes.client import ApiClient, ApiException
from kubernetes.dynamic import DynamicClient
from urllib3.exceptions import HTTPError

from otoflow.errors import OtoflowError

JsonObject = dict[str, Any]
FIELD_MANAGER = "otoflow-deployer"
_POD_NAMESPACE_PATH = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class ClusterError(OtoflowError):
    """A Kubernetes request failed. `status` is its HTTP status, or None if there was no response."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """Whether the API server rejected the request itself, so that a retry would fail too."""
        # Server-side apply reports a field that the resource's schema lacks with status 500.
        return self.status in (400, 403, 404, 422) or "field not declared in schema" in str(self)


@dataclass(frozen=True)
class NamespaceClient:
    """A Kubernetes API client that is scoped to one namespace."""

    client: ApiClient
    name: str

    @classmethod
    def connect(cls, name: str | None, kubeconfig: str | None) -> Self:
        """Return a client for the pod's service account, or for `kubeconfig`. The default kubeconfig is
        never used.
        """
        if kubeconfig and not name:
            raise OtoflowError("with --kubeconfig, give the --namespace too")
        try:
            if kubeconfig and name:
                return cls(config.new_client_from_config(kubeconfig), name)
            config.load_incluster_config()
        except config.ConfigException as error:
            raise OtoflowError(
                f"cannot reach Kubernetes ({error}); run in a pod, or give --kubeconfig"
            ) from None
        return cls(ApiClient(), name or _POD_NAMESPACE_PATH.read_text().strip())

    def get(self, api_version: str, plural: str, name: str) -> JsonObject:
        """Return the object, or an empty dict if it does not exist."""
        try:
            return self._send_request("GET", api_version, plural, name)
        except ClusterError as error:
            if error.status == 404:
                return {}
            raise

    def apply(self, plural: str, manifest: JsonObject, *, dry_run: bool = False) -> None:
        """Apply `manifest` with server-side apply. `plural` is the name of its resource type."""
        self._send_request(
            "PATCH",
            manifest["apiVersion"],
            plural,
            manifest["metadata"]["name"],
            body=manifest,
            content_type="application/apply-patch+yaml",
            field_manager=FIELD_MANAGER,
            force_conflicts="true",
            dry_run="All" if dry_run else None,
        )

    def _send_request(
        self, method: str, api_version: str, plural: str, name: str, **request: Any
    ) -> JsonObject:
        path = f"/apis/{api_version}/namespaces/{self.name}/{plural}/{name}"
        # Unlike ApiClient.call_api, this interface is the same in every release. Paths need no API discovery.
        client = DynamicClient(self.client, discoverer=lambda *_: None)
        try:
            return json.loads(
                client.request(method, path, serialize=False, _request_timeout=30, **request).data
            )
        except ApiException as error:
            message = f"Kubernetes refused {method} {path}: {_get_status_message(error):.1000}"
            raise ClusterError(message, error.status) from None
        except HTTPError as error:
            raise ClusterError(f"Kubernetes does not answer: {error}") from None


def _get_status_message(error: ApiException) -> str:
    """Return the message of the response's Status object, or the whole body if it is not one."""
    try:
        return str(json.loads(error.body)["message"])
    except ValueError, KeyError, TypeError:
        return str(error.body or error.reason)
