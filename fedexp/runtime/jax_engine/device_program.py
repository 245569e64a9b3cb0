"""One program on the JAX engine's devices: its inputs, its executables, and its calls."""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from fedexp.compiler.communication import count_bytes
from fedexp.compiler.stages import Leaf
from fedexp.core.client_store import BatchPlanner
from fedexp.core.errors import raise_assertion_error
from fedexp.core.types.definitions import FunctionType, flatten_type
from fedexp.core.types.values import Array, Leaves, unflatten_value
from fedexp.runtime.compilation_cache import get_or_compile
from fedexp.runtime.jax_engine.cohort_layout import (
    CohortLayout,
    compute_max_group_size,
    plan_layout,
)
from fedexp.runtime.jax_engine.compiled_function import CompiledFunction, is_packable
from fedexp.runtime.jax_engine.device_batches import DeviceStores
from fedexp.runtime.jax_engine.device_set import DeviceSet
from fedexp.runtime.jax_engine.host_values import build_result_part, flatten_argument, load_lanes
from fedexp.runtime.jax_engine.program_analysis import ProgramAnalysis
from fedexp.runtime.jax_engine.program_tracer import ProgramInputs, ProgramTracer
from fedexp.runtime.outcome import Outcome, PendingCall
from fedexp.runtime.topology import Traffic


class _Executable(NamedTuple):
    """Equivalent programs share it, so it refers to no program's leaves."""

    function: CompiledFunction
    error_messages: list[str]


