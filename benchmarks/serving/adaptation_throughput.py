"""Serving with ten adapted sites, against none.

    python benchmarks/serving/adaptation_throughput.py MODEL SOURCE

SOURCE holds labelled images. Both servers get the same requests from ten sites, in alternating rounds.
"""

import argparse
import base64
import itertools
import json
import statistics
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.serving import load
from otoflow.model.directory import ModelDirectory
from otoflow.operations.adaptation_run import AdaptationRequest, adapt_model, write_adapted_model
from otoflow.registry.lookup import open_model

SITES = [f"site-{index}" for index in range(10)]


def adapt_to_all_sites(base: ModelDirectory, source: Path, directory: Path) -> ModelDirectory:
    """Give each site a copy of one adaptation, since the cost of an answer does not depend on the values."""
    outcome = adapt_model(
        base, AdaptationRequest(SITES[0], [str(source)], is_local=True), directory / SITES[0]
    )
    model = outcome.model
    for site in SITES[1:]:
        model = write_adapted_model(model, outcome.adaptation.replace(site=site), [], directory / site)
    return model


def measure_round(server: load.BenchmarkServer, requests: list[bytes], seconds: float) -> tuple[float, float]:
    """Return images per second, and images per CPU second of the server."""
    initial_cpu_seconds = sum(server.process.cpu_times()[:2])
    counter = itertools.count()

    async def open_connection(port: int):
        send = await load.connect_http(port)

        async def count_and_send(request: bytes) -> int:
            next(counter)
            return await send(request)

        return count_and_send

    rate, _ = load.generate_load(server.port, requests, load.CLIENT_COUNT, seconds, open_connection)
    return rate, next(counter) / (sum(server.process.cpu_times()[:2]) - initial_cpu_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("source", type=Path)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=2)
    arguments = parser.parse_args()
    images = load.load_jpegs(arguments.source, load.TYPICAL_IMAGE_SIZE, 31)
    bodies = [
        json.dumps({"instances": [{"b64": base64.b64encode(image).decode()}]}).encode() for image in images
    ]
    requests = [
        load.build_http_request(load.PREDICT_PATH, body, X_Otoflow_Site=site)
        for body in bodies
        for site in SITES
    ]

    with TemporaryDirectory() as temporary_directory, ExitStack() as stack:
        base = open_model(arguments.model)
        models = base, adapt_to_all_sites(base, arguments.source, Path(temporary_directory))
        commands = [load.build_serve_command(model.path, "--grpc-port", "0") for model in models]
        servers = [stack.enter_context(load.run_server(command, requests[0])) for command in commands]
        rounds = [
            [measure_round(server, requests, arguments.seconds) for server in servers]
            for _ in range(1 + arguments.rounds)
        ][1:]
    for index, unit in enumerate(("images per second", "images per CPU second of the server")):
        base_rates, adapted_rates = ([results[side][index] for results in rounds] for side in (0, 1))
        ratios = [second / first for first, second in zip(base_rates, adapted_rates, strict=True)]
        low, median, high = statistics.quantiles(ratios)
        print(
            f"{unit}: {statistics.median(base_rates):.1f} with no adaptation, "
            f"{statistics.median(adapted_rates):.1f} with {len(SITES)}; "
            f"median ratio {median:.1%}, quartiles {low:.1%} to {high:.1%}"
        )


if __name__ == "__main__":
    main()
