"""The URI and the generic signature of each intrinsic, for the executors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fedexp.core.types.definitions import (
    AbstractType,
    FederatedType,
    FunctionType,
    StructType,
    TensorType,
    Type,
)
from fedexp.core.types.notation import parse_type

_SELECT = "(<{Ks}@CLIENTS,int32@SERVER,T@SERVER,(<T,int32> -> U)> -> {U*}@CLIENTS)"
_TO_SERVER = "({T}@CLIENTS -> T@SERVER)"
_SIGNATURES = {
    "federated_aggregate": "(<{T}@CLIENTS,U,(<U,T> -> U),(<U,U> -> U),(U -> R)> -> R@SERVER)",
    "federated_apply": "(<(T -> U),T@SERVER> -> U@SERVER)",
    "federated_broadcast": "(T@SERVER -> T@CLIENTS)",
    "federated_eval_at_clients": "(( -> T) -> {T}@CLIENTS)",
    "federated_eval_at_server": "(( -> T) -> T@SERVER)",
    "federated_map": "(<(T -> U),{T}@CLIENTS> -> {U}@CLIENTS)",
    "federated_map_all_equal": "(<(T -> U),T@CLIENTS> -> U@CLIENTS)",
    "federated_max": _TO_SERVER,
    "federated_mean": _TO_SERVER,
    "federated_min": _TO_SERVER,
    "federated_secure_modular_sum": "(<{V}@CLIENTS,M> -> V@SERVER)",
    "federated_secure_select": _SELECT,
    "federated_secure_sum": "(<{V}@CLIENTS,M> -> V@SERVER)",
    "federated_secure_sum_bitwidth": "(<{V}@CLIENTS,B> -> V@SERVER)",
    "federated_select": _SELECT,
    "federated_sum": _TO_SERVER,
    "federated_value_at_clients": "(T -> T@CLIENTS)",
    "federated_value_at_server": "(T -> T@SERVER)",
    "federated_weighted_mean": "(<{T}@CLIENTS,{U}@CLIENTS> -> T@SERVER)",
    "federated_zip_at_clients": "(T -> {U}@CLIENTS)",
    "federated_zip_at_server": "(T -> U@SERVER)",
    "sequence_map": "(<(T -> U),T*> -> U*)",
    "sequence_reduce": "(<T*,U,(<U,T> -> U)> -> U)",
    "sequence_sum": "(T* -> T)",
    # These two do not exist in TensorFlow Federated.
    "read_batches": "(P -> B*)",
    "sequence_reduce_in_context": "(<T*,U,F,C> -> U)",
}


@dataclass(frozen=True)
class Intrinsic:
    uri: str
    signature: Type

    def bind_type(self, concrete: Type, **attributes: Any) -> BoundIntrinsic:
        """Binds the signature to `concrete`. Raises `TypeError` if that is not an instance."""
        if concrete.contains(AbstractType) or not _is_instance(self.signature, concrete, {}):
            raise TypeError(f"{concrete} does not fit {self.uri}, which is {self.signature}.")
        return BoundIntrinsic(self.uri, concrete, attributes)


@dataclass(frozen=True)
class BoundIntrinsic:
    uri: str
    type_signature: Type
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def has_multiple_operands(self) -> bool:
        """Whether the argument is a struct of operands, and not a single operand."""
        signature = INTRINSICS[self.uri].signature
        return isinstance(signature, FunctionType) and isinstance(signature.parameter, StructType)


INTRINSICS = {uri: Intrinsic(uri, parse_type(notation)) for uri, notation in _SIGNATURES.items()}


def _is_instance(generic: Type, concrete: Type, bindings: dict[str, Type]) -> bool:
    match generic, concrete:
        case AbstractType(label), _:
            bound_type = bindings.setdefault(label, concrete)
            return _are_compatible(bound_type, concrete)
        case TensorType(), _:
            return generic == concrete
        case FederatedType(), FederatedType():
            is_match = generic.placement is concrete.placement
            is_match &= generic.all_equal == concrete.all_equal
            return is_match and _is_instance(generic.member, concrete.member, bindings)
        case FunctionType(), FunctionType() if bool(generic.parameter) != bool(concrete.parameter):
            return False
    pairs = zip(generic.get_children(), concrete.get_children(), strict=False)
    return _have_same_structure(generic, concrete) and all(
        _is_instance(g, c, bindings) for g, c in pairs
    )


def _are_compatible(left: Type, right: Type) -> bool:
    """Returns whether the types are equal, ignoring member names and unknown dimensions."""
    if isinstance(left, TensorType) and isinstance(right, TensorType):
        if left.shape is None or right.shape is None:
            return left.dtype == right.dtype
        dims_match = all(
            a == b or None in (a, b) for a, b in zip(left.shape, right.shape, strict=False)
        )
        return left.dtype == right.dtype and len(left.shape) == len(right.shape) and dims_match
    return _have_same_structure(left, right) and all(
        map(_are_compatible, left.get_children(), right.get_children())
    )


def _have_same_structure(left: Type, right: Type) -> bool:
    return type(left) is type(right) and len(left.get_children()) == len(right.get_children())
