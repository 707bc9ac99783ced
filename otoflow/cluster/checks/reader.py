"""A Kubernetes client that sends only GET requests, to the cluster of one kubeconfig file."""

import json
from collections.abc import Callable
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Any

import yaml
from kubernetes import client, config
from urllib3.exceptions import HTTPError

from otoflow.errors import OtoflowError

type Manifest = dict[str, Any]

_TIMEOUT_SECONDS = 30


class ForbiddenError(OtoflowError):
    """The kubeconfig's user may not read a resource."""


class ClusterReader:
    def __init__(self, kubeconfig: Path, context: str | None = None) -> None:
        if not kubeconfig.is_file():
            raise OtoflowError(f"the kubeconfig {kubeconfig} is not a file; give its path with --kubeconfig")
        try:
            # `persist_config` would write refreshed tokens back to the file.
            self._client = config.new_client_from_config(str(kubeconfig), context, persist_config=False)
        except (config.ConfigException, yaml.YAMLError, ValueError, TypeError, AttributeError) as error:
            # A YAML error quotes the file, which holds credentials.
            cause = error if isinstance(error, config.ConfigException) else "it is not a kubeconfig"
            raise OtoflowError(
                f"{kubeconfig} cannot be used: {cause}; check --kubeconfig and --context"
            ) from None
        self._core_api = client.CoreV1Api(self._client)
        self._group_api = client.CustomObjectsApi(self._client)

    @cached_property
    def server_version(self) -> str:
        return self._send_request(client.VersionApi(self._client).get_code).get("gitVersion", "")

    @cached_property
    def nodes(self) -> list[Manifest]:
        return self._send_request(self._core_api.list_node)["items"]

    @cached_property
    def active_pods(self) -> list[Manifest]:
        """The pods of all namespaces that have not terminated."""
        selector = "status.phase!=Succeeded,status.phase!=Failed"
        return self._send_request(self._core_api.list_pod_for_all_namespaces, field_selector=selector)[
            "items"
        ]

    def get_namespace(self, name: str) -> Manifest:
        """Return the namespace `name`, or an empty dictionary if it does not exist."""
        return self._send_request(self._core_api.read_namespace, name)

    def get_secret(self, namespace: str, name: str) -> Manifest:
        """Return the Secret `name`, or an empty dictionary if it does not exist."""
        return self._send_request(self._core_api.read_namespaced_secret, name, namespace)

    def find_config_maps(self, name: str) -> list[Manifest]:
        """Return the ConfigMaps called `name` in all namespaces."""
        selector = f"metadata.name={name}"
        return self._send_request(self._core_api.list_config_map_for_all_namespaces, field_selector=selector)[
            "items"
        ]

    def list_objects(self, api_version: str, plural: str, field_selector: str = "") -> list[Manifest]:
        """Return the objects of a resource in all namespaces, or none if the cluster lacks that resource."""
        group, version = api_version.split("/")
        method = self._group_api.list_cluster_custom_object
        return self._send_request(method, group, version, plural, field_selector=field_selector).get(
            "items", []
        )

    def list_kinds(self, api_version: str) -> set[str]:
        """Return the kinds that the cluster serves in `api_version`, such as "serving.kserve.io/v1beta1"."""
        response = self._send_request(self._group_api.get_api_resources, *api_version.split("/"))
        return {resource["kind"] for resource in response.get("resources", [])}

    def _send_request(self, method: Callable[..., Any], *arguments: str, **options: str) -> Manifest:
        """Return the JSON response of an API method, or an empty dictionary for a missing resource."""
        host = self._client.configuration.host
        try:
            # Parsing into the client's model classes takes longer, and fails on fields that it predates.
            response = method(
                *arguments, **options, _preload_content=False, _request_timeout=_TIMEOUT_SECONDS
            )
            return json.loads(response.data)
        except client.ApiException as error:
            if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.SERVICE_UNAVAILABLE) and arguments:
                return {}
            if error.status == HTTPStatus.FORBIDDEN:
                raise ForbiddenError(_get_status_message(error)) from None
            raise OtoflowError(
                f"{host} answered {error.status} {error.reason}; check the credentials in --kubeconfig"
            ) from None
        except (HTTPError, ValueError) as error:
            raise OtoflowError(f"no Kubernetes API answers at {host} ({error}); check --kubeconfig") from None


def _get_status_message(error: Any) -> str:
    try:
        return json.loads(error.body)["message"]
    except ValueError, LookupError, TypeError:  # A proxy's error page.
        return f"HTTP {error.status} {error.reason}"
