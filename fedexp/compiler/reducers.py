"""Every aggregation as `zero`, `accumulate`, `merge` and `report`, on flat leaves."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import ml_dtypes
import numpy as np

from fedexp.core.backend import get_backend
from fedexp.core.errors import NO_CLIENTS_MESSAGE, SUM_OVERFLOW_MESSAGE
from fedexp.core.intrinsics.aggregations import (
    MAX_BITWIDTH,
    get_bound_indices,
    get_declared_state_type,
)
from fedexp.core.ir.local_evaluation import create_zeros
from fedexp.core.ir.program import Operation, OperationKind
from fedexp.core.tracing.computation import LocalComputation
from fedexp.core.types.definitions import (
    StructType,
    TensorType,
    Type,
    get_placement,
    get_tensor_types,
)
from fedexp.core.types.values import Leaves, Tensor


class Reducer(ABC):
    """The four functions of an aggregation.

    In their parameters, `sent` is one client's contribution, and `fixed` is the aggregation's
    unplaced operand: a zero or a bound.
    """

    state_type: Type

    def __init__(self, op: Operation) -> None:
        self.sent_types = [var.member for var in op.operands if get_placement(var.type)]
        self.fixed_types = [var.type for var in op.operands if not get_placement(var.type)]
        self.result_type = self.state_type = op.result.member

    @abstractmethod
    def zero(self, fixed: Leaves) -> Leaves: ...

    @abstractmethod
    def accumulate(self, state: Leaves, sent: Leaves, fixed: Leaves) -> Leaves: ...

    @abstractmethod
    def merge(self, left: Leaves, right: Leaves, fixed: Leaves) -> Leaves: ...

    def report(self, state: Leaves) -> Leaves:
        return state

    @property
    def has_identity_report(self) -> bool:
        return type(self).report is Reducer.report


class CustomReducer(Reducer):
    """The user's functions of a `federated_aggregate`."""

    def __init__(self, op: Operation) -> None:
        super().__init__(op)
        self._accumulate, self._merge, self._report = op.functions
        declared_type = get_declared_state_type(LocalComputation(self._accumulate))
        self.state_type = declared_type or op.operands[1].type

    def zero(self, fixed: Leaves) -> Leaves:
        return fixed

    def accumulate(self, state: Leaves, sent: Leaves, fixed: Leaves) -> Leaves:
        return self._accumulate([*state, *sent])

    def merge(self, left: Leaves, right: Leaves, fixed: Leaves) -> Leaves:
        return self._merge([*left, *right])

    def report(self, state: Leaves) -> Leaves:
        return self._report(state)


class ElementwiseReducer(Reducer):
    """A sum, and the base class of the reducers that accept clients in any order."""

    can_reduce_client_axis = True
    reduction = "sum"

    def zero(self, fixed: Leaves) -> Leaves:
        return create_zeros(self.state_type)

    def accumulate(self, state: Leaves, sent: Leaves, fixed: Leaves) -> Leaves:
        return self.merge(state, self.to_state(sent, fixed), fixed)

    def merge(self, left: Leaves, right: Leaves, fixed: Leaves) -> Leaves:
        pairs = zip(left, right, strict=True)
        return [get_backend().combine(self.reduction, *pair) for pair in pairs]

    def to_state(self, sent: Leaves, fixed: Leaves) -> Leaves:
        """Returns the state of a group that has one client."""
        return sent

    def reduce_client_axis(self, stacked: Tensor) -> Tensor:
        """Merges one leaf of the state along a leading axis of clients."""
        return get_backend().reduce_rows(self.reduction, stacked)


class ExtremumReducer(ElementwiseReducer):
    def __init__(self, op: Operation) -> None:
        super().__init__(op)
        self.reduction = "min" if op.kind is OperationKind.MIN else "max"

    def zero(self, fixed: Leaves) -> Leaves:
        def create_identity(leaf: TensorType) -> Tensor:
            limits = (np.iinfo if leaf.dtype.kind in "iu" else ml_dtypes.finfo)(leaf.dtype)
            identity = limits.max if self.reduction == "min" else limits.min
            return get_backend().fill(leaf.shape or (), identity, leaf.dtype)

        return list(map(create_identity, get_tensor_types(self.state_type)))


class MeanReducer(ElementwiseReducer):
    """The state is the weighted sum, and then the total weight. The default weight is 1."""

    def __init__(self, op: Operation) -> None:
        super().__init__(op)
        self._is_weighted = op.kind is OperationKind.WEIGHTED_MEAN
        sum_type = _promote_to_float32(op.result.member)
        self._sum_dtypes = _get_dtypes(sum_type)
        self.state_type = StructType([sum_type, np.float64])

    def to_state(self, sent: Leaves, fixed: Leaves) -> Leaves:
        cast = get_backend().cast
        *values, weight = (
            sent if self._is_weighted else [*sent, get_backend().fill((), 1, np.float32)]
        )
        pairs = zip(values, self._sum_dtypes, strict=True)
        terms = [cast(value, dtype) * cast(weight, dtype) for value, dtype in pairs]
        return [*terms, cast(weight, np.float64)]

    def report(self, state: Leaves) -> Leaves:
        backend, (*totals, weight) = get_backend(), state
        if not self._is_weighted:
            backend.assert_all(weight > 0, NO_CLIENTS_MESSAGE)
        pairs = zip(totals, self._sum_dtypes, strict=True)
        means = [total / backend.cast(weight, dtype) for total, dtype in pairs]
        return list(map(backend.cast, means, _get_dtypes(self.result_type)))


