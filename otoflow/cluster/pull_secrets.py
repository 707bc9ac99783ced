"""References to the Secret with which nodes pull otoflow's container images from a private registry."""

import json
from pathlib import Path
from typing import Any

from otoflow.cluster.kustomize import write_yaml
from otoflow.serialization import load_yaml

SECRET_NAME_PATTERN = r"^([a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?)?$"
"""A Secret's name, or the empty string for none."""


def create_pull_secret_patches(secret_name: str) -> list[dict[str, Any]]:
    """Return the Kustomize patches that give every pod the pull secret `secret_name`, if it is not empty."""
    if not secret_name:
        return []
    targets_by_path = {
        "/spec/template/spec/imagePullSecrets": {"kind": "Deployment|StatefulSet|Job"},
        # KServe creates the predictor's pods. They inherit the pull secrets of their service account.
        "/imagePullSecrets": {"kind": "ServiceAccount", "name": "predictor"},
    }
    return [
        {
            "target": target,
            "patch": json.dumps([{"op": "add", "path": path, "value": [{"name": secret_name}]}]),
        }
        for path, target in targets_by_path.items()
    ]


def add_pull_secret(manifests_directory: Path, secret_name: str) -> None:
    """Give every pod in a bundle's copy of the manifests the pull secret `secret_name`, if it is not empty.

    A hospital replaces `manifests/` at each renewal. It keeps its own kustomization, whose patches win.
    """
    if secret_name:
        path = manifests_directory / "common/kustomization.yaml"
        component = load_yaml(path.read_bytes(), str(path))
        component["patches"] += create_pull_secret_patches(secret_name)
        write_yaml(path, "The settings of every pod, with the installation's pull secret.", component)
