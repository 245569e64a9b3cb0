"""Test decorators for TensorFlow's graph mode and GPUs.

Listing devices initializes TensorFlow, so the decorators list them only when the test runs.
TensorFlow is imported on use, so that `fedexp.testing` can be imported without it.
"""

from collections.abc import Callable
from functools import wraps
from unittest import SkipTest


def graph_mode_test[**P, R](test: Callable[P, R]) -> Callable[P, R]:
    """Decorates `test` to run in a new default `tf.Graph`, with eager execution off."""

    @wraps(test)
    def run_in_graph(*args: P.args, **kwargs: P.kwargs) -> R:
        import tensorflow as tf

        with tf.Graph().as_default():
            return test(*args, **kwargs)

    return run_in_graph


def skip_test_for_gpu[**P, R](test: Callable[P, R]) -> Callable[P, R]:
    """Decorates `test` to raise `unittest.SkipTest` if TensorFlow has a logical GPU."""
    return _skip_if_gpu_count_reaches(1, "skip GPU test", test)


def skip_test_for_multi_gpu[**P, R](test: Callable[P, R]) -> Callable[P, R]:
    """Decorates `test` to raise `unittest.SkipTest` if TensorFlow has several logical GPUs."""
    return _skip_if_gpu_count_reaches(2, "skip GPU test: there are several logical GPUs", test)


def create_logical_multi_gpus(memory_limit: int = 128) -> None:
    """Splits a single physical GPU into two logical GPUs. With several GPUs it does nothing.

    Call it before any other TensorFlow operation.

    Args:
        memory_limit: The memory of each logical GPU, in MB.

    Raises:
        ValueError: If there is no physical GPU.
    """
    import tensorflow as tf

    gpus = tf.config.list_physical_devices("GPU")
    if not gpus:
        raise ValueError("Physical GPU is not detected.")
    if len(gpus) == 1:
        configuration = tf.config.LogicalDeviceConfiguration(memory_limit=memory_limit)
        tf.config.set_logical_device_configuration(gpus[0], [configuration, configuration])


def _skip_if_gpu_count_reaches[**P, R](
    gpu_count: int, reason: str, test: Callable[P, R]
) -> Callable[P, R]:
    @wraps(test)
    def run_or_skip_test(*args: P.args, **kwargs: P.kwargs) -> R:
        import tensorflow as tf

        if len(tf.config.list_logical_devices("GPU")) >= gpu_count:
            raise SkipTest(reason)
        return test(*args, **kwargs)

    return run_or_skip_test
