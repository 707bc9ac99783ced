"""Creates otoflow's MLflow service accounts: `python -m otoflow.cluster.registry_users URL PASSWORDS`."""

import os
import sys
from pathlib import Path

from mlflow.server.auth.client import AuthServiceClient

from otoflow.cluster.readiness import wait_for_url
from otoflow.registry.client import get_experiment_id, open_registry, suppress_mlflow_errors
from otoflow.settings import MODEL_NAME

_ALREADY_EXISTS = "RESOURCE_ALREADY_EXISTS"


def provision_registry_users(url: str, password_directory: Path) -> None:
    """Create the users `pipeline` and `deployer`, with edit rights. Other accounts may only read.

    The administrator creates the registered model first, so that no other user owns it.
    """
    wait_for_url(f"{url}/health")
    os.environ |= {
        "MLFLOW_TRACKING_URI": url,
        "MLFLOW_TRACKING_USERNAME": "admin",
        "MLFLOW_TRACKING_PASSWORD": (password_directory / "admin").read_text(),
    }
    with open_registry() as client:
        with suppress_mlflow_errors(_ALREADY_EXISTS):
            client.create_registered_model(MODEL_NAME)
        editable_resources = [("registered_model", MODEL_NAME), ("experiment", get_experiment_id(client))]
    auth_client = AuthServiceClient(url)
    for user in ("pipeline", "deployer"):
        password = (password_directory / user).read_text()
        with suppress_mlflow_errors(_ALREADY_EXISTS):
            auth_client.create_user(user, password)
        auth_client.update_user_password(user, password)
        for resource in editable_resources:
            with suppress_mlflow_errors(_ALREADY_EXISTS):
                auth_client.grant_user_permission(user, *resource, "EDIT")


if __name__ == "__main__":
    provision_registry_users(sys.argv[1], Path(sys.argv[2]))
