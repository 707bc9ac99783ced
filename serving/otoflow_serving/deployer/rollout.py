"""Rolls the champion out, and rolls it back if it fails.

The deployer is stateless, so it can be killed at any time. The desired version is the registry's
champion, the last healthy version is a tag of the registered model, and a rollout's progress is in the
InferenceService.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from pydantic import Field

from otoflow.errors import OtoflowError
from otoflow.promotion.events import DEPLOYMENT_TAG
from otoflow.promotion.history import PromotionHistory
from otoflow.promotion.promote import reconcile_champion_alias, revert_champion
from otoflow.registry.client import open_registry
from otoflow.registry.direct_reader import RegistryUnavailableError
from otoflow.registry.versions import find_version, get_model_directory_uri
from otoflow.serialization import ImmutableModel
from otoflow.settings import MODEL_NAME
from otoflow_serving.deployer.namespace import ClusterError
from otoflow_serving.deployer.service import (
    InferenceServiceClient,
    ModelRelease,
    RolloutStage,
    get_failure_message,
)

log = logging.getLogger(__name__)


class DeployerSettings(ImmutableModel):
    """The deployer's command-line options. Durations are in seconds."""

    artifact_root: str | None = Field(None, pattern=r"^\w+://.+")
    """Where an MLflow server that proxies artifacts stores them: its `--artifacts-destination`."""
    interval: float = Field(5, gt=0)
    ready_timeout: float = Field(600, gt=0)
    canary_percent: int = Field(10, ge=0, lt=100)
    canary_seconds: float = Field(300, ge=0)


class RolloutFailedError(Exception):
    """The version did not become ready, or did not stay ready."""


class RolloutSupersededError(Exception):
    """Another version became champion."""


@dataclass(frozen=True)
class Deployer:
    service: InferenceServiceClient
    settings: DeployerSettings
    clock: Callable[[], float] = time.monotonic
    sleep: Callable[[float], None] = time.sleep

    def run(self) -> None:
        """Reconcile forever. While MLflow or Kubernetes is down, or the disk is full, nothing is changed."""
        last_error = ""
        is_first_pass = True
        while True:
            try:
                self.reconcile(reapply=is_first_pass)  # The template may have changed.
                last_error = ""
                is_first_pass = False
            except (OtoflowError, OSError) as error:
                if str(error) != last_error:
                    last_error = str(error)
                    log.warning("%s", last_error)
            self.sleep(self.settings.interval)

    def reconcile(self, *, reapply: bool = False) -> None:
        """Gate a change of the champion alias, and complete any pending rollout.

        Args:
            reapply: Apply the manifest even if the service already runs the champion.
        """
        with open_registry() as client, suppress(RolloutSupersededError):
            version = reconcile_champion_alias(client)
            if not version:
                return
            champion = self._create_release(client, version)
            served = self._get_served_release(client)
            if champion == served and not reapply and self.service.is_current(self.service.read(), champion):
                return
            try:
                self._run_rollout(client, champion, served)
            except RolloutFailedError as failure:
                self._abort_rollout(client, champion, served, str(failure))
                return
            except ClusterError as error:
                if error.is_refusal and served and served.version != champion.version:
                    self._abort_rollout(client, champion, served, str(error))
                    return
                self._record_state(client, champion, str(error))
                raise
            self._record_state(client, champion, "serving")
            if served and served.version != champion.version:
                self._record_state(client, served, f"replaced by version {champion.version}")
            # This comes last, because the steps above are not retried once the tag is set.
            client.set_registered_model_tag(MODEL_NAME, self._served_tag, champion.version)

    def _run_rollout(self, client: MlflowClient, release: ModelRelease, served: ModelRelease | None) -> None:
        # A rollback skips the canary: it is urgent, and its version has served before.
        is_upgrade = release != served and not PromotionHistory.read(client).is_restored
        canary_percent = self.settings.canary_percent if is_upgrade else 0
        for stage in self.service.plan_stages(release, served, canary_percent):
            self._run_stage(client, release, stage)

    def _run_stage(self, client: MlflowClient, release: ModelRelease, stage: RolloutStage) -> None:
        """Apply `stage` and wait until it is ready. A canary must stay ready for `canary_seconds`."""
        self.service.apply_stage(stage)
        self._record_state(client, release, "rolling out")
        deadline = self.clock() + self.settings.ready_timeout
        while not stage.is_ready(live_service := self.service.read()):
            if self.clock() >= deadline:
                raise RolloutFailedError(
                    f"not ready within {self.settings.ready_timeout:g} s: {get_failure_message(live_service)}"
                )
            self._wait_interval(client, release)
        if stage.is_canary:
            self._record_state(client, release, f"canary at {self.settings.canary_percent}%")
            deadline = self.clock() + self.settings.canary_seconds
            while self.clock() < deadline:
                self._wait_interval(client, release)
                if not stage.is_ready(live_service := self.service.read()):
                    raise RolloutFailedError(
                        f"its canary stopped being ready: {get_failure_message(live_service)}"
                    )

    def _wait_interval(self, client: MlflowClient, release: ModelRelease) -> None:
        """Sleep for one interval. Raise RolloutSupersededError if `release` is no longer the champion."""
        self.sleep(self.settings.interval)
        # A rollout needs no MLflow to finish, or to be undone.
        with suppress(MlflowException, RegistryUnavailableError):
            champion = reconcile_champion_alias(client)
            if champion and str(champion.version) != release.version:
                self._record_state(client, release, f"abandoned for version {champion.version}")
                raise RolloutSupersededError

    def _abort_rollout(
        self,
        client: MlflowClient,
        failed_release: ModelRelease,
        served_release: ModelRelease | None,
        reason: str,
    ) -> None:
        """Revert to `served_release`. Without one, the service is unchanged and the next pass waits again."""
        self._record_state(client, failed_release, reason)
        if served_release and served_release.version != failed_release.version:
            if not self.service.is_current(self.service.read(), served_release):
                self.service.apply_stage(self.service.plan_stages(served_release)[0])
            revert_champion(client, failed_release.version, served_release.version, reason)

    def _create_release(self, client: MlflowClient, version: ModelVersion) -> ModelRelease:
        uri = get_model_directory_uri(client, version)
        if uri.startswith("mlflow-artifacts:"):
            if not self.settings.artifact_root:
                raise OtoflowError(
                    f"KServe cannot read {uri}; give the deployer MLflow's --artifacts-destination as "
                    "--artifact-root"
                )
            uri = self.settings.artifact_root.rstrip("/") + urlsplit(uri).path
        return ModelRelease(str(version.version), uri)

    def _get_served_release(self, client: MlflowClient) -> ModelRelease | None:
        version_number = client.get_registered_model(MODEL_NAME).tags.get(self._served_tag)
        version = find_version(client, version_number) if version_number else None
        return self._create_release(client, version) if version else None

    @property
    def _served_tag(self) -> str:
        return f"served.{self.service.namespace.name}.{self.service.name}"

    def _record_state(self, client: MlflowClient, release: ModelRelease, state: str) -> None:
        """Write `state` on the version and log it, unless it is already there, as it is on a retry."""
        state = state[:5000]
        with suppress(MlflowException):
            if client.get_model_version(MODEL_NAME, release.version).tags.get(DEPLOYMENT_TAG) == state:
                return
            client.set_model_version_tag(MODEL_NAME, release.version, DEPLOYMENT_TAG, state)
        log.info("Version %s: %s", release.version, state)
