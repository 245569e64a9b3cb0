"""The options of the groups `aggregator` and `attack`."""

from typing import Annotated, Literal

from annotated_types import Interval

from fedexp.experiment.config.declarations import Key, Option, Traits, index_options
from fedexp.experiment.config.value_types import (
    Constraint,
    Count,
    NestedOption,
    NonNegativeInteger,
    OpenFraction,
    Positive,
    PositiveFraction,
    Probability,
    Seed,
    SmallCount,
    SmallPositive,
)

INNER_KEY = Key("inner", NestedOption, "Aggregator that receives the updates", {"name": "mean"})
_CLIP_KEYS = (
    Key("clip", Positive, "Maximum L2 norm of an update", 1.0),
    Key(
        "quantile",
        OpenFraction | None,
        "If set, the clipping norm adapts towards this quantile of the update norms",
        None,
    ),
    Key("clip_rate", Positive | None, "Learning rate of adaptive clipping. With null, 0.2", None),
)
_CORRUPT_COUNT = Key(
    "corrupt",
    NonNegativeInteger | None,
    "Number of corrupt clients to tolerate per round. With null, the maximum for the cohort",
    None,
)
_NoiseMultiplier = Annotated[
    float, Constraint(lambda value: value == 0 or 0.1 <= value <= 1e5, "0, or from 0.1 to 1e5")
]
_DP_KEYS = (
    *_CLIP_KEYS,
    Key(
        "noise_multiplier",
        _NoiseMultiplier | None,
        "Standard deviation of the noise over the sensitivity. Excludes `target_epsilon`",
        None,
    ),
    Key(
        "target_epsilon",
        Positive | None,
        "Epsilon after all rounds, to which the noise is calibrated. Excludes `noise_multiplier`",
        None,
    ),
    Key("delta", OpenFraction, "Delta of the (epsilon, delta) guarantee", 1e-5),
    Key(
        "accountant", Literal["rdp", "pld"], "Privacy accountant; pld is tighter and slower", "rdp"
    ),
    Key(
        "count_noise",
        Positive | None,
        "Standard deviation of the noise on adaptive clipping's count. With null, cohort size / 20",
        None,
    ),
    Key(
        "noise_seed",
        Seed | None,
        "Seed of the noise and the cohorts, for a reproducible simulation that is not private",
        None,
    ),
)
_BitWidth = Annotated[int, Constraint(lambda bits: bits in (1, 2, 4, 8), "1, 2, 4 or 8")]
_ENCODER_TRAITS = Traits(encodes_updates=True)

