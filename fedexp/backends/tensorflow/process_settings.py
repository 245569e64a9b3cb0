"""The settings that TensorFlow reads once, when it starts. Importing this does not start it."""

import ctypes
import os
import platform
from collections.abc import Sequence

from fedexp.backends.tensorflow.deferred_imports import defer_imports
from fedexp.core.resource_limits import count_usable_cores

# On the single-threaded executor, a block holds one of TensorFlow's inter-op threads for each
# nesting level of branches and calls. With too few threads, blocks would deadlock.
THREADS_PER_BLOCK = 16

# Keras imports these, and with them scikit-learn and pyplot, which takes over a second.
_DEFERRED_MODULES = (
    "keras.wrappers",
    "keras.visualization",
    "keras.src.visualization",
    "scipy.signal",
    "scipy.io.wavfile",
)

_XLA_FLAGS = (
    # Without it, XLA copies each hidden layer's weights in every step, to update them.
    "--xla_cpu_copy_insertion_use_region_analysis=true",
    "--xla_cpu_prefer_vector_width=512",  # where the CPU has it
)


def start_tensorflow(threads: int, gpus: bool) -> None:
    """Imports TensorFlow with `threads` for each kernel. It hides the GPUs unless `gpus` is set."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"  # the engine selects oneDNN's kernels itself
    # XLA moves its work to the device's thread pool, so each worker needs its own device and pool.
    os.environ["TF_OVERRIDE_GLOBAL_THREADPOOL"] = "1"
    add_default_flags("XLA_FLAGS", _XLA_FLAGS)
    # So that a device loads from memory what XLA has compiled for another.
    add_default_flags("TF_XLA_FLAGS", ["--tf_xla_persistent_cache_directory=ram://xla"])
    _retain_freed_memory()
    # TensorFlow writes some startup messages before it reads its log level.
    stderr_descriptor = os.dup(2)
    try:
        with open(os.devnull, "w") as null_file:
            os.dup2(null_file.fileno(), 2)
        with defer_imports(*_DEFERRED_MODULES):
            import tensorflow as tf
    finally:
        os.dup2(stderr_descriptor, 2)
        os.close(stderr_descriptor)
    tf.get_logger().setLevel("ERROR")
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(THREADS_PER_BLOCK * count_usable_cores())
    if not gpus:  # TensorFlow would reserve all their memory
        tf.config.set_visible_devices([], "GPU")
    cpu, *_ = tf.config.list_physical_devices("CPU")
    devices = [tf.config.LogicalDeviceConfiguration()] * count_usable_cores()
    tf.config.set_logical_device_configuration(cpu, devices)


def _retain_freed_memory() -> None:
    """Stops glibc from releasing each step's buffers, which the next step would fault in again.

    This matters most in a Dask worker, for which Dask sets a trim threshold of 64 KiB.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, max_mapping_count = -1, -2, -4  # the parameter IDs in malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(top_pad, 64 << 20)
        mallopt(trim_threshold, 1 << 30)
        mallopt(max_mapping_count, 0)


def add_default_flags(variable: str, defaults: Sequence[str]) -> None:
    """Adds to an environment variable each of `defaults` that the user has not set there."""
    user_flags = os.environ.get(variable, "").strip()
    if user_flags and not user_flags.startswith(
        "-"
    ):  # XLA reads this as the name of a file of flags
        return
    names = {flag.partition("=")[0] for flag in user_flags.split()}
    missing = [flag for flag in defaults if flag.partition("=")[0] not in names]
    os.environ[variable] = " ".join([*missing, user_flags]).strip()
