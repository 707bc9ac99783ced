"""Launchers for NVFlare's server and client processes."""

import itertools
import logging
import os
import shlex
import sys
import time
from argparse import Namespace
from pathlib import Path
from types import ModuleType

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_context import FLContext
from nvflare.fuel.f3.mpm import MainProcessMonitor
from nvflare.private.fed.app.client import client_train
from nvflare.private.fed.app.server import server_train

from otoflow.errors import OtoflowError
from otoflow.flare.certificates import PROJECT_NAME, Kit
from otoflow.flare.executor import POLICY_VARIABLE
from otoflow.flare.job_allowlist import restrict_admin_commands
from otoflow.flare.lifetime import run_periodically
from otoflow.flare.workspace import write_server_workspace, write_site_workspace

SINGLE_INTRAOP_THREAD_ENVIRONMENT = {"TF_NUM_INTRAOP_THREADS": "1"}
"""Patients are processed in parallel, one per core, so intra-op parallelism would only add overhead."""


def run_server(kit: Kit, workspace: Path, listen_host: str) -> int:
    """Run NVFlare's server on the interface `listen_host` until it stops, and return its exit status."""
    write_server_workspace(kit, workspace, listen_host)
    return _run_program(
        server_train, Namespace(workspace=str(workspace), fed_server="fed_server.json", set=[])
    )


def run_site(kit: Kit, workspace: Path, policy_file: Path) -> int:
    """Wait for the server, run NVFlare's client until it stops, and return its exit status."""
    os.environ[POLICY_VARIABLE] = str(policy_file)
    os.environ.update(SINGLE_INTRAOP_THREAD_ENVIRONMENT | os.environ)
    _wait_for_server(kit)
    write_site_workspace(kit, workspace)
    restrict_admin_commands()
    settings = [f"uid={kit.name}", "heart_beat_interval=2"]
    arguments = Namespace(workspace=str(workspace), fed_client="fed_client.json", local_rank=0, set=settings)
    return _run_program(client_train, arguments)


def _wait_for_server(kit: Kit) -> None:
    """Block until a handshake succeeds, and print each new error. NVFlare would retry without a message."""
    last_message = ""
    for attempt in itertools.count():
        try:
            kit.perform_handshake()
            return
        except OtoflowError as error:
            if str(error) != last_message:
                last_message = str(error)
                print(f"waiting: {last_message}", file=sys.stderr, flush=True)
        time.sleep(min(0.1 * attempt, 10))


def _run_program(program: ModuleType, arguments: Namespace) -> int:
    arguments.set += ["secure_train=true", f"org={PROJECT_NAME}", "config_folder=config"]
    # NVFlare joins a job's command line with spaces and splits it again, as a shell would.
    sys.executable = shlex.quote(sys.executable)
    return MainProcessMonitor.run(main_func=program.main, run_dir=arguments.workspace, args=arguments) or 0


class RevocationListWatcher(FLComponent):
    """Disables the sites that the server's kit lists as removed, without a restart.

    `kit` is the kit's directory. NVFlare passes it by name, from the configuration in `workspace.py`.
    """

    def __init__(self, kit: str) -> None:
        super().__init__()
        self._kit = Path(kit)

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type != EventType.SYSTEM_START:
            return
        engine = fl_ctx.get_engine()
        disabled_sites: set[str] = set()

        def disable_revoked_sites() -> None:
            try:
                newly_revoked = set(Kit.open(self._kit).removed_sites) - disabled_sites
                if newly_revoked:
                    engine.disable_clients(sorted(newly_revoked))
                    disabled_sites.update(newly_revoked)
            except (OtoflowError, OSError) as error:
                logging.getLogger(__name__).error("cannot apply the list of removed sites: %s", error)

        run_periodically(disable_revoked_sites, 2)
