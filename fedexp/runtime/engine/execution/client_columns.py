"""Converts arguments and results between Python values and the engine's representation.

A leaf that varies by client is a column: a host array with one entry for each client. Any other
leaf is a tensor.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedexp.backends.tensorflow.private_api import create_cpu_tensor
from fedexp.backends.tensorflow.tensor_conversion import (
    from_structure,
    from_tensor,
    get_tensor_spec,
    to_shared_tensor,
    to_tensor,
)
from fedexp.compiler.stages import Leaf
from fedexp.core.client_store import allocate_aligned
from fedexp.core.types.definitions import (
    SequenceType,
    StructType,
    TensorType,
    Type,
    flatten_type,
    get_member_type,
    varies_by_client,
)
from fedexp.core.types.values import (
    Array,
    LazyColumn,
    Leaves,
    Stacked,
    Tensor,
    flatten_value,
    from_host_leaves,
    get_ordered_members,
    infer_type,
    split_by_client,
    to_array,
    to_host_leaves,
    unflatten_value,
)
from fedexp.runtime.engine.codegen.boxing import box_leaf, get_column_spec, is_boxed, unbox_leaf
from fedexp.runtime.outcome import Allocate

_MIN_SHARED_BYTES = 2**16  # a smaller array is faster to copy than to share


def allocate_column(
    leaf_type: Type, client_count: int, allocate: Allocate = allocate_aligned
) -> Array:
    spec = get_column_spec(leaf_type)
    shape = (client_count, *spec.shape[1:])
    if spec.dtype in (tf.string, tf.variant):
        return np.empty(shape, object)
    return np.asarray(allocate(shape, spec.dtype.as_numpy_dtype))


def gather_column(column: Any, indices: Array, leaf_type: Type) -> Tensor:
    """Returns the entries of `column` at `indices`, as one tensor."""
    if isinstance(leaf_type, SequenceType):
        return tf.stack(list(column[indices]))
    if isinstance(column, LazyColumn):
        return to_shared_tensor(column[indices])
    if column.dtype.kind not in "iuf" or len(indices) * column[:1].nbytes < _MIN_SHARED_BYTES:
        return create_cpu_tensor(column[indices], get_column_spec(leaf_type).dtype)
    aligned_buffer = allocate_column(leaf_type, len(indices))
    return to_shared_tensor(np.take(column, indices, 0, aligned_buffer, "clip"))


def to_column(tensor: Tensor, leaf_type: Type) -> Array:
    """Returns `tensor` as a column, which may share its memory."""
    if isinstance(leaf_type, SequenceType):
        return np.fromiter(tf.unstack(tensor), object)
    return np.asarray(memoryview(tensor) if tensor.dtype == tf.float32 else tensor.numpy())


def convert_argument(value: Any, type_: Type) -> Leaves:
    """Returns a column for each leaf of `value` if `type_` varies by client, or else a tensor."""
    member = get_member_type(type_)
    leaf_types = flatten_type(member)
    if not varies_by_client(type_):
        return list(map(_convert_leaf, flatten_value(value, member), leaf_types))
    if isinstance(value, Stacked) and not any(map(is_boxed, leaf_types)):
        pairs = zip(flatten_value(value.value, member), leaf_types, strict=True)
        return [_build_column(*pair, value.count) for pair in pairs]
    client_values = split_by_client(value, member)
    leaf_values = _transpose_clients(client_values, member)
    return [_build_column(*pair, len(client_values)) for pair in leaf_values]


def convert_result(
    values: Mapping[Leaf, Any],
    leaves: Sequence[Leaf],
    type_: Type,
    client_count: int,
    keep_stacked: bool,
) -> Any:
    """Returns the Python value of type `type_` whose `leaves` are in `values`.

    A client-placed value is a list, or with `keep_stacked` a `Stacked` if no leaf is boxed.
    """
    member = get_member_type(type_)
    if not varies_by_client(type_):
        return unflatten_value((_to_host_value(values[x], x.type) for x in leaves), member)
    if keep_stacked and all(leaf.varies and not is_boxed(leaf.type) for leaf in leaves):
        return Stacked(unflatten_value([values[leaf] for leaf in leaves], member), client_count)
    columns = [_split_column(values[leaf], leaf, client_count) for leaf in leaves]
    return [unflatten_value((column[i] for column in columns), member) for i in range(client_count)]


def _to_host_value(tensor: Tensor, leaf_type: Type) -> Any:
    return from_host_leaves([from_tensor(tensor, leaf_type)], leaf_type)


def _split_column(column: Any, leaf: Leaf, client_count: int) -> Sequence[Any]:
    """Returns each client's host value. `column` is a tensor if `leaf` does not vary."""
    if not leaf.varies:
        return [_to_host_value(column, leaf.type)] * client_count
    if isinstance(column, LazyColumn):
        column = column[np.arange(client_count)]
    if is_boxed(leaf.type):
        return [_to_host_value(unbox_leaf(boxed, leaf.type), leaf.type) for boxed in column]
    return list(from_host_leaves([column], leaf.type))


def _convert_leaf(value: Any, leaf_type: Type) -> Tensor:
    if isinstance(value, tf.data.Dataset) and isinstance(leaf_type, SequenceType):
        specs = flatten_value(value.element_spec, leaf_type.element)
        for expected_type, spec in zip(flatten_type(leaf_type.element), specs, strict=True):
            expected_type.check_assignable_from(infer_type(spec))
        return from_structure(value, leaf_type)[0][0]
    if isinstance(leaf_type, TensorType):
        return create_cpu_tensor(to_array(value, leaf_type), get_tensor_spec(leaf_type).dtype)
    return to_tensor(to_host_leaves(value, leaf_type)[0], leaf_type)


def _transpose_clients(
    client_values: Sequence[Any], type_: Type
) -> Iterator[tuple[Sequence[Any], Type]]:
    """Yields for each leaf of `type_` every client's value, and the leaf's type."""
    if not isinstance(type_, StructType):
        yield client_values, type_
        return
    rows = [get_ordered_members(value, type_) for value in client_values]
    for index, member in enumerate(type_):
        yield from _transpose_clients([row[index] for row in rows], member)


def _build_column(values: Any, leaf_type: Type, client_count: int) -> Any:
    if isinstance(values, LazyColumn):
        return values
    if not client_count:
        return allocate_column(leaf_type, 0)
    if isinstance(leaf_type, SequenceType):
        return np.fromiter((_convert_leaf(value, leaf_type) for value in values), object)
    assert isinstance(leaf_type, TensorType)
    if is_boxed(leaf_type):
        boxed = [box_leaf(_convert_leaf(value, leaf_type), leaf_type).numpy() for value in values]
        return np.array(boxed, object)
    return to_array(values, TensorType(leaf_type.dtype, (client_count, *(leaf_type.shape or ()))))
