"""Starts a server and generates load. Requests are built once, since the clients share the server's cores."""

import asyncio
import base64
import io
import itertools
import json
import re
import socket
import statistics
import struct
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil
import uvloop
from PIL import Image

from otoflow.images.decode import SUFFIXES

PREDICT_PATH, EXPLAIN_PATH = "/v1/models/otoflow:predict", "/v1/models/otoflow:explain"
CLIENT_COUNT = 16
TYPICAL_IMAGE_SIZE, LARGE_IMAGE_SIZE = (720, 720), (4000, 3000)


def load_jpegs(image_directory, size, count=32):
    paths = sorted(path for path in image_directory.rglob("*") if path.suffix.lower() in SUFFIXES)
    images = []
    for path in paths[:: max(1, len(paths) // count)][:count]:
        Image.open(path).convert("RGB").resize(size).save(file := io.BytesIO(), "JPEG", quality=90)
        images.append(file.getvalue())
    return images


def build_serve_command(model, *options):
    return [sys.executable, "-m", "otoflow_cli", "serve", "--model", str(model), *options, "--port"]


def build_http_request(path, body, content_type="application/json", **headers):
    fields = {"Host": "localhost", "Content-Type": content_type, "Content-Length": len(body)} | headers
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in fields.items())
    return f"POST {path} HTTP/1.1\r\n{lines}\r\n".encode() + body


def build_v1_request(*images, path=PREDICT_PATH):
    return build_http_request(
        path,
        json.dumps({"instances": [{"b64": base64.b64encode(image).decode()} for image in images]}).encode(),
    )


def build_form_request(image):
    head = b'--edge\r\nContent-Disposition: form-data; name="image"; filename="ear.jpg"\r\n\r\n'
    return build_http_request(
        PREDICT_PATH, head + image + b"\r\n--edge--\r\n", "multipart/form-data; boundary=edge"
    )


def build_v2_request(image, binary=False):
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1]}
    if not binary:
        body = json.dumps({"inputs": [tensor | {"data": [base64.b64encode(image).decode()]}]}).encode()
        return build_http_request("/v2/models/otoflow/infer", body)
    head = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": 4 + len(image)}}]}).encode()
    body = head + struct.pack("<I", len(image)) + image
    return build_http_request(
        "/v2/models/otoflow/infer",
        body,
        "application/octet-stream",
        Inference_Header_Content_Length=len(head),
    )


async def connect_http(port):
    """Return a function that sends one request and returns its status."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def send_request(request):
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(re.search(rb"content-length: (\d+)", head, re.IGNORECASE)[1]))
        return int(head[9:12])

    return send_request


async def connect_grpc(port):
    from grpc import StatusCode, aio

    infer = aio.insecure_channel(f"127.0.0.1:{port}").unary_unary(
        "/inference.GRPCInferenceService/ModelInfer"
    )

    async def send_request(request):
        try:
            await infer(request)
        except aio.AioRpcError as error:
            return 503 if error.code() is StatusCode.UNAVAILABLE else error.code().name
        return 200

    return send_request


def build_grpc_request(image):
    from kserve.protocol.grpc.grpc_predict_v2_pb2 import ModelInferRequest

    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [image]}}
    return ModelInferRequest(model_name="otoflow", inputs=[tensor]).SerializeToString()


def generate_load(port, requests, client_count, seconds, connect=connect_http):
    """Return requests per second and the median latency in ms, with closed-loop clients."""
    request_cycle, latencies = itertools.cycle(requests), []

    async def run_client(deadline):
        send_request = await connect(port)
        while (sent_at := time.perf_counter()) < deadline:
            if (status := await send_request(next(request_cycle))) != 200:
                raise RuntimeError(f"the server answered {status}")
            latencies.append(time.perf_counter() - sent_at)

    async def run_clients():
        started_at = time.perf_counter()
        await asyncio.gather(*(run_client(started_at + seconds) for _ in range(client_count)))
        return len(latencies) / (time.perf_counter() - started_at), 1000 * statistics.median(latencies)

    return uvloop.run(run_clients())


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@dataclass
class BenchmarkServer:
    process: psutil.Popen
    port: int
    first_response_seconds: float = 0

    def read_memory_mb(self, field="VmHWM"):
        """Return the `field` of /proc status in MB, with live children. The default is peak resident
        memory.
        """
        total = 0
        for process in (self.process, *self.process.children(recursive=True)):
            with suppress(OSError, TypeError), open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
                total += int(re.search(rf"{field}:\s*(\d+)", status.read())[1])
        return total * 1024 / 1e6


@contextmanager
def run_server(command, request):
    """Start `command PORT`, and measure the time to its first response."""
    port, started_at = find_free_port(), time.perf_counter()
    server = BenchmarkServer(
        psutil.Popen([*command, str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), port
    )

    async def wait_for_first_response():
        while server.process.poll() is None:
            with suppress(ConnectionError):
                return await (await connect_http(port))(request)
            await asyncio.sleep(0.01)
        return None

    try:
        if uvloop.run(wait_for_first_response()) != 200:
            raise RuntimeError(f"no answer from {' '.join(command)}")
        server.first_response_seconds = time.perf_counter() - started_at
        yield server
    finally:
        server.process.terminate()
        server.process.wait()
