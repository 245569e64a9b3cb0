"""Model-poisoning attacks: the updates that corrupt clients send instead of their honest ones."""

from collections.abc import Callable
from math import sqrt
from typing import Any, NamedTuple

from keras import ops, tree

from fedexp.aggregators.base import compute_presence_mask, scale_tensors
from fedexp.aggregators.mean import compute_weighted_mean
from fedexp.core.backend import get_backend
from fedexp.core.intrinsics.aggregations import federated_sum
from fedexp.core.intrinsics.placement import federated_broadcast, federated_map
from fedexp.core.ir.labels import Label, apply_labels
from fedexp.core.tracing.tracer import Value
from fedexp.core.types.values import Tensor

_MIN_TAIL_PROBABILITY = 1e-3  # keeps the normal quantile finite


class Attack(NamedTuple):
    """A model-poisoning attack.

    Attributes:
        share: The fraction of all clients that is corrupt. The set is fixed for the whole run.
        forge: Federated code, `forge(updates, weights, keys, is_corrupt)`, that returns the update
            that each client would send if it were corrupt. All arguments are at the clients.
            If it is `None`, the updates are unchanged.
    """

    share: float = 0.0
    forge: Callable[[Value, Value, Value, Value], Value] | None = None

    def corrupt_updates(
        self, updates: Value, weights: Value, keys: Value, is_corrupt: Value
    ) -> Value:
        """Returns `updates`, with a forged update for each corrupt client of positive weight."""

        def select_update(
            honest_update: Any, forged_update: Any, weight: Tensor, is_corrupt: Tensor
        ) -> Any:
            is_forged = is_corrupt & (weight > 0)
            return tree.map_structure(
                lambda honest, forged: ops.where(is_forged, forged, honest),
                honest_update,
                forged_update,
            )

        if self.forge is None:
            return updates
        forged_updates = self.forge(updates, weights, keys, is_corrupt)
        return federated_map(select_update, (updates, forged_updates, weights, is_corrupt))


def build_no_attack() -> Attack:
    """Returns the attack in which no client is corrupt."""
    return Attack()


def build_scaling_attack(share: float, factor: float) -> Attack:
    """Returns the attack in which `share` of the clients multiply their update by `factor`."""

    def forge_updates(updates: Value, *_: Value) -> Value:
        return federated_map(lambda update: scale_tensors(update, factor), updates)

    return Attack(share, None if factor == 1 else forge_updates)


def build_sign_flip_attack(share: float, factor: float) -> Attack:
    """Returns the attack in which `share` of the clients multiply their update by `-factor`."""
    return build_scaling_attack(share, -factor)


def build_noise_attack(share: float, deviation: float) -> Attack:
    """Returns the attack in which corrupt clients send Gaussian noise with mean 0.

    Args:
        share: The fraction of all clients that is corrupt.
        deviation: The standard deviation of the noise.
    """

    def draw_noise(update: Any, key: Tensor) -> Any:
        noise = get_backend().draw_normal_like(tree.flatten(update), ops.stack([key, key // 2]))
        return scale_tensors(tree.pack_sequence_as(update, noise), deviation)

    def forge_updates(updates: Value, weights: Value, keys: Value, is_corrupt: Value) -> Value:
        return federated_map(draw_noise, (updates, keys))

    return Attack(share, forge_updates)


def build_little_is_enough_attack(share: float, z: float | None = None) -> Attack:
    """Returns the attack "A Little Is Enough" (Baruch et al., 2019).

    Corrupt clients send the mean of the round's honest updates minus `z` standard deviations.

    Args:
        share: The fraction of all clients that is corrupt.
        z: The number of standard deviations. By default it is the paper's value for the round's
            counts of honest and corrupt clients.
    """

    def compute_moment_terms(update: Any, weight: Tensor, is_corrupt: Tensor) -> Any:
        corrupt_mask = compute_presence_mask(weight) * ops.cast(is_corrupt, "float32")
        honest_mask = compute_presence_mask(weight) - corrupt_mask
        return (update, tree.map_structure(ops.square, update)), honest_mask, corrupt_mask

    def shift_mean(moments: Any, honest_count: Tensor, corrupt_count: Tensor) -> Any:
        z_score = _compute_default_z_score(honest_count, corrupt_count) if z is None else z

        def shift_leaf(mean: Tensor, mean_square: Tensor) -> Tensor:
            standard_deviation = ops.sqrt(ops.maximum(mean_square - mean**2, 0))
            return mean - ops.cast(z_score, mean.dtype) * standard_deviation

        return tree.map_structure(shift_leaf, *moments)

    def forge_updates(updates: Value, weights: Value, keys: Value, is_corrupt: Value) -> Value:
        moment_terms, honest_mask, corrupt_mask = federated_map(
            compute_moment_terms, (updates, weights, is_corrupt)
        )
        with apply_labels(Label.UNSENT):
            moments = compute_weighted_mean(moment_terms, honest_mask)
            counts = federated_sum(honest_mask), federated_sum(corrupt_mask)
            return federated_broadcast(federated_map(shift_mean, (moments, *counts)))

    return Attack(share, forge_updates)


def _compute_default_z_score(honest_count: Tensor, corrupt_count: Tensor) -> Tensor:
    """Returns the largest z at which enough honest updates are outliers to give a majority."""
    supporter_count = ops.floor((honest_count + corrupt_count) / 2 + 1) - corrupt_count
    probability = ops.divide_no_nan(honest_count - supporter_count, honest_count)
    probability = ops.clip(probability, _MIN_TAIL_PROBABILITY, 1 - _MIN_TAIL_PROBABILITY)
    return sqrt(2) * ops.erfinv(2 * ops.cast(probability, "float64") - 1)
