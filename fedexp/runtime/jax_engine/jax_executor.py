"""`executor=jax`: runs each call of a computation as one XLA program, on a GPU if there is one."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import jax

from fedexp.core.backend import get_backend, set_backend
from fedexp.core.client_store import ClientStore
from fedexp.core.ir.program import Program
from fedexp.core.tracing.computation import Computation
from fedexp.core.types.values import Array, count_clients, flatten_value
from fedexp.runtime.async_executor import EngineExecutor
from fedexp.runtime.jax_engine.device_batches import DeviceStores
from fedexp.runtime.jax_engine.device_columns import DeviceStateTable
from fedexp.runtime.jax_engine.device_program import DeviceProgram
from fedexp.runtime.jax_engine.device_set import DeviceSet
from fedexp.runtime.jax_engine.program_analysis import ProgramAnalysis, analyze_program
from fedexp.runtime.outcome import Allocate, Outcome, PendingCall, StateTable
from fedexp.runtime.protocol import Executor
from fedexp.runtime.reference.executor_stack import Reference

# Of a device's memory. A group's step gets 0.25, and the rest is for the model and the results.
_STORE_MEMORY_FRACTION, _STATE_MEMORY_FRACTION = 0.3, 0.2
_MAX_DISK_CACHE_BYTES = 2**31


class JaxEngine:
    """Runs computations on JAX devices. Creating one selects the backend jax.

    A program that needs dynamic shapes or unpadded batches runs on `Reference` instead.

    Args:
        stores: The stores that the programs read.
        devices: How many devices share a cohort. The default is all that JAX finds.
        precision: With "tf32", a GPU rounds the inputs of the model's products to 10 mantissa bits.
        memory_gb: The memory of each device to plan for. The default is what JAX may allocate.
        default_num_clients: The cohort size of a call in which no argument is placed at clients.
        cache_directory: Where compiled programs are kept between processes, if anywhere.
    """

    def __init__(
        self,
        *,
        stores: Sequence[ClientStore] = (),
        devices: int | None = None,
        precision: str = "float32",
        memory_gb: float | None = None,
        default_num_clients: int = 0,
        cache_directory: Path | None = None,
    ) -> None:
        set_backend("jax")
        get_backend()
        if cache_directory:
            jax.config.update("jax_compilation_cache_dir", str(cache_directory))
            jax.config.update("jax_compilation_cache_max_size", _MAX_DISK_CACHE_BYTES)
        self._devices = DeviceSet.select_devices(devices, memory_gb, precision)
        self._stores, self._default_num_clients = stores, default_num_clients
        store_budget = _STORE_MEMORY_FRACTION * self._devices.memory_limit
        self._device_stores = DeviceStores(store_budget, self._devices.put_array)
        self._analyses: WeakKeyDictionary[Program, ProgramAnalysis] = WeakKeyDictionary()
        self._programs: WeakKeyDictionary[Program, DeviceProgram] = WeakKeyDictionary()

    @property
    def device_description(self) -> str:
        """The number and the kind of the devices, such as "2 × NVIDIA H100"."""
        return f"{self._devices.count} × {self._devices.devices[0].device_kind}"

    def invoke(self, computation: Computation, argument: Any) -> Any:
        """Returns the value of `computation` for `argument`."""
        return self.run(computation, argument).value

    def executor(self, num_clients: int) -> Executor:
        """Returns the engine behind the four asynchronous methods, for `num_clients` clients."""
        start_call = partial(self._start_call, default_client_count=num_clients, is_lazy=False)
        return EngineExecutor(lambda *call: start_call(*call).wait_for_outcome(), num_clients)

    def run(
        self, computation: Computation, argument: Any = None, allocate: Allocate | None = None
    ) -> Outcome:
        """Runs `computation`, and waits for it.

        Args:
            computation: A computation that was defined on the backend jax.
            argument: Its argument, as Python values.
            allocate: If it is set, client results are `Stacked`, and arrays stay on the device.

        Returns:
            An `Outcome` with the result as `value`, the bytes sent as `traffic`, and `lowerings`:
            "jax", or "reference" if the program is not one XLA program.
        """
        call = self._start_call(computation, argument, self._default_num_clients, bool(allocate))
        return call.wait_for_outcome()

    def start_call(self, computation: Computation, argument: Any) -> PendingCall:
        """Enqueues `computation` without waiting. The result is as from `run` with `allocate`."""
        return self._start_call(computation, argument, self._default_num_clients, is_lazy=True)

    def find_incompatibility(self, computation: Computation) -> str | None:
        """Returns why `computation` runs on `Reference`, or `None` if it is one XLA program."""
        return self._get_analysis(computation.program).incompatibility

    def create_state_table(
        self, initial_leaves: Sequence[Array], client_count: int, host_budget: float
    ) -> StateTable | None:
        """Returns device storage for every client's state, or `None` if it would not fit.

        A CPU's table is in host memory, so it is also limited to `host_budget` bytes.
        """
        byte_count = (client_count + 1) * sum(leaf.nbytes for leaf in initial_leaves)
        exceeds_device = byte_count > _STATE_MEMORY_FRACTION * self._devices.memory_limit
        if exceeds_device or (self._devices.is_cpu and byte_count > host_budget):
            return None
        return DeviceStateTable(initial_leaves, client_count, self._devices.put_array)

    def close(self) -> None:
        """Releases the programs and the stores on the device."""
        self._programs.clear()
        self._device_stores.release_columns()

    def _start_call(
        self, computation: Computation, argument: Any, default_client_count: int, is_lazy: bool
    ) -> PendingCall:
        program, signature = computation.program, computation.type_signature
        analysis, client_count = self._get_analysis(program), default_client_count
        if signature.parameter:
            client_count = count_clients(argument, signature.parameter, client_count)
        needs_lanes = analysis.has_client_work or any(leaf.varies for leaf in analysis.parameters)
        if analysis.incompatibility or (needs_lanes and not client_count):
            reference = Reference(stores=self._stores, default_num_clients=client_count)
            outcome = reference.run(computation, argument)
            parts = flatten_value(outcome.value, signature.result)
            return PendingCall(next(iter(parts), None), lambda: outcome)
        if program not in self._programs:
            stores = self._device_stores
            self._programs[program] = DeviceProgram(analysis, signature, self._devices, stores)
        return self._programs[program].start_call(argument, client_count, is_lazy)

    def _get_analysis(self, program: Program) -> ProgramAnalysis:
        if program not in self._analyses:
            self._analyses[program] = analyze_program(program, self._stores)
        return self._analyses[program]
