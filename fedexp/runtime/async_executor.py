"""Adapts an engine to the asynchronous `Executor` protocol."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from fedexp.core.intrinsics import aggregations, placement, sequences
from fedexp.core.intrinsics.signatures import BoundIntrinsic
from fedexp.core.tracing.computation import Computation, trace_federated_computation
from fedexp.core.types.definitions import (
    CLIENTS,
    SERVER,
    FunctionType,
    Type,
    get_member_type,
    varies_by_client,
)
from fedexp.core.types.values import from_host_leaves, split_by_client, to_host_leaves
from fedexp.runtime.outcome import Outcome
from fedexp.runtime.protocol import BaseExecutor, ExecutorValue

# The intrinsics whose URI differs from the name of the public function.
_FUNCTIONS_BY_URI: dict[str, Callable[..., Any]] = {
    "federated_apply": placement.federated_map,
    "federated_eval_at_clients": partial(placement.federated_eval, placement=CLIENTS),
    "federated_eval_at_server": partial(placement.federated_eval, placement=SERVER),
    "federated_value_at_clients": partial(placement.federated_value, placement=CLIENTS),
    "federated_value_at_server": partial(placement.federated_value, placement=SERVER),
    "federated_weighted_mean": aggregations.federated_mean,
    "federated_zip_at_clients": placement.federated_zip,
    "federated_zip_at_server": placement.federated_zip,
}


class EngineExecutor(BaseExecutor):
    """Holds host values, and passes each call to `run_computation` as one program."""

    def __init__(
        self, run_computation: Callable[[Computation, Any], Outcome], client_count: int
    ) -> None:
        self._run_computation, self._client_count = run_computation, client_count

    async def _embed_value(self, value: Any, type_: Type) -> Any:
        member = get_member_type(type_)
        if not varies_by_client(type_):
            return from_host_leaves(to_host_leaves(value, member), member)
        client_values = split_by_client(value, member, self._client_count)
        return [from_host_leaves(to_host_leaves(x, member), member) for x in client_values]

    async def _compute_value(self, content: Any, type_: Type) -> Any:
        return content

    async def _call_function(
        self, function: Computation | BoundIntrinsic, argument: ExecutorValue | None, result: Type
    ) -> ExecutorValue:
        if isinstance(function, BoundIntrinsic):
            assert argument
            function, argument = await self._trace_intrinsic(function, argument)
        elif argument:
            # The engine needs a list where the parameter varies and the argument does not.
            function = trace_federated_computation(function.name, function, argument.type_signature)
        host_argument = await argument.compute() if argument else None
        outcome = await asyncio.to_thread(self._run_computation, function, host_argument)
        return await self.create_value(outcome.value, result)

    async def _trace_intrinsic(
        self, intrinsic: BoundIntrinsic, argument: ExecutorValue
    ) -> tuple[Computation, ExecutorValue]:
        """Returns a computation that calls `intrinsic`, and its operands other than functions."""
        uri = intrinsic.uri
        candidates = (getattr(module, uri, None) for module in (placement, aggregations, sequences))
        function = _FUNCTIONS_BY_URI.get(uri) or next(filter(None, candidates), None)
        if function is None:
            raise NotImplementedError(f"The intrinsic {uri} has no implementation.")
        operands = argument.content if intrinsic.has_multiple_operands else [argument]
        data_operands = [x for x in operands if not isinstance(x.type_signature, FunctionType)]

        def call_intrinsic(data_values: Any) -> Any:
            remaining = iter(data_values)
            return function(
                *(next(remaining) if x in data_operands else x.content for x in operands)
            )

        packed = await self.create_struct(data_operands)
        return trace_federated_computation(uri, call_intrinsic, packed.type_signature), packed
