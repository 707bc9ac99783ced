"""The allowlist of commands and jobs that a site accepts from the server."""

import json
from io import BytesIO
from zipfile import ZipFile

from nvflare.apis.fl_context import FLContext
from nvflare.apis.workspace import Workspace
from nvflare.lighter.tool_consts import NVFLARE_SIG_FILE, NVFLARE_SUBMITTER_CRT_FILE
from nvflare.private.fed.client import scheduler_cmds, training_cmds
from nvflare.private.fed.client.client_req_processors import ClientRequestProcessors
from nvflare.private.fed.utils.app_deployer import AppDeployer

from otoflow.flare.job import APP_DOCUMENTS

_JOB_COMMANDS = (
    scheduler_cmds.CheckResourceProcessor,
    scheduler_cmds.CancelResourceProcessor,
    scheduler_cmds.StartJobProcessor,
    training_cmds.DeployProcessor,
    training_cmds.NotifyJobStatusProcessor,
    training_cmds.ClientStatusProcessor,
    training_cmds.AbortAppProcessor,
    training_cmds.DeleteRunNumberProcessor,
)


def restrict_admin_commands() -> None:
    """Remove the shell, environment, log and shutdown commands from this process.

    Denying them in `authorization.json` is not enough: a site consults that file only for requests that the
    server has marked as needing it.
    """
    processors = ClientRequestProcessors.request_processors
    processors[:] = [processor for processor in processors if isinstance(processor, _JOB_COMMANDS)]


class AllowlistAppDeployer(AppDeployer):
    """Deploys only the job that `job.py` defines. NVFlare's own code and class checks run afterwards."""

    def deploy(
        self,
        workspace: Workspace,
        job_id: str,
        job_meta: dict,
        app_name: str,
        app_data: bytes,
        fl_ctx: FLContext,
    ) -> str | None:
        return find_rejection_reason(app_data) or super().deploy(
            workspace, job_id, job_meta, app_name, app_data, fl_ctx
        )


def find_rejection_reason(app_archive: bytes) -> str | None:
    """Return the reason for rejecting the zip archive `app_archive`, or None if it is allowed."""
    with ZipFile(BytesIO(app_archive)) as archive:
        for entry in archive.infolist():
            if entry.is_dir() or entry.filename.rpartition("/")[2] in (
                NVFLARE_SIG_FILE,
                NVFLARE_SUBMITTER_CRT_FILE,
            ):
                continue
            if entry.filename not in APP_DOCUMENTS:
                return "the job carries code or other files, and this site runs only what is installed"
            if json.loads(archive.read(entry)) != APP_DOCUMENTS[entry.filename]:
                return "the job names a class or a setting that this site does not allow"
    return None
