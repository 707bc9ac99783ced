"""Shared code of the rows of `make bench`: inputs, peers' environments, resource measurement and results."""

import os
import platform
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import psutil

from otoflow.parallel import get_core_count

OTOFLOW = Path(sys.executable).with_name("otoflow")
_EXCLUDED_VARIABLES = ("OTOFLOW_STORE", "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI")
"""A benchmark never writes to the user's own store or registry."""
_INSTRUCTION_SETS = {
    "amx_bf16": "AMX",
    "avx512_bf16": "AVX-512 with bfloat16",
    "avx512f": "AVX-512",
    "avx2": "AVX2",
    "sve": "SVE",
    "asimd": "NEON",
}
"""By flag in /proc/cpuinfo, widest first."""


@dataclass(frozen=True)
class BenchmarkResult:
    work: str
    unit: str
    measured: float
    measured_mb: float
    must: float | None
    aim: float | None
    """`must` and `aim` are minimum ratios or, where there is no peer, maximum seconds."""
    peer: float | None = None
    peer_mb: float | None = None
    peer_name: str = ""
    note: str = ""
    as_accurate: bool = True
    """Speed that costs accuracy meets no goal."""

    @property
    def ratio(self) -> float | None:
        """The speed-up of otoflow over its peer, or None without a peer."""
        if self.peer is None:
            return None
        return self.peer / self.measured if self.unit == "s" else self.measured / self.peer

    def meets_goal(self, goal: float) -> bool:
        return self.as_accurate and (self.measured <= goal if self.ratio is None else self.ratio >= goal)


@dataclass(frozen=True)
class ResourceUsage:
    wall_seconds: float
    cpu_seconds: float
    peak_mb: float
    """The largest sampled sum of resident sizes, which counts a shared library once for each process."""
    stdout: str
    steps: dict[str, tuple[float, float]]
    """The CPU seconds and peak MB of each pipeline step, as last sampled."""


def measure_command(command: list[object], **variables: object) -> ResourceUsage:
    """Run `command` with these environment `variables`, and return the usage of its whole process tree."""
    environment = {name: value for name, value in os.environ.items() if name not in _EXCLUDED_VARIABLES}
    environment |= {name: str(value) for name, value in variables.items()}
    ended = threading.Event()
    rss_samples = [0]
    steps = {}

    def sample_usage(process: psutil.Process) -> None:
        while not ended.wait(min(0.005 * len(rss_samples), 0.2)):
            with suppress(psutil.Error):
                rss_by_process = {
                    member: member.memory_info().rss / 2**20 for member in [process, *process.children(True)]
                }
                rss_samples.append(sum(rss_by_process.values()))
                for member, size in rss_by_process.items():
                    match member.cmdline():
                        case [*_, "--function_to_execute", step]:
                            steps[step] = sum(member.cpu_times()[:2]), max(size, steps.get(step, (0, 0))[1])

    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.monotonic()
        with subprocess.Popen(
            list(map(str, command)), env=environment, stdout=stdout, stderr=stderr
        ) as child:
            threading.Thread(target=sample_usage, args=[psutil.Process(child.pid)], daemon=True).start()
            _, status, usage = os.wait4(child.pid, 0)
        wall = time.monotonic() - start
        ended.set()
        stdout.seek(0), stderr.seek(0)
        if status:
            raise RuntimeError(f"{' '.join(child.args)} failed:\n{stderr.read()[-3000:]}")
        return ResourceUsage(wall, usage.ru_utime + usage.ru_stime, max(rss_samples), stdout.read(), steps)


def describe_processor() -> str:
    """Return the processor's model, core count and widest vector instruction set, which every ratio needs."""
    cpu_info = Path("/proc/cpuinfo")
    text = cpu_info.read_text() if cpu_info.exists() else ""
    model = re.search(r"model name\s*: (.*)", text)
    flags = set(text.split())
    instruction_set = next((name for flag, name in _INSTRUCTION_SETS.items() if flag in flags), None)
    return (
        f"{model[1] if model else platform.processor()}, {get_core_count()} cores, "
        f"{instruction_set or platform.machine()}"
    )


def create_peer_environment(name: str, *requirements: str | Path, base_python: str = sys.executable) -> Path:
    """Return the interpreter of an environment with only `requirements`, which are arguments of `uv pip`."""
    uv = Path(sys.executable).with_name("uv")
    directory = Path(sys.prefix, "peers", name)
    python = directory / "bin" / "python"
    if not python.exists():
        subprocess.run([uv, "venv", "--quiet", "--python", base_python, directory], check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--python", python, *requirements], check=True)
    return python


@dataclass(frozen=True)
class BenchmarkContext:
    work_directory: Path
    data_directory: Path | None = None
    """A directory whose subdirectories are sources. Without one, images are generated."""
    is_quick: bool = False
    """Whether to extrapolate plain Keras's training time from fewer epochs, and to skip fine-tuning."""

    @cached_property
    def sources(self) -> list[Path]:
        if self.data_directory:
            return sorted(path for path in self.data_directory.resolve().iterdir() if path.is_dir())
        from otoflow.data.synthetic import CAMERAS, generate_site

        return [
            generate_site(self.work_directory / "images" / name, 280, CAMERAS[name], seed)
            for seed, name in enumerate(["north", "south"])
        ]

    def get_home(self) -> Path:
        """Return a home whose challenger is the default recipe's model for the sources."""
        home = self.work_directory / "home"
        if not home.exists():
            measure_command([OTOFLOW, "run", *self.sources], OTOFLOW_HOME=home)
        return home

    def get_model_directory(self) -> Path:
        return next(self.get_home().glob("mlartifacts/**/data/model"))
