"""Optimizers as pure functions, for both the clients and the server."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from fedexp.core.errors import UsageError
from fedexp.core.types.values import Tensor

Tensors = tuple[Tensor, ...]
Rates = Mapping[str, Tensor]


class Optimizer(NamedTuple):
    """A stateless optimizer.

    Attributes:
        rates: The hyperparameters. They are inputs of the program, so one trace serves all values.
        init: `init(weights)` returns the initial state.
        next: `next(rates, state, weights, gradients)` returns the next state and weights.
        get_round_rates: `get_round_rates(rates, round)` returns the hyperparameters of a round.
        compute_effective_step_size: From `rates` and a step count to the distance that those steps
            move along a constant gradient of 1. `None` unless updates are linear in the gradients.
    """

    rates: Mapping[str, np.float32]
    init: Callable[[Tensors], Any]
    next: Callable[[Rates, Any, Tensors, Tensors], tuple[Any, Tensors]]
    get_round_rates: Callable[[Rates, Tensor], Rates] = lambda rates, _: rates
    compute_effective_step_size: Callable[[Rates, Tensor], Tensor] | None = None


def sgd(
    lr: float, momentum: float = 0.0, nesterov: bool = False, weight_decay: float = 0.0
) -> Optimizer:
    """Stochastic gradient descent.

    Args:
        lr: The learning rate.
        momentum: The coefficient of Polyak's momentum, or 0 for none.
        nesterov: Whether to use Nesterov's momentum instead.
        weight_decay: The multiple of the weights that is added to the gradient.
    """
    if nesterov and not momentum:
        raise UsageError("nesterov=true has no effect with momentum=0. Set momentum, such as 0.9.")

    def apply_step(
        rates: Rates, velocity: Any, weights: Tensors, gradients: Tensors
    ) -> tuple[Any, Tensors]:
        if weight_decay:
            gradients = plus(gradients, rates["weight_decay"], weights)
        if momentum:
            velocity = plus(gradients, rates["momentum"], velocity)
            gradients = plus(gradients, rates["momentum"], velocity) if nesterov else velocity
        return velocity, plus(weights, -rates["lr"], gradients)

    def compute_effective_step_size(rates: Rates, step_count: Tensor) -> Tensor:
        steps = ops.cast(step_count, "float32")
        if not momentum:
            return rates["lr"] * steps
        rho = rates["momentum"]
        polyak_steps = (steps - rho * (1 - ops.exp(steps * ops.log(rho))) / (1 - rho)) / (1 - rho)
        return rates["lr"] * (steps + rho * polyak_steps if nesterov else polyak_steps)

    optional_rates = {"momentum": momentum, "weight_decay": weight_decay}
    return Optimizer(
        to_rates(lr=lr, **{name: rate for name, rate in optional_rates.items() if rate}),
        create_zeros_like if momentum else lambda _: (),
        apply_step,
        compute_effective_step_size=compute_effective_step_size,
    )


def adam(
    lr: float,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-7,
    bias_correction: bool = True,
    weight_decay: float = 0.0,
) -> Optimizer:
    """Adam (Kingma and Ba, 2015).

    Args:
        lr: The learning rate.
        beta1: The decay of the first moment.
        beta2: The decay of the second moment.
        epsilon: Added to the square root of the second moment.
        bias_correction: Whether to correct both moments for their start at zero.
        weight_decay: The decoupled decay of AdamW (Loshchilov and Hutter, 2019), or 0 for none.
    """

    def update_second_moment(rates: Rates, moment: Tensor, square: Tensor) -> Tensor:
        return moment + ops.cast(1 - rates["beta2"], square.dtype) * (square - moment)

    decay = {"weight_decay": weight_decay} if weight_decay else {}
    rates = to_rates(lr=lr, beta1=beta1, beta2=beta2, epsilon=epsilon, **decay)
    return _build_adaptive_optimizer(rates, update_second_moment, bias_correction)


def yogi(
    lr: float,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-3,
    bias_correction: bool = True,
) -> Optimizer:
    """Yogi (Zaheer et al., 2018), as in Algorithm 2 of Reddi et al. (2021). See `adam`."""

    def update_second_moment(rates: Rates, moment: Tensor, square: Tensor) -> Tensor:
        change = square * ops.sign(moment - square)
        return moment - ops.cast(1 - rates["beta2"], square.dtype) * change

    rates = to_rates(lr=lr, beta1=beta1, beta2=beta2, epsilon=epsilon)
    return _build_adaptive_optimizer(rates, update_second_moment, bias_correction)


def adagrad(lr: float, beta1: float = 0.0, epsilon: float = 1e-7) -> Optimizer:
    """Adagrad (Duchi et al., 2011), as in Algorithm 2 of Reddi et al. (2021). See `adam`."""
    rates = to_rates(lr=lr, beta1=beta1, epsilon=epsilon)
    return _build_adaptive_optimizer(rates, lambda _, total, square: total + square, False)


class Moments(NamedTuple):
    """The state of an adaptive optimizer: its step count, and the gradient's two moments."""

    steps: Tensor
    first: Tensors
    second: Tensors


def _build_adaptive_optimizer(
    initial_rates: Rates,
    update_second_moment: Callable[[Rates, Tensor, Tensor], Tensor],
    bias_correction: bool,
) -> Optimizer:
    """Both moments start at zero, and the second follows the square of the raw gradient."""

    def init_moments(weights: Tensors) -> Moments:
        zeros = create_zeros_like(weights)
        return Moments(ops.zeros((), "float32"), zeros, zeros)

    def apply_step(
        rates: Rates, moments: Any, weights: Tensors, gradients: Tensors
    ) -> tuple[Any, Tensors]:
        step_count = moments.steps + 1
        means = plus(moments.first, 1 - rates["beta1"], minus(gradients, moments.first))
        squares = each(
            lambda moment, gradient: update_second_moment(rates, moment, gradient * gradient),
            moments.second,
            gradients,
        )
        mean_bias, square_bias = (
            -ops.expm1(step_count * ops.log(rates[beta])) if bias_correction else 1.0
            for beta in ("beta1", "beta2")
        )

        def compute_direction(mean: Tensor, square: Tensor) -> Tensor:
            unbiased_square = square * ops.cast(1 / square_bias, square.dtype)
            return mean / (ops.sqrt(unbiased_square) + ops.cast(rates["epsilon"], square.dtype))

        if "weight_decay" in rates:
            weights = plus(weights, -rates["lr"] * rates["weight_decay"], weights)
        weights = plus(weights, -rates["lr"] / mean_bias, each(compute_direction, means, squares))
        return Moments(step_count, means, squares), weights

    return Optimizer(initial_rates, init_moments, apply_step)


def to_rates(**rates: float) -> dict[str, np.float32]:
    return {name: np.float32(rate) for name, rate in rates.items()}


def create_zeros_like(weights: Tensors) -> Tensors:
    return each(ops.zeros_like, weights)


def each(function: Callable[..., Tensor], *tensors: Tensors) -> Tensors:
    """Applies `function` to the corresponding tensors of one or more tuples."""
    return tuple(map(function, *tensors))


def minus(left: Tensors, right: Tensors) -> Tensors:
    """Returns `left - right`, tensor by tensor."""
    return each(operator.sub, left, right)


def plus(base: Tensors, factor: Tensor, more: Tensors) -> Tensors:
    """Returns `base + factor * more`, tensor by tensor, for a scalar `factor`."""
    return each(lambda left, right: left + ops.cast(factor, left.dtype) * right, base, more)
