"""Entry point of the federation's long-lived processes: `python -m otoflow.flare server|site`."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from otoflow import settings
from otoflow.errors import OtoflowError
from otoflow.flare.certificates import Kit
from otoflow.flare.launchers import run_server, run_site
from otoflow.flare.lifetime import exit_with_parent, kill_descendants, run_periodically

RESCAN_SECONDS = 6 * 3600
_INGESTION_MODULE = "otoflow.flare.ingestion_worker"


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m otoflow.flare", description=__doc__)
    roles = parser.add_subparsers(dest="role", required=True)
    server = roles.add_parser("server", help="relay between the coordinator and the sites")
    server.add_argument("--listen", choices=["127.0.0.1", "0.0.0.0"], default="127.0.0.1")
    site = roles.add_parser("site", help="enrol a hospital's images, then answer the coordinator")
    site.add_argument("--policy", type=Path, required=True, help="the site's policy file")
    site.add_argument("--ready-file", type=Path, help="created once the images are enrolled")
    site.add_argument("--recipe", default="default", help="the recipe whose features are computed in advance")
    site.add_argument("--gpu", action="store_true", help="compute those features on a GPU")
    for role in (server, site):
        role.add_argument("--kit", type=Path, required=True, help="the directory with the certificate")
        role.add_argument("--parent", type=int, help="exit when the process with this id exits")
        role.add_argument("--parent-scratch", type=Path, help=argparse.SUPPRESS)
    return parser.parse_args()


def _start_ingestion(site_name: str, arguments: argparse.Namespace) -> int:
    """Ingest the site's images in a subprocess, and return its exit status. On success, schedule rescans."""
    policy_file = arguments.policy.absolute()
    working_directory = Path.cwd()
    command = [sys.executable, "-P", "-m", _INGESTION_MODULE, site_name, policy_file, arguments.recipe]
    command.append("1" if arguments.gpu else "0")
    exit_status = subprocess.call([*command, arguments.ready_file or ""])
    if exit_status == 0:
        run_periodically(lambda: subprocess.call(command, cwd=working_directory), RESCAN_SECONDS)
    return exit_status


def main(start_ingestion: Callable[[str, argparse.Namespace], int] = _start_ingestion) -> None:
    """Run a server or a site, then exit the process.

    Args:
        start_ingestion: Called with a site's name and the parsed arguments before the site connects.
            It returns an exit status, and the site starts only if that is 0.
    """
    arguments = _parse_arguments()
    workspace = Path(tempfile.mkdtemp(prefix="otoflow-flare-"))

    def exit_process(exit_status: int = 0) -> None:
        # All durable state is already on disk, so no graceful shutdown is needed.
        kill_descendants(os.getpid())
        shutil.rmtree(workspace, ignore_errors=True)
        if arguments.parent_scratch and os.getppid() != arguments.parent:
            # The parent was killed before it could delete its private keys.
            shutil.rmtree(arguments.parent_scratch, ignore_errors=True)
        os._exit(exit_status)

    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: exit_process())
    if arguments.parent:
        exit_with_parent(exit_process, arguments.parent)
    os.environ["OTOFLOW_HOME"] = str(settings.get_home_directory())  # NVFlare changes the working directory.
    try:
        kit = Kit.open(arguments.kit, arguments.role)
        kit.check_not_expired()
        if arguments.role == "server":
            exit_status = run_server(kit, workspace, arguments.listen)
        else:
            exit_status = start_ingestion(kit.name, arguments)
            if exit_status == 0:
                os.environ["HF_HUB_OFFLINE"] = "1"  # A coordinator cannot make a site download a backbone.
                exit_status = run_site(kit, workspace, arguments.policy.absolute())
    except OtoflowError as error:
        print(error, file=sys.stderr, flush=True)
        exit_status = os.EX_CONFIG
    exit_process(exit_status)


if __name__ == "__main__":
    main()
