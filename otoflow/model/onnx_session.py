"""Creation of ONNX Runtime sessions."""

import ctypes
import platform

import onnxruntime


def create_onnx_session(graph: bytes) -> onnxruntime.InferenceSession:
    """Return a single-threaded session. These networks are faster parallelised across images than within
    one.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    # The session keeps the file's bytes only to retry on another provider, and there is none.
    session.disable_fallback()
    session._model_bytes = None
    # Loading copies the weights several times, and glibc retains the freed memory.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    return session
