"""Starts a pipeline on Kubeflow, once or on a schedule."""

import contextlib
import io
import ssl
import tempfile
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kfp
from kfp_server_api import ApiException
from urllib3.exceptions import HTTPError

from otoflow.errors import OtoflowError
from otoflow_pipelines.task_images import TaskImages

EXPERIMENT_NAME = "otoflow"


@dataclass(frozen=True)
class KubeflowClient:
    host: str
    namespace: str
    task_images: TaskImages
    token: str | None = None
    ca_file: Path | None = None
    """The certificate authority that signed the host's certificate, if it is not a public one."""

    def submit_pipeline(self, pipeline: Any, arguments: dict[str, Any], schedule: str | None = None) -> str:
        """Start a run, or with a five-field cron `schedule` a recurring one, and return its URL in the UI."""
        if schedule and len(schedule.split()) != 5:
            raise OtoflowError(f'the schedule "{schedule}" needs five cron fields, such as "0 2 * * 0"')
        with self.connect() as client, self.compile_package(pipeline) as package_path:
            job_options = {
                "experiment_id": self.get_experiment_id(client),
                "pipeline_package_path": package_path,
                "params": arguments,
            }
            if schedule:
                # Kubeflow's cron has a leading field for seconds.
                recurring_run = client.create_recurring_run(
                    job_name=f"{pipeline.name} ({schedule})",
                    cron_expression=f"0 {schedule}",
                    no_catchup=True,
                    **job_options,
                )
                return self.get_recurring_run_url(recurring_run)
            run_name = f"{pipeline.name} {time.strftime('%Y-%m-%d %H:%M')}"
            run = client.run_pipeline(job_name=run_name, **job_options)
            return f"{self.host}/#/runs/details/{run.run_id}"

    def get_recurring_run_url(self, recurring_run: Any) -> str:
        return f"{self.host}/#/recurringrun/details/{recurring_run.recurring_run_id}"

    def get_experiment_id(self, client: kfp.Client) -> str:
        """Return the id of otoflow's experiment, creating it if it does not exist."""
        experiment_id = client.create_experiment(EXPERIMENT_NAME, namespace=self.namespace).experiment_id
        if not experiment_id:  # The client parses any page, such as a login form, as an empty response.
            raise OtoflowError(
                f"{self.host} answered, but not as the Pipelines API does; check the address (it often ends "
                "in /pipeline) and KF_PIPELINES_TOKEN"
            )
        return experiment_id

    @contextlib.contextmanager
    def compile_package(self, pipeline: Any) -> Iterator[str]:
        """Yield the path of a temporary file with the YAML of `pipeline`, which names `task_images`."""
        with tempfile.TemporaryDirectory() as directory:
            path = str(Path(directory, "pipeline.yaml"))
            kfp.compiler.Compiler().compile(self.task_images.configure_pipeline(pipeline), path)
            yield path

    @contextlib.contextmanager
    def connect(self) -> Iterator[kfp.Client]:
        """Yield KFP's client. Its errors are converted to OtoflowError, and its output is discarded."""
        if not self.host.startswith(("http://", "https://")):
            raise OtoflowError(f'"{self.host}" is not an address; give one like https://HOST/pipeline')
        if self.ca_file:
            _check_ca_file(self.ca_file)
        try:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                client = kfp.Client(
                    self.host,
                    namespace=self.namespace,
                    existing_token=self.token,
                    ssl_ca_cert=self.ca_file and str(self.ca_file),
                )
            with contextlib.redirect_stdout(io.StringIO()):
                yield client
        except ApiException as error:
            remedy = "check the address and --namespace"
            if error.status in (401, 403):
                remedy = (
                    "check --namespace, and set KF_PIPELINES_TOKEN to the output of "
                    f"`kubectl -n {self.namespace} create token default-editor`"
                )
            raise OtoflowError(
                f"Kubeflow at {self.host} answered {error.status} {error.reason}: "
                f"{str(error.body)[:300]}; {remedy}"
            ) from None
        except HTTPError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise OtoflowError(
                    f"the certificate of {self.host} is not trusted ({getattr(error, 'reason', error)}); set "
                    "KF_PIPELINES_CA_FILE or --ca-file to the PEM file of its certificate authority"
                ) from None
            raise OtoflowError(f"Kubeflow at {self.host} cannot be reached: {error}") from None


def _check_ca_file(path: Path) -> None:
    try:
        ssl.create_default_context(cafile=path)
    except OSError as error:
        raise OtoflowError(
            f"{path} is not a readable PEM certificate ({error.strerror}); correct "
            "KF_PIPELINES_CA_FILE or --ca-file"
        ) from None