class DeviceProgram:
    """Runs the program of `analysis`, whose type is `signature`, on `devices`."""

    def __init__(
        self,
        analysis: ProgramAnalysis,
        signature: FunctionType,
        devices: DeviceSet,
        stores: DeviceStores,
    ) -> None:
        self._analysis, self._signature = analysis, signature
        self._devices, self._stores = devices, stores
        self._constants = [
            devices.put_array(analysis.constants[x]) for x in analysis.device_constants
        ]
        self._max_group_size = compute_max_group_size(analysis, devices)
        self._bytes_up = sum(count_bytes(stage.sent) or 0 for stage in analysis.plan.stages)
        self._bytes_down = sum(count_bytes(stage.broadcast) or 0 for stage in analysis.plan.stages)
        self._client_bytes = count_bytes(leaf for leaf in analysis.parameters if leaf.varies) or 0
        # The first part is a process's state, which the next round takes from the device.
        state = {leaf for part in analysis.plan.results[:1] for leaf in part}
        self._host_results = [x for x in analysis.results if x not in state and _is_scalar(x)]
        self._device_results = [x for x in analysis.results if x not in self._host_results]
        self._executables: dict[Hashable, _Executable] = {}

    def start_call(self, argument: Any, client_count: int, is_lazy: bool) -> PendingCall:
        """Enqueues a call. With `is_lazy`, large results stay on the device."""
        analysis, plan = self._analysis, self._analysis.plan
        layout = plan_layout(client_count, self._max_group_size, self._devices.count)
        self._devices.check_memory({"the cohort's inputs": layout.lane_count * self._client_bytes})
        host_values = flatten_argument(argument, self._signature, plan, client_count)
        inputs, lanes = self._build_inputs(host_values, layout, client_count)
        leaves = jax.tree.leaves(inputs)
        executable = self._get_executable(inputs, leaves, layout, client_count)
        wait_for_host_results, device_results = executable.function.start_call(leaves)
        values = dict(zip(self._device_results, device_results, strict=True))
        build_part = partial(build_result_part, values, lanes=lanes, is_lazy=is_lazy)
        parts = list(zip(plan.results, flatten_type(self._signature.result), strict=True))
        first_parts = [build_part(*part) for part in parts[:1]]

        def wait_for_outcome() -> Outcome:
            error_code, *packed = wait_for_host_results()
            if error_code:
                raise_assertion_error(executable.error_messages[error_code - 1])
            values.update(zip(self._host_results, packed, strict=True))
            other_parts = [build_part(*part) for part in parts[1:]]
            result = unflatten_value([*first_parts, *other_parts], self._signature.result)
            traffic = Traffic([client_count * self._bytes_up], [client_count * self._bytes_down])
            return Outcome(result, traffic, ("jax",) * analysis.has_client_work)

        return PendingCall(first_parts[0] if first_parts else None, wait_for_outcome)

    def _build_inputs(
        self, host_values: Mapping[Leaf, Any], layout: CohortLayout, client_count: int
    ) -> tuple[ProgramInputs, Array]:
        """Returns the program's inputs, and the lane of each client."""
        analysis = self._analysis

        def get_column(leaf: Leaf) -> Any:
            value = host_values[leaf] if leaf in host_values else analysis.constants[leaf]
            return value if leaf.varies else np.repeat(np.asarray(value)[None], client_count)

        def load_parameter(leaf: Leaf) -> Any:
            array = (
                load_lanes(host_values[leaf], leaf, clients) if leaf.varies else host_values[leaf]
            )
            is_packed = leaf.varies and isinstance(array, np.ndarray) and is_packable(array)
            return array if is_packed else self._devices.put_array(array)

        planners = [
            BatchPlanner(x.store, x.read.op.attributes, *map(get_column, x.read.inputs))
            for x in analysis.reads
        ]
        batch_counts = sum((x.batch_counts for x in planners), np.zeros(client_count, np.int64))
        clients, is_active = layout.assign_lanes(batch_counts, analysis.allows_any_order)
        batches = [
            self._stores.build_table(source, planner, clients)
            for source, planner in zip(analysis.reads, planners, strict=True)
        ]
        values = [*map(load_parameter, analysis.parameters), *self._constants]
        lanes = np.empty(client_count, np.intp)
        lanes[clients[is_active]] = np.flatnonzero(is_active)
        tables, lane_batches = [pair[0] for pair in batches], [pair[1] for pair in batches]
        return ProgramInputs(values, is_active, tables, lane_batches), lanes

    def _get_executable(
        self, inputs: ProgramInputs, leaves: Leaves, layout: CohortLayout, client_count: int
    ) -> _Executable:
        analysis = self._analysis
        exact_count = client_count if analysis.collects_clients else None
        key = layout, exact_count, tuple((leaf.shape, type(leaf) is np.ndarray) for leaf in leaves)
        if key not in self._executables:
            reads = tuple((x.has_only_full_batches, x.static_batch_count) for x in analysis.reads)
            self._executables[key] = get_or_compile(
                (analysis.cache_key, key, reads, self._devices),
                partial(self._compile_executable, inputs, layout, exact_count),
            )
        return self._executables[key]

    def _compile_executable(
        self, inputs: ProgramInputs, layout: CohortLayout, client_count: int | None
    ) -> _Executable:
        tracer = ProgramTracer(self._analysis, layout, self._devices, client_count)

        def run_program(inputs: ProgramInputs) -> tuple[Leaves, Leaves]:
            values, error_code = tracer.trace_program(inputs)
            host_results = [error_code, *(values[leaf] for leaf in self._host_results)]
            return host_results, [values[leaf] for leaf in self._device_results]

        function = CompiledFunction(run_program, inputs, self._devices)
        usage = function.get_memory_usage()
        self._devices.check_memory(
            {
                "weights and data": usage.argument_size_in_bytes,
                "results": usage.output_size_in_bytes,
                f"temporaries of {layout.group_size} clients": usage.temp_size_in_bytes,
            }
        )
        return _Executable(function, tracer.messages)


def _is_scalar(leaf: Leaf) -> bool:
    """Whether it is one real number, or one for each client, as a metric is."""
    leaf_type: Any = leaf.type
    return bool(leaf_type.shape == () and leaf_type.dtype.kind != "c")
