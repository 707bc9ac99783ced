"""Selection of the devices on which Keras computes, with TensorFlow or JAX as its backend."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from otoflow.errors import OtoflowError

CPU_DEVICE = "cpu:0"
_VISIBLE_GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"


def list_gpu_devices() -> list[str]:
    """Return the names of the GPUs that the Keras backend can use."""
    import keras

    if keras.backend.backend() == "jax":
        import jax

        if jax.default_backend() != "gpu":  # JAX raises an error for a device type that it lacks.
            return []
    return keras.distribution.list_devices("gpu")


def select_gpu_devices(count: int) -> list[str]:
    """Return the names of `count` GPUs. Too few GPUs is an error, never a fallback to the CPU."""
    if not count:
        return []
    device_names = list_gpu_devices()
    if not 0 < count <= len(device_names):
        raise OtoflowError(
            f"GPUs requested: {count}; found: {len(device_names)}. Use a pipeline whose name ends in -gpu "
            "on Kubeflow, or the extra `cuda` on your own machine, or request 0 GPUs"
        )
    return device_names[:count]


@contextmanager
def use_gpus(count: int) -> Iterator[list[str]]:
    """Yield the names of `count` GPUs. If `count` is 0, hide every GPU from CUDA within the context.

    TensorFlow otherwise allocates the memory of every GPU when it starts, even to convert a backbone.
    It reads the variable once, so if it starts within the context, it has no GPU until the process ends.
    """
    if count:
        yield select_gpu_devices(count)
        return
    previous_value = os.environ.get(_VISIBLE_GPUS_VARIABLE)
    os.environ[_VISIBLE_GPUS_VARIABLE] = "-1"
    try:
        yield []
    finally:
        del os.environ[_VISIBLE_GPUS_VARIABLE]
        if previous_value is not None:
            os.environ[_VISIBLE_GPUS_VARIABLE] = previous_value


@contextmanager
def enter_device_scope(devices: Sequence[str]) -> Iterator[None]:
    """Build and run Keras models on `devices`, which share each batch, or on the CPU if there are none."""
    import keras

    if len(devices) > 1:
        if keras.backend.backend() != "tensorflow":
            raise OtoflowError(f"{len(devices)} GPUs need KERAS_BACKEND=tensorflow; request 1 GPU")
        import tensorflow as tf

        with tf.distribute.MirroredStrategy(devices).scope():
            yield
    elif devices:  # The first GPU is the backend's default device. A scope would also pin its input threads.
        yield
    else:
        with keras.device(CPU_DEVICE):
            yield


@contextmanager
def disable_tensor_float_32() -> Iterator[None]:
    """Multiply in float32 within the context. By default, a GPU rounds factors to a 10-bit mantissa."""
    import keras

    with ExitStack() as stack:
        if keras.backend.backend() == "jax":
            import jax

            stack.enter_context(jax.default_matmul_precision("highest"))
        else:
            import tensorflow as tf

            config = tf.config.experimental
            stack.callback(
                config.enable_tensor_float_32_execution, config.tensor_float_32_execution_enabled()
            )
            config.enable_tensor_float_32_execution(False)
        yield


def should_compile_with_xla() -> bool:
    """Return `jit_compile` for Keras. JAX runs eagerly without XLA; TensorFlow has its own graph kernels."""
    import keras

    return keras.backend.backend() == "jax"
