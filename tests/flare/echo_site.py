"""A site whose request handler reverses bytes, for testing the transport without training.

Run as a script, it takes the arguments of `python -m otoflow.flare site`. It skips ingestion, and makes
NVFlare start each job through this script too, which installs `EchoHandler` in the job's process.
"""

import os
import runpy
import shlex
import sys
import time

from nvflare.app_common.job_launcher.client_process_launcher import ClientProcessJobLauncher

from otoflow.flare import executor
from otoflow.flare.__main__ import main

JOB_MODULE = "nvflare.private.fed.app.client.worker_process"


class EchoHandler:
    def __init__(self, directory):
        self.stall_marker = directory / "stalled"

    def handle_request(self, request):
        if request == b"pid":
            return str(os.getpid()).encode()
        if request == b"raise":
            raise FileNotFoundError("patient-0042.jpg")
        if request == b"stall" and not self.stall_marker.exists():
            self.stall_marker.touch()
            time.sleep(3600)
        if request == b"late":
            time.sleep(2)
        return request[::-1]


def skip_ingestion(site_name, arguments):
    if arguments.ready_file:
        arguments.ready_file.touch()
    return 0


def run_echo_site():
    get_default_command = ClientProcessJobLauncher.get_command

    def get_echo_command(*arguments):
        command = get_default_command(*arguments)
        assert f"-m {JOB_MODULE}" in command
        return command.replace(f"-m {JOB_MODULE}", f"-P {shlex.quote(__file__)} job")

    ClientProcessJobLauncher.get_command = get_echo_command
    main(start_ingestion=skip_ingestion)


def run_echo_job():
    executor.open_request_handler = EchoHandler
    runpy.run_module(JOB_MODULE, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    if sys.argv[1] == "job":
        del sys.argv[1]
        run_echo_job()
    else:
        run_echo_site()
