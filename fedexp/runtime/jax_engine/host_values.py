"""Converts between Python arguments and results, and the JAX engine's flat leaves."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from fedexp.compiler.stages import Leaf, StagePlan
from fedexp.core.types.definitions import (
    FunctionType,
    TensorType,
    Type,
    flatten_type,
    get_member_type,
    varies_by_client,
)
from fedexp.core.types.values import (
    Array,
    LazyColumn,
    Stacked,
    flatten_value,
    split_by_client,
    to_array,
    unflatten_value,
)
from fedexp.runtime.jax_engine.device_columns import DeviceColumn


def flatten_argument(
    argument: Any, signature: FunctionType, plan: StagePlan, client_count: int
) -> dict[Leaf, Any]:
    """Returns each parameter leaf's value. One that varies is a column over the clients."""
    values: dict[Leaf, Any] = {}
    if signature.parameter is None:
        return values
    parts = flatten_value(argument, signature.parameter)
    for part, part_type, leaves in zip(
        parts, flatten_type(signature.parameter), plan.parameters, strict=True
    ):
        member = get_member_type(part_type)
        if not varies_by_client(part_type):
            entries = flatten_value(part, member)
        elif isinstance(part, Stacked):
            entries = flatten_value(part.value, member)
        else:
            rows = [flatten_value(row, member) for row in split_by_client(part, member)]
            entries = [[row[index] for row in rows] for index in range(len(leaves))]
        for leaf, entry in zip(leaves, entries, strict=True):
            values[leaf] = _validate_entry(entry, leaf, client_count)
    return values


def load_lanes(column: Any, leaf: Leaf, clients: Array) -> Any:
    """Returns the rows `clients` of a column, which may be lazy or on the device."""
    assert isinstance(leaf.type, TensorType)
    if isinstance(column, DeviceColumn):
        return column.gather_rows(clients)
    return np.asarray(column[clients], leaf.type.dtype)


def build_result_part(
    values: Mapping[Leaf, Any], leaves: Sequence[Leaf], part_type: Type, lanes: Array, is_lazy: bool
) -> Any:
    """Builds one part of a result from the `values` of its `leaves`.

    Args:
        values: Arrays on the host or on the device. One that varies has a row for each lane.
        leaves: The part's leaves.
        part_type: The part's type, which is federated or has no placement.
        lanes: The lane of each client.
        is_lazy: Whether client values are `Stacked`, and device arrays stay on the device.
    """

    def get_shared_value(leaf: Leaf) -> Any:
        value = values[leaf]
        return value if is_lazy and isinstance(value, jax.Array) else np.array(value)[()]

    def get_column(leaf: Leaf) -> Any:
        value = values[leaf]
        if not leaf.varies:
            return np.repeat(np.asarray(value)[None], len(lanes), 0)
        if is_lazy and isinstance(value, jax.Array):
            return DeviceColumn.from_rows(value, lanes)
        return np.asarray(value)[lanes]

    member = get_member_type(part_type)
    if not varies_by_client(part_type):
        return unflatten_value(map(get_shared_value, leaves), member)
    stacked = Stacked(unflatten_value(map(get_column, leaves), member), len(lanes))
    return stacked if is_lazy else split_by_client(stacked, member)


def _validate_entry(entry: Any, leaf: Leaf, client_count: int) -> Any:
    leaf_type = leaf.type
    if isinstance(entry, LazyColumn) or not isinstance(leaf_type, TensorType):
        return entry
    if leaf_type.size is None:  # no step reads it, or the program would not be compiled
        return entry
    shape = (client_count, *(leaf_type.shape or ())) if leaf.varies else leaf_type.shape
    is_array = isinstance(entry, np.ndarray | jax.Array)
    if is_array and entry.dtype == leaf_type.dtype and entry.shape == shape:
        return entry
    return to_array(entry, TensorType(leaf_type.dtype, shape))
