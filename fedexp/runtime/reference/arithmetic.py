"""NumPy definitions of the built-in aggregations, over each client's leaves in client order."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import ml_dtypes
import numpy as np

from fedexp.core.errors import NO_CLIENTS_MESSAGE, SUM_OVERFLOW_MESSAGE, ComputationError
from fedexp.core.intrinsics.aggregations import MAX_BITWIDTH
from fedexp.core.types.definitions import TensorType, Type, get_tensor_types
from fedexp.core.types.values import Leaves

ClientLeaves = Sequence[Leaves]


def compute_sum(clients: ClientLeaves, member: Type) -> Leaves:
    return _reduce_elementwise(np.add, lambda _: 0, clients, member)


def compute_minimum(clients: ClientLeaves, member: Type) -> Leaves:
    return _reduce_elementwise(
        np.minimum, lambda tensor: _get_dtype_limits(tensor).max, clients, member
    )


def compute_maximum(clients: ClientLeaves, member: Type) -> Leaves:
    return _reduce_elementwise(
        np.maximum, lambda tensor: _get_dtype_limits(tensor).min, clients, member
    )


def compute_mean(clients: ClientLeaves, member: Type) -> Leaves:
    if not clients:
        raise RuntimeError(NO_CLIENTS_MESSAGE)
    return compute_weighted_mean(clients, member, [np.ones(())] * len(clients))


def compute_weighted_mean(clients: ClientLeaves, member: Type, weights: Leaves) -> Leaves:
    means = []
    for index, tensor in enumerate(get_tensor_types(member)):
        sum_dtype = np.dtype(np.float32) if tensor.dtype.itemsize < 4 else tensor.dtype
        terms = (
            x[index].astype(sum_dtype) * w.astype(sum_dtype)
            for x, w in zip(clients, weights, strict=True)
        )
        total = reduce(np.add, terms, np.zeros(_get_shape(tensor), sum_dtype))
        with np.errstate(invalid="ignore", divide="ignore"):
            means.append(
                np.asarray(total / np.sum(weights, dtype=float).astype(sum_dtype), tensor.dtype)
            )
    return means


def compute_bounded_sum(clients: ClientLeaves, member: Type, bounds: Sequence[int]) -> Leaves:
    for leaves in clients:
        for leaf, bound in zip(leaves, bounds, strict=True):
            if leaf.size and (leaf.min() < 0 or int(leaf.max()) > bound):
                raise ComputationError(f"An input of a secure sum, {leaf}, is not in [0, {bound}].")
    for index, tensor in enumerate(get_tensor_types(member)):
        if np.any(_sum_exactly(clients, index, tensor) > _get_dtype_limits(tensor).max):
            raise ComputationError(SUM_OVERFLOW_MESSAGE)
    return compute_sum(clients, member)


def compute_bitwidth_sum(clients: ClientLeaves, member: Type, bitwidths: Sequence[int]) -> Leaves:
    if not all(1 <= bits <= MAX_BITWIDTH for bits in bitwidths):
        raise ComputationError(f"bitwidth must be from 1 to {MAX_BITWIDTH}.")
    return compute_bounded_sum(clients, member, [2**bits - 1 for bits in bitwidths])


def compute_modular_sum(clients: ClientLeaves, member: Type, moduli: Sequence[int]) -> Leaves:
    sums = []
    for index, (tensor, modulus) in enumerate(zip(get_tensor_types(member), moduli, strict=True)):
        if not 1 <= modulus <= _get_dtype_limits(tensor).max + 1:
            raise ComputationError("modulus must be positive and fit the value's dtype.")
        sums.append(np.asarray(_sum_exactly(clients, index, tensor) % modulus, tensor.dtype))
    return sums


def _sum_exactly(clients: ClientLeaves, index: int, tensor: TensorType) -> Any:
    return sum((x[index].astype(object) for x in clients), np.zeros(_get_shape(tensor), object))


def _reduce_elementwise(
    combine: np.ufunc, identity: Callable[[TensorType], Any], clients: ClientLeaves, member: Type
) -> Leaves:
    return [
        reduce(combine, (x[i] for x in clients), np.full(_get_shape(t), identity(t), t.dtype))
        for i, t in enumerate(get_tensor_types(member))
    ]


def _get_shape(tensor: TensorType) -> list[int]:
    return [dimension or 0 for dimension in tensor.shape or ()]


def _get_dtype_limits(tensor: TensorType) -> Any:
    return np.iinfo(tensor.dtype) if tensor.dtype.kind in "iu" else ml_dtypes.finfo(tensor.dtype)
