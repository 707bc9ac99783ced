import os
import subprocess
import sys

import pytest

from otoflow import parallel


@pytest.mark.parametrize(
    ("membership", "files", "expected_limits"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, [2]),
        ("0::/", {"cpu.max": "25000 100000\n"}, [1]),
        ("0::/", {"cpu.max": "max 100000\n"}, []),
        ("0::/pod/app", {"pod/app/cpu.max": "max 100000\n", "pod/cpu.max": "300000 100000\n"}, [3]),
        (
            "4:cpu,cpuacct:/pod/app\n3:cpuset:/",
            {"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"},
            [4],
        ),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
    ],
)
def test_cpu_limits_are_read_from_both_cgroup_versions(tmp_path, membership, files, expected_limits):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {
        "proc/self/cgroup": membership
    }
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert parallel.read_cpu_limits(tmp_path) == expected_limits


def test_a_system_without_cgroups_has_no_limit(tmp_path):
    assert parallel.read_cpu_limits(tmp_path) == []


@pytest.mark.parametrize(("limits", "expected_value"), [([8, 3], "3"), ([], None), ([128], None)])
def test_native_thread_pools_follow_the_limit_unless_the_user_sized_them(monkeypatch, limits, expected_value):
    monkeypatch.setattr(os, "environ", {"TF_NUM_INTEROP_THREADS": "5"})
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(parallel, "read_cpu_limits", lambda root: limits)
    parallel.limit_native_thread_pools()
    assert os.environ.get("OMP_NUM_THREADS") == os.environ.get("TF_NUM_INTRAOP_THREADS") == expected_value
    assert os.environ["TF_NUM_INTEROP_THREADS"] == "5"


def test_blas_obeys_the_limit():
    script = """
from otoflow import parallel
parallel.read_cpu_limits = lambda root: [1]
parallel.limit_native_thread_pools()
import numpy, threadpoolctl
print({pool["num_threads"] for pool in threadpoolctl.threadpool_info()})
"""
    environment = {name: value for name, value in os.environ.items() if "_NUM_" not in name}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "{1}\n"
