from types import SimpleNamespace
from unittest import SkipTest

import pytest
import tensorflow as tf

from fedexp import testing


def compute_square(x):
    return x * x


def test_graph_mode_test_uses_a_new_graph_only_during_the_call():
    @testing.graph_mode_test
    def get_mode(argument):
        """Its docstring."""
        return argument, tf.executing_eagerly(), tf.compat.v1.get_default_graph()

    assert get_mode(1)[:2] == (1, False)
    assert get_mode(1)[2] is not get_mode(1)[2]
    assert tf.executing_eagerly()
    assert (get_mode.__name__, get_mode.__doc__) == ("get_mode", "Its docstring.")


@pytest.mark.parametrize(
    ("decorator", "min_gpu_count"),
    [(testing.skip_test_for_gpu, 1), (testing.skip_test_for_multi_gpu, 2)],
)
def test_gpu_skip_decorator_counts_logical_gpus_at_call_time(decorator, min_gpu_count, monkeypatch):
    test = decorator(compute_square)
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda _: [0] * (min_gpu_count - 1))
    assert (test(3), test.__name__) == (9, "compute_square")
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda _: [0] * min_gpu_count)
    with pytest.raises(SkipTest, match="skip GPU test"):
        test(3)


def test_create_logical_multi_gpus_splits_only_a_single_gpu(monkeypatch):
    machine = SimpleNamespace(gpus=[], splits=[])
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: machine.gpus)
    monkeypatch.setattr(
        tf.config,
        "set_logical_device_configuration",
        lambda *arguments: machine.splits.append(arguments),
    )
    with pytest.raises(ValueError, match="Physical GPU is not detected"):
        testing.create_logical_multi_gpus()
    for machine.gpus in (["a", "b"], ["a"]):
        testing.create_logical_multi_gpus(64)
    assert machine.splits == [("a", [tf.config.LogicalDeviceConfiguration(64)] * 2)]
