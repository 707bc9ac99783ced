"""Time a federated round: `python benchmarks/federation/round_overhead.py [NAME=SOURCE NAME=SOURCE]`.

It runs `otoflow federate` with the default recipe, on generated sites unless sources are given, and reads the
time between rounds from MLflow. That is a whole round: both sites' gradients, noise and ledgers, mutual TLS,
the checkpoint and the logging. The overhead is a part of it.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from otoflow.data.synthetic import CAMERAS, generate_site
from otoflow.registry.client import open_registry
from otoflow.registry.direct_reader import CHALLENGER
from otoflow.registry.versions import get_version


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sites", nargs="*", metavar="NAME=SOURCE")
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--home", help="a home whose sites have their features already, to save time")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["OTOFLOW_HOME"] = arguments.home or str(Path(temporary_directory, "home"))
        if not arguments.home:  # The trial must not be charged to the user's own ledgers.
            os.environ["XDG_STATE_HOME"] = str(Path(temporary_directory, "state"))
        for variable_name in ("OTOFLOW_STORE", "MLFLOW_TRACKING_URI"):
            os.environ.pop(variable_name, None)
        sites = arguments.sites or [
            f"{name}={generate_site(Path(temporary_directory, name), 150, CAMERAS[name], seed)}"
            for seed, name in enumerate(["north", "south"])
        ]
        command = [sys.executable, "-m", "otoflow_cli", "federate", *(f"--site={site}" for site in sites)]
        command += [f"--rounds={arguments.rounds}", "--privacy-unit=group", "--budget=16"]
        start_time = time.monotonic()
        subprocess.run(command, check=True, stdout=sys.stderr)
        total_seconds = time.monotonic() - start_time
        with open_registry() as client:
            points = client.get_metric_history(get_version(client, CHALLENGER).run_id, "epsilon")
    round_seconds = np.diff(sorted(point.timestamp for point in points)) / 1000
    print(
        f"A round: median {np.median(round_seconds):.3f} s, "
        f"95th percentile {np.quantile(round_seconds, 0.95):.3f} s, "
        f"over {len(round_seconds)} rounds. The whole command: {total_seconds:.0f} s."
    )


if __name__ == "__main__":
    main()