AGGREGATORS = index_options(
    Option(
        "mean",
        "The mean, weighted by the number of examples",
        "aggregators.mean.build_mean_aggregator",
    ),
    Option(
        "clipped",
        "Clips each update's L2 norm, then applies the inner aggregator",
        "aggregators.clipping.build_clipping_aggregator",
        (*_CLIP_KEYS, INNER_KEY),
        runtime_inputs=("clip",),
    ),
    Option("median", "The coordinate-wise median", "aggregators.robust.build_median_aggregator"),
    Option(
        "trimmed_mean",
        "The coordinate-wise mean, without the extreme values",
        "aggregators.robust.build_trimmed_mean_aggregator",
        (
            Key(
                "share",
                Annotated[float, Interval(ge=0, lt=0.5)],
                "Fraction of the values that is trimmed at each end",
                0.2,
            ),
        ),
    ),
    Option(
        "krum",
        "The update that is closest to its nearest neighbours",
        "aggregators.robust.build_krum_aggregator",
        (_CORRUPT_COUNT,),
    ),
    Option(
        "multi_krum",
        "The mean of the updates that are closest to their nearest neighbours",
        "aggregators.robust.build_multi_krum_aggregator",
        (
            _CORRUPT_COUNT,
            Key(
                "keep",
                Count | None,
                "Number of updates to average. With null, the cohort size minus `corrupt`",
                None,
            ),
        ),
    ),
    Option(
        "bulyan",
        "Iterated Krum selection, followed by a trimmed mean",
        "aggregators.robust.build_bulyan_aggregator",
        (_CORRUPT_COUNT,),
    ),
    Option(
        "geometric_median",
        "The point that minimises the weighted sum of distances to the updates",
        "aggregators.robust.build_geometric_median_aggregator",
        (Key("iterations", SmallCount, "Iterations of the smoothed Weiszfeld algorithm", 20),),
    ),
    Option(
        "quantized",
        "Quantises each update, then applies the inner aggregator",
        "aggregators.compression.build_quantizing_aggregator",
        (Key("bits", _BitWidth, "Bits per quantised value", 8), INNER_KEY),
        traits=_ENCODER_TRAITS,
    ),
    Option(
        "top_k",
        "Sends only the values of largest magnitude, then applies the inner aggregator",
        "aggregators.compression.build_top_k_aggregator",
        (Key("share", PositiveFraction, "Fraction of the values that is sent", 0.1), INNER_KEY),
        traits=_ENCODER_TRAITS,
    ),
    Option(
        "secure_sum",
        "The weighted mean, by a simulated secure sum of integers",
        "aggregators.secure.build_secure_sum_aggregator",
        (
            Key("bits", Annotated[int, Interval(ge=2, le=24)], "Bits per encoded value", 20),
            Key("bound", Positive, "Absolute bound to which each value is clipped", 1.0),
        ),
        traits=_ENCODER_TRAITS,
    ),
    Option(
        "dp",
        "Client-level differential privacy; logs epsilon",
        "aggregators.private.build_dp_aggregator",
        _DP_KEYS,
        runtime_inputs=(
            *("clip", "noise_multiplier", "target_epsilon", "delta", "noise_seed"),
            *("seed", "rounds"),
        ),
        traits=Traits(is_private=True),
    ),
)

_CORRUPT_FRACTION = Key("share", Probability, "Fraction of all clients that is corrupt", 0.2)
_FACTOR = Key("factor", SmallPositive, "Factor on each corrupt client's update", 1.0)


def _declare_attack(name: str, description: str, factory: str, *keys: Key) -> Option:
    return Option(name, description, factory, (_CORRUPT_FRACTION, *keys), runtime_inputs=("share",))


ATTACKS = index_options(
    Option("none", "All clients are honest", "aggregators.attacks.build_no_attack"),
    _declare_attack(
        "label_flip",
        "Corrupt clients train on reversed class labels",
        "simulation.poisoning.LabelFlip",
        _FACTOR,
    ),
    _declare_attack(
        "sign_flip",
        "Corrupt clients negate their updates",
        "aggregators.attacks.build_sign_flip_attack",
        _FACTOR,
    ),
    _declare_attack(
        "noise",
        "Corrupt clients send Gaussian noise",
        "aggregators.attacks.build_noise_attack",
        Key("deviation", SmallPositive, "Standard deviation of the noise", 1.0),
    ),
    _declare_attack(
        "scaling",
        "Corrupt clients scale their updates",
        "aggregators.attacks.build_scaling_attack",
        _FACTOR._replace(default=10.0),
    ),
    _declare_attack(
        "little_is_enough",
        "Corrupt clients send the honest mean, shifted by z standard deviations",
        "aggregators.attacks.build_little_is_enough_attack",
        Key(
            "z",
            SmallPositive | None,
            "Shift from the honest mean, in standard deviations. With null, the paper's formula",
            None,
        ),
    ),
    _declare_attack(
        "backdoor",
        "Corrupt clients train a backdoor trigger; logs attack/success_rate",
        "simulation.poisoning.Backdoor",
        Key("target", NonNegativeInteger, "Class index that the trigger activates", 0),
        Key("rows", PositiveFraction, "Fraction of a corrupt client's rows with the trigger", 0.5),
        _FACTOR,
    ),
)
