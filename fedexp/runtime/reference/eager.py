"""The leaf executor, which runs local computations on one device."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from fedexp.core.backend import get_backend
from fedexp.core.client_store import BatchPlanner, ClientStore, find_store
from fedexp.core.intrinsics.signatures import BoundIntrinsic
from fedexp.core.tracing.computation import Computation, LocalComputation
from fedexp.core.types.definitions import FederatedType, StructType, Type, flatten_type
from fedexp.core.types.values import Leaves, from_host_leaves, to_host_leaves
from fedexp.runtime.protocol import BaseExecutor, ExecutorValue
from fedexp.runtime.reference import arithmetic


class EagerExecutor(BaseExecutor):
    def __init__(
        self,
        device: str | None = None,
        stores: Sequence[ClientStore] = (),
        skip_tracing: bool = False,
    ) -> None:
        self.device, self._stores, self._skip_tracing = device, stores, skip_tracing

    async def _embed_value(self, value: Any, type_: Type) -> Any:
        if isinstance(type_, FederatedType):
            raise TypeError(f"An eager executor does not support the federated type {type_}.")
        return to_host_leaves(value, type_)[0]

    async def _compute_value(self, content: Any, type_: Type) -> Any:
        return from_host_leaves([content], type_)

    async def _call_function(
        self, function: Computation | BoundIntrinsic, argument: ExecutorValue | None, result: Type
    ) -> ExecutorValue:
        if isinstance(function, LocalComputation):
            leaves = self._apply_computation(function, _get_leaves(argument) if argument else [])
        elif isinstance(function, BoundIntrinsic) and argument:
            leaves = self._run_intrinsic(function, argument, result)
        else:
            raise ValueError(f"{function!r} is not local; it needs a ResolvingExecutor.")
        return await self.create_value(from_host_leaves(leaves, result), result)

    def _apply_computation(self, computation: Computation, leaves: Leaves) -> Leaves:
        signature = computation.type_signature
        parameter_types = flatten_type(signature.parameter) if signature.parameter else ()
        backend = get_backend()
        with backend.use_device(self.device), backend.translate_errors():
            function = computation.function.body if self._skip_tracing else computation.function
            results = function(list(map(backend.to_tensor, leaves, parameter_types)))
            return list(map(backend.from_tensor, results, flatten_type(signature.result)))

    def _run_intrinsic(
        self, intrinsic: BoundIntrinsic, argument: ExecutorValue, result: Type
    ) -> Leaves:
        match intrinsic.uri, argument.content:
            case "sequence_map", (function, sequence):
                return [
                    [
                        self._apply_computation(function.content, element)
                        for element in sequence.content
                    ]
                ]
            case "sequence_sum", elements:
                return arithmetic.compute_sum(elements, result)
            case "sequence_reduce" | "sequence_reduce_in_context", (sequence, zero, step, *context):
                state, context_leaves = (
                    _get_leaves(zero),
                    [leaf for c in context for leaf in _get_leaves(c)],
                )
                for element in sequence.content:
                    mask = (
                        [np.ones(len(element[0]), bool)]
                        if intrinsic.attributes.get("masked")
                        else []
                    )
                    state = self._apply_computation(
                        step.content, [*state, *element, *context_leaves, *mask]
                    )
                return state
            case "read_batches", _:
                return [self._read_batches(intrinsic.attributes, _get_leaves(argument))]
        raise NotImplementedError(f"An eager executor cannot run {intrinsic.uri}.")

    def _read_batches(self, settings: Mapping[str, Any], operands: Leaves) -> Any:
        store = find_store(self._stores, settings["store"])
        rows, offsets, _, keys = BatchPlanner(
            store, settings, *(x.reshape(1) for x in operands)
        ).build_schedule()
        return [
            [column[rows[start:end]] for column in store.columns]
            + ([keys[start:end]] if keys.size else [])
            for start, end in pairwise(offsets)
        ]


def _get_leaves(value: ExecutorValue) -> Leaves:
    if isinstance(value.type_signature, StructType):
        return [leaf for member in value.content for leaf in _get_leaves(member)]
    return [value.content]
