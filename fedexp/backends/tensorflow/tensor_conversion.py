"""Conversion to and from TensorFlow leaves: tensors, and for sequences handles of flat datasets."""

import re
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

from fedexp.backends.tensorflow.private_api import create_cpu_tensor
from fedexp.core.client_store import ALIGNMENT
from fedexp.core.errors import raise_assertion_error
from fedexp.core.types.definitions import (
    STRING,
    SequenceType,
    StructType,
    TensorType,
    Type,
    flatten_type,
    get_leaf_types,
    get_tensor_types,
    has_static_shapes,
)
from fedexp.core.types.values import (
    Array,
    Leaves,
    Tensor,
    flatten_value,
    infer_type,
    unflatten_value,
)

_STACK_LINE = re.compile(r"\s*$|\s*File |<stack|Detected at|Graph execution|\d+ root error")


@lru_cache(maxsize=1024)
def get_tensor_spec(leaf: Type) -> Any:
    if isinstance(leaf, TensorType):
        return tf.TensorSpec(leaf.shape, tf.string if leaf.dtype == STRING else leaf.dtype)
    return tf.TensorSpec((), tf.variant)


def get_tensor_specs(type_: Type) -> list[Any]:
    return [get_tensor_spec(leaf) for leaf in get_leaf_types(type_)]


def to_handle(flat_dataset: Any) -> Tensor:
    return tf.data.experimental.to_variant(flat_dataset)


def from_handle(handle: Tensor, sequence: Type) -> Any:
    """Returns the dataset of `handle`, whose elements are tuples of leaves."""
    assert isinstance(sequence, SequenceType)
    return tf.data.experimental.from_variant(handle, tuple(get_tensor_specs(sequence.element)))


def to_structure(leaves: Sequence[Tensor], type_: Type) -> Any:
    """Returns `leaves` as the containers of tensors and datasets that a user's function takes."""

    def convert_from_leaf(leaf: Tensor, leaf_type: Type) -> Any:
        if not isinstance(leaf_type, SequenceType):
            return leaf
        element = _convert_to_tf_data_containers(leaf_type.element)
        return from_handle(leaf, leaf_type).map(lambda *flat: unflatten_value(flat, element))

    return unflatten_value(map(convert_from_leaf, leaves, flatten_type(type_)), type_)


def from_structure(value: Any, type_: Type | None = None) -> tuple[Leaves, Type]:
    """Returns the leaves of `value`, and its type, which is inferred if `type_` is `None`."""
    type_ = type_ or infer_type(value)

    def convert_to_leaf(leaf: Any, leaf_type: Type) -> Tensor:
        if not isinstance(leaf_type, SequenceType):
            return tf.convert_to_tensor(leaf, get_tensor_spec(leaf_type).dtype)
        # tf.data unpacks a plain tuple into arguments, and passes anything else as one.
        is_unpacked = type(leaf.element_spec) is tuple

        def flatten_element(*arguments: Any) -> tuple[Tensor, ...]:
            element = arguments if is_unpacked else arguments[0]
            return tuple(flatten_value(element, leaf_type.element))

        return to_handle(leaf.map(flatten_element))

    return list(map(convert_to_leaf, flatten_value(value, type_), flatten_type(type_))), type_


def to_tensor(host: Any, leaf: Type) -> Tensor:
    """Converts `host`, which is an array or a list of flat elements, to a leaf of type `leaf`."""
    if not isinstance(leaf, SequenceType):
        return tf.constant(host, get_tensor_spec(leaf).dtype)
    tensors = get_tensor_types(leaf.element)
    columns = [[element[i] for element in host] for i in range(len(tensors))]
    if host and tensors and has_static_shapes(leaf.element):  # this path needs no tracing
        stacks = map(to_tensor, map(np.stack, columns), tensors)
        return to_handle(tf.data.Dataset.from_tensor_slices(tuple(stacks)))
    # Elements may differ in shape, so each column is one vector that is sliced lazily.
    readers = list(map(_create_ragged_reader, columns, tensors))
    return to_handle(tf.data.Dataset.range(len(host)).map(lambda i: tuple(r(i) for r in readers)))


def to_shared_tensor(array: Array) -> Tensor:
    """Returns a tensor that shares the memory of `array` if that is aligned, or else a copy."""
    is_shareable = array.flags.c_contiguous and array.dtype.kind in "iuf" and array.size
    if not is_shareable or array.ctypes.data % ALIGNMENT:
        return create_cpu_tensor(array)
    # DLPack rejects a read-only mapping. No kernel writes to a tensor that is still referenced.
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    writable_alias = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return tf.experimental.dlpack.from_dlpack(writable_alias.__dlpack__())


def from_tensor(tensor: Tensor, leaf: Type) -> Any:
    if isinstance(leaf, SequenceType):
        element = flatten_type(leaf.element)
        return [list(map(from_tensor, flat, element)) for flat in from_handle(tensor, leaf)]
    return np.asarray(tensor.numpy(), object if tensor.dtype == tf.string else None)


def assert_all(condition: Tensor, message: str) -> None:
    """Fails the computation unless every element of `condition` holds."""
    tf.raw_ops.Assert(condition=tf.reduce_all(condition), data=[tf.constant(message)])


@contextmanager
def translate_errors() -> Iterator[None]:
    """Raises an `InvalidArgumentError` as `ComputationError`, without TensorFlow's stack trace."""
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        lines = (line for line in error.message.splitlines() if not _STACK_LINE.match(line))
        body = next(lines, error.message).split(" [Op:")[0].split("INVALID_ARGUMENT:")[-1].strip()
        failed_check = re.search(r"assertion failed: \[(.*?)\](?: \[|$)", body)
        message = failed_check[1] if failed_check else re.sub(r"{{.*?}} ?", "", body)
        raise_assertion_error(message)


def _create_ragged_reader(arrays: list[Any], tensor: TensorType) -> Any:
    spec = get_tensor_spec(tensor)
    empty = np.empty(0, spec.dtype.as_numpy_dtype)
    values = tf.constant(np.concatenate([empty, *map(np.ravel, arrays)]), spec.dtype)
    dims = tf.constant([d for array in arrays for d in array.shape], tf.int64)
    value_bounds = tf.constant(np.cumsum([0, *(array.size for array in arrays)]))
    dim_bounds = tf.constant(np.cumsum([0, *(array.ndim for array in arrays)]))

    def read_element(i: Tensor) -> Tensor:
        flat = values[value_bounds[i] : value_bounds[i + 1]]
        shape = dims[dim_bounds[i] : dim_bounds[i + 1]]
        return tf.ensure_shape(tf.reshape(flat, shape), spec.shape)

    return read_element


def _convert_to_tf_data_containers(element: Type) -> Type:
    """Gives `element` only dicts, tuples and named tuples. tf.data converts a list to a tensor."""
    if not isinstance(element, StructType):
        return element
    container: type | None = dict if element.names and all(element.names) else tuple
    if element.container is OrderedDict or hasattr(element.container, "_fields"):
        container = element.container
    members = map(_convert_to_tf_data_containers, element.members)
    return StructType(zip(element.names, members, strict=True), container)
