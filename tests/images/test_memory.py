import struct
import subprocess
import sys
import threading

import pytest
from PIL import Image

from otoflow.images.decode import decode_image
from otoflow.images.limits import UnreadableImageError
from otoflow.images.memory import MemoryBudget
from tests.images.test_decode import encode_image

CAPPED_SCRIPT = """
import ctypes, re, resource, sys
from concurrent.futures import ThreadPoolExecutor
from otoflow.images import decode, memory

ctypes.CDLL(None).mallopt(-3, 2**20)  # M_MMAP_THRESHOLD, so that freed buffers go back to the kernel.
ctypes.CDLL(None).mallopt(-8, 1)  # M_ARENA_MAX
decode.DECODING_MEMORY = memory.MemoryBudget(int(sys.argv[1]) * 2**20, exempt_bytes=0)
data = sys.stdin.buffer.read()
decode.decode_image(data, 32)
used_bytes = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
cap_bytes = used_bytes + 200 * 2**20  # Eight stacks of 8 MiB, and two images.
resource.setrlimit(resource.RLIMIT_DATA, (cap_bytes, cap_bytes))
with ThreadPoolExecutor(8) as pool:
    list(pool.map(decode.decode_image, [data] * 8, [32] * 8))
"""


def test_a_reservation_blocks_until_memory_is_free_unless_it_is_exempt():
    budget, admitted = MemoryBudget(capacity_bytes=100, exempt_bytes=10), threading.Event()

    def reserve_half():
        with budget.reserve(50):
            admitted.set()

    with pytest.raises(ZeroDivisionError), budget.reserve(95):
        threading.Thread(target=reserve_half, daemon=True).start()
        with budget.reserve(10):
            assert not admitted.wait(0.1)
        raise ZeroDivisionError
    assert admitted.wait(30)


def test_a_webp_too_large_for_the_budget_is_refused_from_its_header():
    data = bytearray(encode_image(Image.new("RGB", (16, 16)), "WEBP", lossless=True))
    struct.pack_into("<I", data, 21, 7999 | 7999 << 14)
    with pytest.raises(UnreadableImageError, match=r"8000x8000 needs more than 768 MiB.*50 megapixels"):
        decode_image(bytes(data), 64)


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA to cover mapped memory")
def test_concurrent_decodes_fit_a_memory_cap_only_within_the_budget():
    data = encode_image(Image.new("RGBA", (2400, 2400), (200, 90, 80, 128)), "WEBP", lossless=True, method=0)
    exit_statuses = [
        subprocess.run(
            [sys.executable, "-c", CAPPED_SCRIPT, budget_mib], input=data, capture_output=True
        ).returncode
        for budget_mib in ("100", "9999")
    ]
    assert exit_statuses[0] == 0 and exit_statuses[1] != 0
