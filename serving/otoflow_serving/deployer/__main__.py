"""The deployer's entry point."""

import argparse
import logging
import signal
import sys
import time
from pathlib import Path

from otoflow import settings
from otoflow.errors import OtoflowError
from otoflow_serving.deployer.namespace import NamespaceClient
from otoflow_serving.deployer.rollout import Deployer, DeployerSettings
from otoflow_serving.deployer.service import InferenceServiceClient


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m otoflow_serving.deployer", description="Keep an InferenceService on the champion."
    )
    parser.add_argument(
        "--template", type=Path, required=True, help="the InferenceService, with no storageUri"
    )
    parser.add_argument("--namespace", help="default: the pod's own")
    parser.add_argument("--kubeconfig", help="for running outside the cluster")
    parser.add_argument("--heartbeat", type=Path, help="a file to touch at each poll, for a liveness probe")
    for name, field in DeployerSettings.model_fields.items():
        parser.add_argument(f"--{name.replace('_', '-')}", default=field.default, help="default: %(default)s")
    arguments = vars(parser.parse_args())
    template = arguments.pop("template")
    namespace = arguments.pop("namespace")
    kubeconfig = arguments.pop("kubeconfig")
    heartbeat = arguments.pop("heartbeat")

    def sleep_with_heartbeat(seconds: float) -> None:
        if heartbeat:
            heartbeat.touch()
        time.sleep(seconds)

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("otoflow_serving").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # PID 1 has no default signal handler.
    try:
        rollout_settings = DeployerSettings.from_values(arguments, "options")
        if not settings.get_tracking_server_uri():
            raise OtoflowError("set MLFLOW_TRACKING_URI to the registry that the cluster follows")
        service = InferenceServiceClient.from_template(
            NamespaceClient.connect(namespace, kubeconfig), template
        )
        Deployer(service, rollout_settings, sleep=sleep_with_heartbeat).run()
    except (OtoflowError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
