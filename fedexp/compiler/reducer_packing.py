"""Combines several reducers into one, whose state has a slot for each."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from fedexp.compiler.reducers import Reducer
from fedexp.core.ir.local_function import LocalFunction
from fedexp.core.types.definitions import FunctionType, StructType, Type, flatten_type
from fedexp.core.types.values import Leaves


class PackedReducers(NamedTuple):
    """The combined functions. All except `report` take the unplaced operands last."""

    zero: LocalFunction
    accumulate: LocalFunction
    merge: LocalFunction
    report: LocalFunction


def pack_reducers(reducers: Sequence[Reducer]) -> PackedReducers:
    state = StructType([reducer.state_type for reducer in reducers])
    sent = StructType([_pack_types(reducer.sent_types) for reducer in reducers])
    fixed = StructType([StructType(reducer.fixed_types) for reducer in reducers])
    result = StructType([reducer.result_type for reducer in reducers])

    def pack_method(method: str, parameters: list[StructType], result_type: Type) -> LocalFunction:
        def call_reducers(leaves: Iterable[object]) -> Leaves:
            remaining = iter(leaves)
            slots = [[list(islice(remaining, len(flatten_type(t)))) for t in p] for p in parameters]
            calls = zip(reducers, *slots, strict=True)
            return [
                leaf for reducer, *operands in calls for leaf in getattr(reducer, method)(*operands)
            ]

        return LocalFunction(
            method, FunctionType(_pack_types(parameters), result_type), call_reducers
        )

    return PackedReducers(
        pack_method("zero", [fixed], state),
        pack_method("accumulate", [state, sent, fixed], state),
        pack_method("merge", [state, state, fixed], state),
        pack_method("report", [state], result),
    )


def _pack_types(types: Sequence[Type]) -> Type:
    return types[0] if len(types) == 1 else StructType(types)
