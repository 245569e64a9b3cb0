"""The aggregator interface, and tensor utilities for updates.

An update is a nested structure of tensors. Its leaves are in the order of `keras.tree`, which sorts
the keys of a dict.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

from keras import ops, tree

from fedexp.core.tracing.tracer import Value
from fedexp.core.types.definitions import get_member_type, get_tensor_types
from fedexp.core.types.values import Tensor, unflatten_value

Metrics = dict[str, Any]


class Aggregate(NamedTuple):
    """The output of `Aggregator.next`. Every member is placed at the server.

    Attributes:
        state: The aggregator's state for the next round.
        result: The aggregated update, with the structure of one client's update.
        metrics: Scalars to log, by metric name.
        count: The number of clients that contributed to `result`, as a float32. If it is 0, the
            round leaves the model unchanged. If it is `None`, the round counts the clients that
            trained, by a sum that the aggregator does not protect.
    """

    state: Any
    result: Value
    metrics: Metrics
    count: Any = None


class Aggregator(NamedTuple):
    """A stateful rule that combines the clients' updates into one.

    Attributes:
        init: Returns the initial state.
        next: Federated code, `next(state, updates, weights, keys)`, that returns an `Aggregate`.
            `state` is at the server, and the other arguments are at the clients. A client of
            weight 0 is absent: its update is all zeros, and must not affect the result. `keys` has
            a random int64 for each client.
    """

    init: Callable[[], Any]
    next: Callable[[Value, Value, Value, Value], Aggregate]


def scale_tensors(tensors: Any, factor: Tensor) -> Any:
    """Multiplies each leaf of `tensors` by the scalar `factor`, cast to the leaf's dtype."""
    return tree.map_structure(lambda leaf: leaf * ops.cast(factor, leaf.dtype), tensors)


def compute_global_norm(tensors: Any) -> Tensor:
    """Returns the L2 norm of all leaves of `tensors` together, as a float32."""
    squares = (ops.sum(ops.square(ops.cast(leaf, "float32"))) for leaf in tree.flatten(tensors))
    return ops.sqrt(sum(squares, ops.zeros((), "float32")))


def compute_presence_mask(weight: Tensor) -> Tensor:
    """Returns 1 where `weight` is positive and 0 elsewhere, as a float32."""
    return ops.cast(weight > 0, "float32")


def to_vector(update: Any) -> Tensor:
    """Flattens and concatenates the leaves of `update` into one float32 vector."""
    leaves = tree.flatten(update)
    return ops.concatenate([ops.reshape(ops.cast(leaf, "float32"), [-1]) for leaf in leaves])


def from_vector(vector: Tensor, template: Value) -> Any:
    """Inverts `to_vector`. The result has the member type of the federated value `template`."""
    return from_leaves(split_vector(vector, get_leaf_sizes(template)), template)


def split_vector(vector: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """Splits `vector` into consecutive slices with the lengths `sizes`."""
    return [vector[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


def get_leaf_sizes(template: Value) -> list[int]:
    """Returns the element count of each leaf of the member type of `template`."""
    return [prod(leaf_type.shape) for leaf_type in tree.flatten(_get_leaf_types(template))]


def from_leaves(leaves: Iterable[Tensor], template: Value) -> Any:
    """Reshapes, casts and packs `leaves` into the member type of `template`."""
    leaf_types = _get_leaf_types(template)
    converted_leaves = [
        ops.cast(ops.reshape(leaf, leaf_type.shape), leaf_type.dtype)
        for leaf, leaf_type in zip(leaves, tree.flatten(leaf_types), strict=True)
    ]
    return tree.pack_sequence_as(leaf_types, converted_leaves)


def _get_leaf_types(template: Value) -> Any:
    """Returns the structure of a member of `template`, with a `TensorType` at each leaf."""
    member_type = get_member_type(template.type_signature)
    return unflatten_value(get_tensor_types(member_type), member_type)
