"""The endpoint beyond its limits. Each benchmark exits with an error if the endpoint fails its checks."""

import asyncio
import io
import statistics
import sys
import time
from collections import Counter, defaultdict, deque
from functools import partial

import psutil
import uvloop
from PIL import Image

from benchmarks.serving import load
from otoflow.images.limits import MAX_BYTES
from otoflow_cli.terminal import print_table

HEALTH_REQUEST = b"GET /v2/health/ready HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
METRICS_REQUEST = b"GET /metrics HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
MAX_GROWTH_MB = 5
MEMORY_CAP_BYTES = 2 * 2**30
PROBE_SECONDS = 1
"""Kubernetes' default timeout for a probe."""


def measure_overload(model, image_directory, seconds=600):
    """Send open-loop traffic at twice the capacity: requests do not wait for earlier responses."""
    requests = [
        load.build_v1_request(image)
        for image in load.load_jpegs(image_directory, load.TYPICAL_IMAGE_SIZE, 256)
    ]
    latencies, memory, idle = defaultdict(list), [], deque()

    async def send_prediction(request):
        sent_at = time.perf_counter()
        try:  # Connections are used in rotation; otherwise the server closes those that stay idle.
            send = idle.popleft() if idle else await load.connect_http(server.port)
            status = str(await send(request))
            idle.append(send)
        except OSError, EOFError, RuntimeError:
            status = "dropped"
        latencies["predict", status].append(time.perf_counter() - sent_at)

    async def send_probe(kind, request):
        """On a connection of its own, as Kubernetes' are."""
        sent_at = time.perf_counter()
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(request)
        status = (await reader.read())[9:12].decode() or "dropped"
        writer.close()
        latencies[kind, status].append(time.perf_counter() - sent_at)

    async def run_periodically(period, action):
        started = time.perf_counter()
        for number in range(int(seconds / period)):
            await asyncio.sleep(started + (number + 1) * period - time.perf_counter())
            action(number)

    async def generate_overload(rate):
        async with asyncio.TaskGroup() as group:
            start = group.create_task
            start(
                run_periodically(
                    1 / rate, lambda index: start(send_prediction(requests[index % len(requests)]))
                )
            )
            start(run_periodically(0.5, lambda _: start(send_probe("health", HEALTH_REQUEST))))
            start(run_periodically(15, lambda _: start(send_probe("metrics", METRICS_REQUEST))))
            start(run_periodically(seconds / 10, lambda _: memory.append(server.read_memory_mb("VmRSS"))))

    with load.run_server(load.build_serve_command(model), requests[0]) as server:
        capacity = max(load.generate_load(server.port, requests, load.CLIENT_COUNT, 1)[0] for _ in range(3))
        uvloop.run(generate_overload(2 * capacity))
    print(f"Capacity {capacity:.0f} images/s. MB after each tenth of {seconds:.0f} s at twice that:")
    print(*(f"{size:.0f}" for size in memory))
    print_table(
        ("request", "status", "count", "median ms", "99th percentile ms", "slowest ms"),
        [
            (
                kind,
                status,
                str(len(durations)),
                *(
                    f"{1000 * sorted(durations)[int(quantile * (len(durations) - 1))]:.0f}"
                    for quantile in (0.5, 0.99, 1)
                ),
            )
            for (kind, status), durations in sorted(latencies.items())
        ],
    )
    expected = {("predict", "200"), ("predict", "503"), ("health", "200"), ("metrics", "200")}
    _exit_on_failures(
        {
            "the statuses were not those expected": set(latencies) != expected,
            "memory grew": max(memory[5:]) > max(memory[:5]) + MAX_GROWTH_MB,
            "refusals were slow": statistics.median(latencies["predict", "503"] or [0]) > 0.1,
            "a health check was slow": max(latencies["health", "200"], default=0) > PROBE_SECONDS,
        }
    )


