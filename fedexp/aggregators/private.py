"""Client-level differential privacy (McMahan et al., 2018), with optional adaptive clipping."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from keras import ops, tree

from fedexp.aggregators.accounting import Accountant
from fedexp.aggregators.base import (
    Aggregate,
    Aggregator,
    compute_presence_mask,
    scale_tensors,
    split_vector,
)
from fedexp.aggregators.clipping import ClipState, clip_update
from fedexp.aggregators.secure_noise import draw_secure_normal
from fedexp.core.errors import UsageError
from fedexp.core.intrinsics.aggregations import federated_sum
from fedexp.core.intrinsics.placement import federated_broadcast, federated_map
from fedexp.core.ir.labels import Label, apply_labels
from fedexp.core.privacy_sampling import PrivacySampling
from fedexp.core.secure_random import create_secret_key, derive_bytes
from fedexp.core.tracing.tracer import Value
from fedexp.core.types.values import Tensor


class PrivacyState(NamedTuple):
    """The state of `dp`. Checkpoints store the field names, and `state.json` omits `key` by them.

    Attributes:
        clip: The clipping norm and its adaptation settings.
        update_noise: The standard deviation of the noise on the sum of updates, in clipping norms.
        count_noise: The standard deviation of the noise on the count of unclipped updates.
        denominator: The expected cohort size, which divides both sums.
        key: The secret key of the next round's noise. It suffices to reproduce and subtract it.
    """

    clip: ClipState
    update_noise: Any
    count_noise: Any
    denominator: Any
    key: Any


def build_dp_aggregator(
    sampling: PrivacySampling,
    rounds: int,
    seed: int,
    account: Callable[[Accountant], None],
    clip: float,
    delta: float,
    noise_multiplier: float | None = None,
    target_epsilon: float | None = None,
    accountant: str = "rdp",
    quantile: float | None = None,
    clip_rate: float | None = None,
    count_noise: float | None = None,
    noise_seed: int | None = None,
) -> Aggregator:
    """Returns the sum of clipped updates plus Gaussian noise, over the expected cohort size.

    Clients count equally, since a weight would reveal a client's row count.

    Args:
        sampling: The distribution of cohorts.
        rounds: The number of rounds that `target_epsilon` covers.
        seed: The run's seed. It affects the noise only if `noise_seed` is set.
        account: Is called once with the `Accountant` of this aggregator.
        clip: The maximum L2 norm of an update, or its initial value if `quantile` is set.
        delta: The delta of the guarantee.
        noise_multiplier: The standard deviation of the noise divided by the sensitivity.
        target_epsilon: The epsilon to calibrate the noise to, instead of `noise_multiplier`.
        accountant: The accounting method, "rdp" or "pld".
        quantile: If set, the clipping norm adapts towards this quantile of the updates' norms.
        clip_rate: The learning rate of that adaptation.
        count_noise: The standard deviation of the noise on the count of unclipped updates. The
            default is the sensitivity times the expected cohort size, divided by 20.
        noise_seed: If set, the noise is derived from it and `seed`, and not from a secret key.

    Raises:
        UsageError: If the settings conflict, or give no meaningful guarantee.
    """
    if (noise_multiplier is None) == (target_epsilon is None):
        raise UsageError("Set either aggregator.noise_multiplier or aggregator.target_epsilon.")
    if delta * sampling.population >= 1:
        raise UsageError(
            f"aggregator.delta={delta} would allow the data of one of {sampling.population:,} "
            f"clients to be published in full. Set it well below {1 / sampling.population:.2g}."
        )
    if quantile is None and count_noise is not None:
        raise UsageError(
            f"aggregator.count_noise={count_noise} is ignored unless aggregator.quantile is set."
        )
    simulation_key = None if noise_seed is None else f"{noise_seed}/{seed}"
    privacy_accountant = Accountant(
        sampling, noise_multiplier or 0.0, delta, accountant, simulation_key
    )
    if target_epsilon:
        privacy_accountant = privacy_accountant.calibrate_noise(target_epsilon, rounds)
    account(privacy_accountant)
    total_noise = privacy_accountant.noise_multiplier * sampling.sensitivity
    update_noise, count_noise = (
        (total_noise, 0.0)
        if quantile is None
        else _split_noise_multiplier(total_noise, count_noise, sampling)
    )
    key_bytes = derive_bytes(simulation_key or create_secret_key(), "noise", 16)
    initial_state = PrivacyState(
        clip=ClipState.from_settings(clip, quantile, clip_rate),
        update_noise=np.float32(update_noise),
        count_noise=np.float32(count_noise),
        denominator=np.float32(sampling.clients),
        key=np.frombuffer(key_bytes, np.int64).copy(),
    )

    def aggregate_updates(state: Value, updates: Value, weights: Value, keys: Value) -> Aggregate:
        clip_settings = [state.clip.norm] + [state.clip.quantile] * (quantile is not None)
        broadcasts = map(federated_broadcast, clip_settings)
        contributions = federated_map(_compute_contribution, (updates, weights, *broadcasts))
        with apply_labels(Label.PRIVATE):
            sums = federated_sum(contributions)
        next_state, result = federated_map(_release_noisy_mean, (state, sums))
        return Aggregate(next_state, result, {"privacy/clip": state.clip.norm}, state.denominator)

    return Aggregator(lambda: initial_state, aggregate_updates)


def _compute_contribution(
    update: Any, weight: Tensor, max_norm: Tensor, quantile: Tensor = None
) -> tuple[Any, ...]:
    """Returns the clipped `update` and, with `quantile`, the client's term of the unclipped count.

    The term is centred on `quantile`, so that an absent client does not move the clipping norm.
    """
    clipped_update, unclipped_mask = clip_update(update, weight, max_norm)
    if quantile is None:
        return (clipped_update,)
    count_term = unclipped_mask - compute_presence_mask(weight) * quantile
    return clipped_update, count_term / _compute_count_scale(quantile)


def _release_noisy_mean(state: PrivacyState, sums: Any) -> tuple[PrivacyState, Any]:
    """Returns the next state and the noisy mean update, from the sums of the contributions."""
    standard_deviations = state.update_noise * state.clip.norm, state.count_noise
    noisy_sums, next_key = _add_noise(tuple(sums), standard_deviations, state.key)
    mean_update, *mean_count_terms = scale_tensors(noisy_sums, 1 / state.denominator)
    clip_state = state.clip
    if mean_count_terms:
        excess_fraction = mean_count_terms[0] * _compute_count_scale(clip_state.quantile)
        clip_state = clip_state.adapt_norm(clip_state.quantile + excess_fraction)
    return state._replace(clip=clip_state, key=next_key), mean_update


def _compute_count_scale(quantile: Tensor) -> Tensor:
    """Returns the divisor that bounds a count term by 1/2, as `_split_noise_multiplier` assumes."""
    return 2 * ops.maximum(quantile, 1 - quantile)


def _add_noise(sums: tuple[Any, ...], standard_deviations: Sequence[Tensor], key: Tensor) -> Any:
    """Returns `sums` with noise of the matching `standard_deviations`, and the next key.

    The noise is added in float64. Rounding to the leaf's dtype then hides the sample's low bits.
    """
    leaves = [
        (leaf, ops.cast(standard_deviation, "float64"))
        for total, standard_deviation in zip(sums, standard_deviations, strict=False)
        for leaf in tree.flatten(total)
    ]
    sizes = [prod(leaf.shape) for leaf, _ in leaves]
    normal, next_key = draw_secure_normal(key, sum(sizes))
    noisy_leaves = []
    for (leaf, scale), samples in zip(leaves, split_vector(normal, sizes), strict=True):
        noise = scale * ops.reshape(samples, leaf.shape)
        noisy_leaves.append(ops.cast(ops.cast(leaf, "float64") + noise, leaf.dtype))
    return tree.pack_sequence_as(sums, noisy_leaves), next_key


def _split_noise_multiplier(
    total_noise: float, count_noise: float | None, sampling: PrivacySampling
) -> tuple[float, float]:
    """Returns the noise on the updates and on the count, by Theorem 1 of Andrew et al. (2021).

    Releasing both sums then costs as much privacy as releasing one with `total_noise`.
    """
    if count_noise is None:
        count_noise = sampling.sensitivity * sampling.clients / 20
    if 2 * count_noise <= total_noise:
        raise UsageError(
            "Adaptive clipping would spend the whole privacy budget on the count of unclipped "
            f"updates, whose noise is {count_noise:.3g}. Sample more clients, or set "
            f"aggregator.count_noise above {total_noise / 2:.3g}."
        )
    return (total_noise and (total_noise**-2 - (2 * count_noise) ** -2) ** -0.5), count_noise
