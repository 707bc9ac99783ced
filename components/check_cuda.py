"""Fail the build of a CUDA image unless TensorFlow loads its CUDA libraries. It needs no GPU and no driver.

TensorFlow runs the same check only when it finds a GPU, and then skips the GPU if a library is missing.
"""

import ctypes
import os
import sys
from pathlib import Path

os.environ["TF_CPP_VMODULE"] = "dso_loader=1"  # Logs each library, and the reason for a failure.

import tensorflow as tf

LOADER_SYMBOL = "_ZN3tsl8internal9DsoLoader22TryDlopenCUDALibrariesEv"
"""`absl::Status tsl::internal::DsoLoader::TryDlopenCUDALibraries()`, which has no Python binding."""
STATUS_OK = 1
"""The machine word that represents `absl::OkStatus()`."""


class Status(ctypes.Structure):
    # The padding makes ctypes return the structure through memory, as C++ does for absl::Status.
    _fields_ = (("value", ctypes.c_size_t), ("padding", ctypes.c_size_t * 3))


def main() -> None:
    framework = ctypes.CDLL(Path(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2"))
    load_libraries = framework[LOADER_SYMBOL]
    load_libraries.restype = Status
    if load_libraries().value != STATUS_OK:
        sys.exit("TensorFlow cannot load the CUDA libraries named above; install the extra `cuda`")
    print(f"TensorFlow {tf.__version__} loads its CUDA libraries")


if __name__ == "__main__":
    main()
