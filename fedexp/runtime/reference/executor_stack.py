"""The full reference stack, for calls from Python."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from typing import Any

from fedexp.core.client_store import ClientStore
from fedexp.core.tracing.computation import Computation
from fedexp.core.types.values import count_clients
from fedexp.runtime.outcome import Outcome
from fedexp.runtime.reference.eager import EagerExecutor
from fedexp.runtime.reference.federating import FederatingExecutor
from fedexp.runtime.reference.resolving import ResolvingExecutor
from fedexp.runtime.topology import Traffic, build_hierarchy


class Reference:
    """The runtime that interprets a program one operation at a time, on any backend.

    It defines the semantics that the engine is tested against. Each call builds a resolving
    executor over a federating one, whose children are resolving over eager. Secure intrinsics are
    simulated. Sequences are read completely, so they must be finite.

    Args:
        stores: The client stores that `read_batches` may read.
        fanout: The maximum number of children of a node in `federated_aggregate`.
        default_num_clients: The client count of a call in which no argument is a list of client
            values.
        server_device: The device of the server and of unplaced computations.
        client_devices: The devices that are assigned to the clients, round-robin.
        eager: Whether each call runs the Python code of local functions again, so that breakpoints
            work.

    Raises:
        ValueError: If `fanout` is below 2.
    """

    def __init__(
        self,
        *,
        stores: Sequence[ClientStore] = (),
        fanout: int = 100,
        default_num_clients: int = 0,
        server_device: str | None = None,
        client_devices: Sequence[str | None] = (None,),
        eager: bool = False,
    ) -> None:
        build_hierarchy(0, fanout)
        self._stores, self._fanout, self._default_num_clients = stores, fanout, default_num_clients
        self._server_device, self._client_devices = server_device, client_devices
        self._eager = eager

    def executor(self, num_clients: int) -> ResolvingExecutor:
        """Creates an asynchronous executor.

        Args:
            num_clients: The number of clients.

        Returns:
            An executor with `create_value`, `create_call`, `create_struct` and `create_selection`.
        """
        return ResolvingExecutor(self._create_federating_executor(num_clients))

    def invoke(self, computation: Computation, argument: Any) -> Any:
        """Runs a computation, and returns only its result.

        Args:
            computation: The computation to run.
            argument: Its argument, or `None` if it has no parameter.

        Returns:
            The `value` of `run(computation, argument)`.
        """
        return self.run(computation, argument).value

    def run(self, computation: Computation, argument: Any = None, allocate: Any = None) -> Outcome:
        """Runs a computation, and measures its communication.

        Args:
            computation: The computation to run.
            argument: Its argument, or `None` if it has no parameter.
            allocate: Ignored. Client results are always lists.

        Returns:
            The result as `value`, the bytes sent as `traffic`, and `("reference",)` as `lowerings`.

        Raises:
            TypeError: If `argument` does not match the parameter's type.
            ValueError: If the client lists in `argument` differ in length.
            ComputationError: If a value is invalid at run time.
        """
        parameter, default_count = computation.type_signature.parameter, self._default_num_clients
        federating = self._create_federating_executor(
            count_clients(argument, parameter, default_count) if parameter else default_count
        )
        executor = ResolvingExecutor(federating)

        async def run_computation() -> Any:
            arguments = [await executor.create_value(argument, parameter)] if parameter else []
            function = await executor.create_value(computation)
            return await (await executor.create_call(function, *arguments)).compute()

        # A new thread, because the calling thread may already run an event loop, as in a notebook.
        with ThreadPoolExecutor(1) as thread:
            value = thread.submit(asyncio.run, run_computation()).result()
        sizes = federating.sizes
        up, down = (sum(s.bytes for s in side) for side in (sizes.aggregate, sizes.broadcast))
        return Outcome(value, Traffic([up], [down]), ("reference",))

    def close(self) -> None:
        """Does nothing, because this runtime holds no resources."""

    def _create_federating_executor(self, num_clients: int) -> FederatingExecutor:
        def create_child(device: str | None) -> ResolvingExecutor:
            return ResolvingExecutor(EagerExecutor(device, self._stores, self._eager))

        clients = [
            create_child(device) for device in islice(cycle(self._client_devices), num_clients)
        ]
        server, unplaced = create_child(self._server_device), create_child(self._server_device)
        return FederatingExecutor(
            clients, server, unplaced, max_fanout=self._fanout, simulate_secure=True
        )


def create_debug_runtime(stores: Sequence[ClientStore] = ()) -> Reference:
    return Reference(stores=stores, eager=True)
