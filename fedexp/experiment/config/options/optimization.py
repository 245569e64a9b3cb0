"""The options of `client_optimizer` and `server_optimizer`, which differ only in their defaults."""

from typing import Literal

from fedexp.experiment.config.declarations import Key, Option, index_options
from fedexp.experiment.config.value_types import (
    FractionBelowOne,
    NonNegative,
    NonNegativeInteger,
    Positive,
    PositiveFraction,
)

SCHEDULE_KEYS = (
    Key(
        "schedule",
        Literal["constant", "linear", "cosine", "inverse_sqrt"],
        "Learning-rate schedule over the rounds after warm-up",
        "constant",
    ),
    Key("warmup", NonNegativeInteger, "Rounds of linear learning-rate warm-up", 0),
    Key("decay", PositiveFraction, "Factor on the learning rate per round after warm-up", 1.0),
)
_ADAM_INPUTS = ("lr", "beta1", "beta2", "epsilon")


def _declare_learning_rate(default: float) -> Key:
    return Key("lr", NonNegative, "Learning rate", default)


def _declare_beta1(default: float) -> Key:
    return Key("beta1", FractionBelowOne, "Decay rate of the first moment", default)


def _declare_epsilon(default: float) -> Key:
    return Key("epsilon", Positive, "Constant added to the root of the second moment", default)


def _declare_adam_keys(lr: float, epsilon: float) -> tuple[Key, ...]:
    return (
        _declare_learning_rate(lr),
        _declare_beta1(0.9),
        Key("beta2", FractionBelowOne, "Decay rate of the second moment", 0.999),
        _declare_epsilon(epsilon),
        Key("bias_correction", bool, "Whether the moments are bias-corrected", True),
    )


def _declare_optimizers(
    sgd_lr: float, adam_lr: float, adagrad_lr: float, epsilon: float
) -> dict[str, Option]:
    return index_options(
        Option(
            "sgd",
            "Gradient descent, with optional momentum",
            "learning.optimizers.sgd",
            (
                _declare_learning_rate(sgd_lr),
                Key("momentum", FractionBelowOne, "Momentum coefficient", 0.0),
                Key("nesterov", bool, "Whether to use Nesterov momentum", False),
                Key("weight_decay", NonNegative, "Weight decay, added to the gradient", 0.0),
                *SCHEDULE_KEYS,
            ),
            runtime_inputs=("lr",),
            runtime_switches=("momentum", "weight_decay"),
        ),
        Option(
            "adam",
            "Adam",
            "learning.optimizers.adam",
            (*_declare_adam_keys(adam_lr, epsilon), *SCHEDULE_KEYS),
            runtime_inputs=_ADAM_INPUTS,
        ),
        Option(
            "adamw",
            "Adam with decoupled weight decay",
            "learning.optimizers.adam",
            (
                *_declare_adam_keys(adam_lr, epsilon),
                Key("weight_decay", NonNegative, "Decoupled weight decay", 0.004),
                *SCHEDULE_KEYS,
            ),
            runtime_inputs=_ADAM_INPUTS,
            runtime_switches=("weight_decay",),
        ),
        Option(
            "adagrad",
            "Adagrad",
            "learning.optimizers.adagrad",
            (
                _declare_learning_rate(adagrad_lr),
                _declare_beta1(0.0),
                _declare_epsilon(epsilon),
                *SCHEDULE_KEYS,
            ),
            runtime_inputs=("lr", "beta1", "epsilon"),
        ),
        Option(
            "yogi",
            "Yogi: Adam with an additive update of the second moment",
            "learning.optimizers.yogi",
            (*_declare_adam_keys(adam_lr, epsilon=1e-3), *SCHEDULE_KEYS),
            runtime_inputs=_ADAM_INPUTS,
        ),
    )


CLIENT_OPTIMIZERS = _declare_optimizers(sgd_lr=0.05, adam_lr=0.001, adagrad_lr=0.01, epsilon=1e-7)
SERVER_OPTIMIZERS = _declare_optimizers(sgd_lr=1.0, adam_lr=0.01, adagrad_lr=0.03, epsilon=1e-3)
