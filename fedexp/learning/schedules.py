"""Learning-rate schedules over rounds."""

from collections.abc import Callable
from math import pi

from keras import ops

from fedexp.core.types.values import Tensor
from fedexp.learning.optimizers import Optimizer, Rates, to_rates

# From the elapsed fraction and the elapsed count of the rounds after warm-up to a factor.
_SCHEDULES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "constant": lambda fraction, count: 1.0,
    "linear": lambda fraction, count: 1 - fraction,
    "cosine": lambda fraction, count: (1 + ops.cos(pi * fraction)) / 2,
    "inverse_sqrt": lambda fraction, count: ops.rsqrt(1 + count),
}


def apply_schedule(
    optimizer: Optimizer, rounds: int, schedule: str = "constant", warmup: int = 0, decay: float = 1
) -> Optimizer:
    """Returns `optimizer` with a learning rate that depends on the round.

    Args:
        optimizer: Its `lr` is the peak rate.
        rounds: The run's round count.
        schedule: The curve after warm-up: constant, linear, cosine or inverse_sqrt.
        warmup: The number of rounds over which the rate rises linearly.
        decay: A further factor for each round after warm-up.
    """
    if (schedule, warmup, decay) == ("constant", 0, 1):
        return optimizer

    def get_round_rates(rates: Rates, round_number: Tensor) -> Rates:
        round_number = ops.cast(round_number, "float32")
        count = ops.maximum(round_number - 1 - rates["warmup"], 0)
        fraction = ops.minimum(count / ops.maximum(rates["rounds"] - rates["warmup"], 1), 1)
        factor = ops.minimum(round_number / (rates["warmup"] + 1), 1) * rates["decay"] ** count
        learning_rate = rates["lr"] * factor * _SCHEDULES[schedule](fraction, count)
        return {name: rates[name] for name in optimizer.rates} | {"lr": learning_rate}

    rates = {**optimizer.rates, **to_rates(rounds=rounds, warmup=warmup, decay=decay)}
    return optimizer._replace(rates=rates, get_round_rates=get_round_rates)
