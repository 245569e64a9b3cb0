"""Helpers for tests of TensorFlow code: run-mode consistency, and devices."""

from fedexp.testing.devices import (
    create_logical_multi_gpus,
    graph_mode_test,
    skip_test_for_gpu,
    skip_test_for_multi_gpu,
)
from fedexp.testing.equality import difference
from fedexp.testing.run_modes import Example, Record, RunMode, check_consistency, in_mode

__all__ = [
    "Example",
    "Record",
    "RunMode",
    "check_consistency",
    "create_logical_multi_gpus",
    "difference",
    "graph_mode_test",
    "in_mode",
    "skip_test_for_gpu",
    "skip_test_for_multi_gpu",
]
