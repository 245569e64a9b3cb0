"""The runtime protocol, and the result of one call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from fedexp.core.tracing.computation import Computation
from fedexp.core.types.values import Array, Leaves
from fedexp.runtime.protocol import Executor
from fedexp.runtime.topology import Traffic

Allocate = Callable[[Sequence[int], Any], Any]  # from a shape and a dtype to an empty array


class Outcome(NamedTuple):
    value: Any
    traffic: Traffic
    lowerings: tuple[str, ...]  # one for each stage that has work for the clients


class Runtime(Protocol):
    """The interface of the objects that the `executor` config group builds."""

    def run(
        self, computation: Computation, argument: Any = None, allocate: Allocate | None = None
    ) -> Outcome:
        """Runs `computation`. Client results may be `Stacked`, in arrays from `allocate`."""

    def executor(self, num_clients: int) -> Executor: ...

    def close(self) -> None: ...


class PendingCall(NamedTuple):
    """A call that a device may still be running.

    Attributes:
        first_part: The result's first federated value, such as a process's state. Another call
            can take it at once.
        wait_for_outcome: Blocks until the call has finished, and raises its error if it failed.
    """

    first_part: Any
    wait_for_outcome: Callable[[], Outcome]


class StateTable(Protocol):
    """The state of every client, as one column for each leaf. The index -1 is the initial state."""

    def get_columns(self, clients: Array) -> Leaves: ...

    def set_columns(self, clients: Array, columns: Leaves) -> None: ...


@runtime_checkable
class DeviceRuntime(Protocol):
    """What `JaxEngine` adds to `Runtime`, for callers that must not import JAX."""

    @property
    def device_description(self) -> str: ...

    def start_call(self, computation: Computation, argument: Any) -> PendingCall: ...

    def find_incompatibility(self, computation: Computation) -> str | None: ...

    def create_state_table(
        self, initial_leaves: Sequence[Array], client_count: int, host_budget: float
    ) -> StateTable | None: ...
