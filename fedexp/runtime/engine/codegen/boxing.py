"""The representation of a client-placed leaf as a column, which has one entry for each client.

A leaf of unknown shape is boxed so that it can be stacked: a tensor is serialized to a string,
and a sequence is a dataset handle.
"""

from functools import lru_cache
from typing import Any

import tensorflow as tf

from fedexp.backends.tensorflow.tensor_conversion import get_tensor_spec
from fedexp.core.types.definitions import SequenceType, TensorType, Type
from fedexp.core.types.values import Tensor


def is_boxed(leaf_type: Type) -> bool:
    return not isinstance(leaf_type, TensorType) or leaf_type.size is None


@lru_cache(maxsize=1024)
def get_column_spec(leaf_type: Type) -> Any:
    spec = get_tensor_spec(leaf_type)
    if not is_boxed(leaf_type):
        return tf.TensorSpec([None, *spec.shape], spec.dtype)
    return tf.TensorSpec([None], tf.variant if isinstance(leaf_type, SequenceType) else tf.string)


def box_leaf(tensor: Tensor, leaf_type: Type) -> Tensor:
    is_serialized = isinstance(leaf_type, TensorType) and is_boxed(leaf_type)
    return tf.io.serialize_tensor(tensor) if is_serialized else tensor


def unbox_leaf(boxed: Tensor, leaf_type: Type) -> Tensor:
    if not (isinstance(leaf_type, TensorType) and is_boxed(leaf_type)):
        return boxed
    tensor = tf.io.parse_tensor(boxed, get_tensor_spec(leaf_type).dtype)
    return tf.ensure_shape(tensor, leaf_type.shape)