def measure_upload_memory(model, image_directory, seconds=3):
    """Measure memory under the largest uploads. The JPEG is padded, so its pixels add little."""
    [small_image] = load.load_jpegs(image_directory, load.TYPICAL_IMAGE_SIZE, 1)
    image = small_image.ljust(MAX_BYTES, b"\0")
    grpc_port = load.find_free_port()
    rows = []
    is_as_expected = True
    request_builders = {
        "V1": load.build_v1_request,
        "form upload": load.build_form_request,
        "V2 JSON": load.build_v2_request,
    }
    request_builders |= {
        "V2 binary": partial(load.build_v2_request, binary=True),
        "gRPC": load.build_grpc_request,
    }

    async def generate_overload(connect, port, request):
        statuses, deadline = Counter(), time.perf_counter() + seconds

        async def run_client():
            send = await connect(port)
            while time.perf_counter() < deadline:
                statuses[await send(request)] += 1

        await asyncio.gather(*(run_client() for _ in range(load.CLIENT_COUNT)))
        return statuses

    for transport, build in request_builders.items():
        with load.run_server(
            load.build_serve_command(model, "--grpc-port", str(grpc_port)), load.build_v1_request(small_image)
        ) as server:
            target = (
                (load.connect_grpc, grpc_port) if transport == "gRPC" else (load.connect_http, server.port)
            )
            idle_mb, statuses = (
                server.read_memory_mb("VmRSS"),
                uvloop.run(generate_overload(*target, build(image))),
            )
            sizes = idle_mb, server.read_memory_mb(), server.read_memory_mb("VmRSS")
            rows.append(
                (transport, str(statuses[200]), str(statuses[503]), *(f"{size:.0f}" for size in sizes))
            )
            is_as_expected &= statuses[200] > 0 and set(statuses) <= {200, 503}
    print_table(("call", "answered", "refused", "MB before", "peak MB", "MB after"), rows)
    _exit_on_failures({"a way of calling got no answer, or an unexpected status": not is_as_expected})


def measure_decoding_memory(model, image_directory, seconds=None):
    """Measure memory while 8 sites at once send small files that decode to the largest images.

    The kernel denies the server any private memory beyond the cap (RLIMIT_DATA), touched or not.
    """
    [small_image] = load.load_jpegs(image_directory, load.TYPICAL_IMAGE_SIZE, 1)
    cases = {
        "WebP, 64 megapixels": (_encode_plain_image("RGBA", 8000, "WEBP", lossless=True, method=0), 400),
        "WebP, 49 megapixels": (_encode_plain_image("RGBA", 7000, "WEBP", lossless=True, method=0), 200),
        "PNG with alpha, 64 megapixels": (_encode_plain_image("RGBA", 8000, "PNG", compress_level=1), 200),
        "Progressive JPEG, 64 megapixels": (_encode_plain_image("CMYK", 8000, "JPEG", progressive=True), 200),
    }

    async def send_from_all_sites(port, image):
        senders = [await load.connect_http(port) for _ in range(8)]
        requests = (
            load.build_http_request(load.PREDICT_PATH, image, "image/*", X_Otoflow_Site=f"site-{index}")
            for index in range(8)
        )
        return await asyncio.gather(*(send(request) for send, request in zip(senders, requests, strict=True)))

    rows, is_as_expected = [], True
    for name, (image, expected_status) in cases.items():
        with load.run_server(load.build_serve_command(model), load.build_v1_request(small_image)) as server:
            server.process.rlimit(psutil.RLIMIT_DATA, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))
            statuses = set(uvloop.run(send_from_all_sites(server.port, image)))
            sizes = server.read_memory_mb(), server.read_memory_mb("VmRSS")
        rows.append((name, str(len(image)), " ".join(map(str, statuses)), *(f"{size:.0f}" for size in sizes)))
        is_as_expected &= statuses == {expected_status}
    print_table(("image", "bytes", "status", "peak MB", "MB after"), rows)
    _exit_on_failures({"an image got an unexpected status": not is_as_expected})


def _encode_plain_image(mode, side, image_format, **options):
    file = io.BytesIO()
    Image.new(mode, (side, side), (200, 90, 80, 128)).save(file, image_format, **options)
    return file.getvalue()


def _exit_on_failures(failure_conditions):
    failures = [fault for fault, present in failure_conditions.items() if present]
    if failures:
        sys.exit(f"The endpoint failed under load: {'; '.join(failures)}")