class BoundedSumReducer(ElementwiseReducer):
    """A simulated secure sum: plain addition of inputs whose bounds are checked."""

    can_reduce_client_axis = False

    def __init__(self, op: Operation) -> None:
        super().__init__(op)
        self._kind = op.kind
        self._is_bitwidth = op.kind is OperationKind.SECURE_SUM_BITWIDTH
        self._bound_indices = get_bound_indices(op.operands[1].type, op.result.member)

    def zero(self, fixed: Leaves) -> Leaves:
        for bitwidth in self._get_bounds(fixed) if self._is_bitwidth else ():
            is_valid = (bitwidth >= 1) & (bitwidth <= MAX_BITWIDTH)
            get_backend().assert_all(is_valid, f"bitwidth must be from 1 to {MAX_BITWIDTH}.")
        return super().zero(fixed)

    def to_state(self, sent: Leaves, fixed: Leaves) -> Leaves:
        backend = get_backend()
        message = f"An input of federated_{self._kind} is negative or above its bound."
        for value, bound in zip(sent, self._get_bounds(fixed), strict=True):
            max_input = backend.fill((), 2, np.int64) ** bound - 1 if self._is_bitwidth else bound
            value = backend.cast(value, np.int64)
            backend.assert_all((value >= 0) & (value <= max_input), message)
        return sent

    def merge(self, left: Leaves, right: Leaves, fixed: Leaves) -> Leaves:
        totals = super().merge(left, right, fixed)
        for total, term in zip(totals, left, strict=True):
            get_backend().assert_all(total >= term, SUM_OVERFLOW_MESSAGE)
        return totals

    def _get_bounds(self, fixed: Leaves) -> Leaves:
        return [get_backend().cast(fixed[index], np.int64) for index in self._bound_indices]


class ModularSumReducer(BoundedSumReducer):
    def __init__(self, op: Operation) -> None:
        super().__init__(op)
        self._dtypes = _get_dtypes(self.result_type)
        leaves = get_tensor_types(self.result_type)
        self.state_type = StructType([(np.int64, leaf.shape) for leaf in leaves])

    def zero(self, fixed: Leaves) -> Leaves:
        backend = get_backend()
        for modulus, dtype in zip(self._get_bounds(fixed), self._dtypes, strict=True):
            max_value = backend.fill((), min(np.iinfo(dtype).max, 2**63 - 1), np.int64)
            is_valid = (modulus >= 1) & (modulus - 1 <= max_value)
            backend.assert_all(is_valid, "modulus must be positive and fit the value's dtype.")
        return super().zero(fixed)

    def to_state(self, sent: Leaves, fixed: Leaves) -> Leaves:
        cast = get_backend().cast

        def compute_residue(value: Tensor, modulus: Tensor, dtype: np.dtype) -> Tensor:
            wide_dtype = np.uint64 if dtype == np.uint64 else np.int64
            return cast(cast(value, wide_dtype) % cast(modulus, wide_dtype), np.int64)

        return list(map(compute_residue, sent, self._get_bounds(fixed), self._dtypes))

    def merge(self, left: Leaves, right: Leaves, fixed: Leaves) -> Leaves:
        # Subtracting the complement cannot overflow, but an addition could.
        triples = zip(left, right, self._get_bounds(fixed), strict=True)
        return [(a - (modulus - b)) % modulus for a, b, modulus in triples]

    def report(self, state: Leaves) -> Leaves:
        return list(map(get_backend().cast, state, self._dtypes))


def _get_dtypes(type_: Type) -> list[np.dtype]:
    return [leaf.dtype for leaf in get_tensor_types(type_)]


def _promote_to_float32(type_: Type) -> Type:
    if isinstance(type_, StructType):
        return type_.with_members(map(_promote_to_float32, type_))
    assert isinstance(type_, TensorType)
    return TensorType(np.float32, type_.shape) if type_.dtype.itemsize < 4 else type_


_REDUCERS: dict[OperationKind, Callable[[Operation], Reducer]] = {
    OperationKind.AGGREGATE: CustomReducer,
    OperationKind.SUM: ElementwiseReducer,
    OperationKind.MIN: ExtremumReducer,
    OperationKind.MAX: ExtremumReducer,
    OperationKind.MEAN: MeanReducer,
    OperationKind.WEIGHTED_MEAN: MeanReducer,
    OperationKind.SECURE_SUM: BoundedSumReducer,
    OperationKind.SECURE_SUM_BITWIDTH: BoundedSumReducer,
    OperationKind.SECURE_MODULAR_SUM: ModularSumReducer,
}


def create_reducer(op: Operation) -> Reducer:
    return _REDUCERS[op.kind](op)
