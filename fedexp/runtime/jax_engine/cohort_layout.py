"""The rules that assign clients to devices, groups and lanes. They never read a clock."""

from collections.abc import Iterator
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import jaxprs_in_params

from fedexp.backends.jax.jax_backend import PROBE_SIZES, create_shape_struct
from fedexp.core.ir.local_function import LocalFunction
from fedexp.core.types.definitions import get_tensor_types
from fedexp.core.types.values import Array
from fedexp.runtime.jax_engine.device_set import DeviceSet
from fedexp.runtime.jax_engine.program_analysis import ProgramAnalysis

# The intermediate values of one group's step. This much work saturates the device, and a larger
# group would only wait longer for its largest client.
_MAX_GROUP_BYTES = {"cpu": 2**24, "accelerator": 2**33}
_MAX_GROUP_MEMORY_FRACTION = 0.25


class CohortLayout(NamedTuple):
    """Each device runs `group_count` groups in turn, and a group has `group_size` lanes."""

    device_count: int
    group_count: int
    group_size: int

    @property
    def lane_count(self) -> int:
        return self.device_count * self.group_count * self.group_size

    def assign_lanes(self, batch_counts: Array, may_sort: bool) -> tuple[Array, Array]:
        """Returns each lane's client index, and whether the lane is active.

        An inactive lane repeats a client, so that its inputs are valid. With `may_sort`, clients
        of similar `batch_counts` share a group, and the groups are dealt to the devices in turn.
        """
        client_count, lanes = len(batch_counts), np.arange(self.lane_count)
        if not may_sort or self.lane_count == self.group_size:
            return np.minimum(lanes, client_count - 1), lanes < client_count
        lanes = lanes.reshape(self.group_count, self.device_count, -1).swapaxes(0, 1).ravel()
        order = np.argsort(-batch_counts, kind="stable")
        return order[np.minimum(lanes, client_count - 1)], lanes < client_count


def round_up_size(size: int) -> int:
    """Rounds up to 4, 5, 6 or 7 times a power of two, so that few shapes are compiled."""
    step = 1 << max(int(size).bit_length() - 3, 0)
    return max(ceil(size / step) * step, 1)


def plan_layout(client_count: int, max_group_size: int, device_count: int) -> CohortLayout:
    """Returns the layout with the fewest groups, of equal size, for a padded cohort."""
    lanes_per_device = ceil(round_up_size(client_count) / device_count)
    group_count = ceil(lanes_per_device / max_group_size)
    return CohortLayout(device_count, group_count, ceil(lanes_per_device / group_count))


def compute_max_group_size(analysis: ProgramAnalysis, devices: DeviceSet) -> int:
    """Returns how many clients run side by side on each of `devices`."""
    client_bytes = 1.0
    for step in (step for stage in analysis.plan.stages for step in stage.work):
        source = analysis.sources.get(step.inputs[0]) if step.inputs else None
        for function in step.op.functions:
            step_bytes = _estimate_bytes(function, source.batch_size if source else 0)
            client_bytes = max(client_bytes, step_bytes)
    max_bytes = _MAX_GROUP_BYTES["cpu" if devices.is_cpu else "accelerator"]
    return max(
        int(min(max_bytes, _MAX_GROUP_MEMORY_FRACTION * devices.memory_limit) / client_bytes), 1
    )


def _estimate_bytes(function: LocalFunction, batch_size: int) -> float:
    """The total size of the function's values. It is extrapolated from the existing traces."""
    leaf_types = get_tensor_types(function.type.parameter) if function.type.parameter else ()

    def measure_bytes(size: int) -> int:
        trace = function.traced.trace(*(create_shape_struct(leaf, size) for leaf in leaf_types))
        return sum(_iterate_value_bytes(trace.jaxpr.jaxpr))

    low, high = map(measure_bytes, PROBE_SIZES)
    return low + (high - low) * (batch_size - PROBE_SIZES[0]) / (PROBE_SIZES[1] - PROBE_SIZES[0])


def _iterate_value_bytes(jaxpr: Any) -> Iterator[int]:
    for equation in jaxpr.eqns:
        values = [var.aval for var in equation.outvars if hasattr(var.aval, "dtype")]
        yield sum(prod(value.shape) * value.dtype.itemsize for value in values)
        for inner_jaxpr in jaxprs_in_params(equation.params):
            yield from _iterate_value_bytes(inner_jaxpr)
