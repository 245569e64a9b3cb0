"""The executor that implements placements, with a child for each client and for the server."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedexp.core.errors import ComputationError
from fedexp.core.intrinsics.aggregations import get_bound_indices
from fedexp.core.intrinsics.signatures import BoundIntrinsic
from fedexp.core.tracing.computation import Computation, LocalComputation
from fedexp.core.types.definitions import (
    SERVER,
    Placement,
    StructType,
    Type,
    get_member_type,
    get_placement,
    varies_by_client,
)
from fedexp.core.types.values import from_host_leaves, split_by_client, to_host_leaves
from fedexp.runtime.protocol import BaseExecutor, Executor, ExecutorValue
from fedexp.runtime.reference import arithmetic
from fedexp.runtime.reference.sizing import TransferSizes, measure_sizes
from fedexp.runtime.topology import Hierarchy, build_hierarchy

_REDUCTIONS = {
    "federated_sum": arithmetic.compute_sum,
    "federated_min": arithmetic.compute_minimum,
    "federated_max": arithmetic.compute_maximum,
    "federated_mean": arithmetic.compute_mean,
}
_SECURE_SUMS = {
    "federated_secure_sum": arithmetic.compute_bounded_sum,
    "federated_secure_sum_bitwidth": arithmetic.compute_bitwidth_sum,
    "federated_secure_modular_sum": arithmetic.compute_modular_sum,
}


class FederatingExecutor(BaseExecutor):
    """Stores a Python value for each member of a placement, or one for an all-equal type.

    With `max_fanout`, each group of clients is reduced from the zero, parent nodes merge the
    groups, and the root reports. Secure intrinsics raise `NotImplementedError`, unless
    `simulate_secure` replaces them with plain arithmetic.
    """

    def __init__(
        self,
        clients: Sequence[Executor],
        server: Executor | None,
        unplaced: Executor,
        *,
        max_fanout: int | None = None,
        simulate_secure: bool = False,
    ) -> None:
        self._clients, self._server, self._unplaced = clients, server, unplaced
        self._groups = build_hierarchy(len(clients), max_fanout)
        self._simulates_secure = simulate_secure
        self.sizes = TransferSizes()

    def close(self) -> None:
        for child in filter(None, (*self._clients, self._server, self._unplaced)):
            child.close()

    async def _embed_value(self, value: Any, type_: Type) -> Any:
        member = get_member_type(type_)
        if not varies_by_client(type_):
            return await _convert_on_child(self._get_child(get_placement(type_)), value, member)
        values = split_by_client(value, member, len(self._clients))
        return [
            await _convert_on_child(*pair, member)
            for pair in zip(self._clients, values, strict=True)
        ]

    async def _compute_value(self, content: Any, type_: Type) -> Any:
        return content

    async def _call_function(
        self, function: Computation | BoundIntrinsic, argument: ExecutorValue | None, result: Type
    ) -> ExecutorValue:
        if (
            isinstance(function, BoundIntrinsic)
            and function.uri.startswith("federated_")
            and argument
        ):
            if "secure" in function.uri and not self._simulates_secure:
                raise NotImplementedError(
                    f"{function.uri} needs a secure protocol or a simulation."
                )
            operands = argument.content if function.has_multiple_operands else [argument]
            output = await self._run_intrinsic(function.uri, operands, result)
        elif isinstance(function, LocalComputation | BoundIntrinsic):
            output = await _call_on_child(
                self._unplaced, function, await _compute_arguments(argument)
            )
        else:
            raise ValueError(f"{function!r} is not local; it needs a ResolvingExecutor.")
        return await self.create_value(output, result)

    async def _run_intrinsic(
        self, uri: str, operands: Sequence[ExecutorValue], result: Type
    ) -> Any:
        match uri.removeprefix("federated_"), operands:
            case "value_at_clients" | "value_at_server" | "zip_at_server", (value,):
                return await value.compute()
            case "zip_at_clients", (struct,):
                return self._get_client_values(struct)
            case "broadcast", (value,):
                sizes = measure_sizes(value.content, get_member_type(result))
                self.sizes.broadcast += sizes * len(self._clients)
                return value.content
            case "eval_at_server" | "apply" | "map_all_equal", (function, *value):
                child = self._get_child(get_placement(result))
                return await _call_on_child(child, function.content, [v.content for v in value])
            case "eval_at_clients", (function,):
                return [
                    await _call_on_child(child, function.content, []) for child in self._clients
                ]
            case "map", (function, value):
                pairs = zip(self._clients, self._get_client_values(value), strict=True)
                return [
                    await _call_on_child(child, function.content, [client_value])
                    for child, client_value in pairs
                ]
            case "select" | "secure_select", (keys, max_key, table, function):
                return [
                    await self._select_slices(k, max_key, table, function)
                    for k in self._get_client_values(keys)
                ]
            case "aggregate", (value, zero, accumulate, merge, report):
                sent, initial_state = self._collect_from_clients(value), await zero.compute()
                total = await self._aggregate_subtree(
                    self._groups, sent, initial_state, accumulate.content, merge.content
                )
                return await _call_on_child(self._get_child(SERVER), report.content, [total])
        return await self._run_reduction(uri, operands, get_member_type(result))

    async def _run_reduction(
        self, uri: str, operands: Sequence[ExecutorValue], member: Type
    ) -> Any:
        def collect_leaves(value: ExecutorValue) -> list[Any]:
            return [
                to_host_leaves(client_value, get_member_type(value.type_signature))
                for client_value in self._collect_from_clients(value)
            ]

        if uri in _REDUCTIONS:
            return from_host_leaves(_REDUCTIONS[uri](collect_leaves(operands[0]), member), member)
        if uri == "federated_weighted_mean":
            values, weights = (
                collect_leaves(operands[0]),
                [w for (w,) in collect_leaves(operands[1])],
            )
            return from_host_leaves(
                arithmetic.compute_weighted_mean(values, member, weights), member
            )
        if uri not in _SECURE_SUMS:
            raise NotImplementedError(f"{uri} has no implementation.")
        value, bound = operands
        bound_leaves = to_host_leaves(await bound.compute(), bound.type_signature)
        bounds = [int(bound_leaves[i]) for i in get_bound_indices(bound.type_signature, member)]
        return from_host_leaves(_SECURE_SUMS[uri](collect_leaves(value), member, bounds), member)

    async def _aggregate_subtree(
        self, node: Hierarchy, sent: list[Any], zero: Any, accumulate: Any, merge: Any
    ) -> Any:
        if isinstance(node, range):
            state, remaining, combine = zero, [sent[client] for client in node], accumulate
        else:
            state, *remaining = [
                await self._aggregate_subtree(n, sent, zero, accumulate, merge) for n in node
            ]
            combine = merge
        for operand in remaining:
            state = await _call_on_child(self._get_child(SERVER), combine, [(state, operand)])
        return state

    async def _select_slices(
        self, keys: Any, max_key: ExecutorValue, table: ExecutorValue, fn: ExecutorValue
    ) -> Any:
        if np.any((keys < 0) | (keys > max_key.content)):
            raise ComputationError(f"The keys {keys} are not all in [0, {max_key.content}].")
        slices = [
            await _call_on_child(self._get_child(SERVER), fn.content, [(table.content, key)])
            for key in keys
        ]
        for slice_ in slices:
            self.sizes.broadcast += measure_sizes(slice_, fn.content.type_signature.result)
        return slices

    def _collect_from_clients(self, value: ExecutorValue) -> list[Any]:
        sent = self._get_client_values(value)
        for client_value in sent:
            self.sizes.aggregate += measure_sizes(
                client_value, get_member_type(value.type_signature)
            )
        return sent

    def _get_client_values(self, value: ExecutorValue) -> list[Any]:
        """Returns one entry per client of `value`, a client value or a struct of them."""
        if isinstance(value.type_signature, StructType):
            members = list(map(self._get_client_values, value.content))
            return [tuple(member[i] for member in members) for i in range(len(self._clients))]
        return (
            list(value.content)
            if varies_by_client(value.type_signature)
            else [value.content] * len(self._clients)
        )

    def _get_child(self, placement: Placement | None) -> Executor:
        """Returns the server's child for `SERVER`, else the unplaced one, which always exists."""
        if placement is not SERVER:
            return self._unplaced
        if self._server is None:
            raise ValueError("This executor has no server.")
        return self._server


async def _compute_arguments(argument: ExecutorValue | None) -> list[Any]:
    return [await argument.compute()] if argument else []


async def _convert_on_child(child: Executor, value: Any, member: Type) -> Any:
    return await (await child.create_value(value, member)).compute()


async def _call_on_child(child: Executor, function: Any, argument: list[Any]) -> Any:
    """Calls `function` on `child`. `argument` is empty if the function has no parameter."""
    parameter = function.type_signature.parameter
    embedded = [await child.create_value(value, parameter) for value in argument]
    return await (await child.create_call(await child.create_value(function), *embedded)).compute()
