"""The options of the groups `sampler` and `conditions`: which clients take part in a round."""

from typing import Annotated

from annotated_types import Interval

from fedexp.experiment.config.declarations import Key, Option, Traits, index_options
from fedexp.experiment.config.value_types import (
    Count,
    FractionBelowOne,
    Positive,
    PositiveFraction,
    Probability,
)

SAMPLERS = index_options(
    Option(
        "uniform",
        "A fixed number of clients per round, sampled without replacement",
        "simulation.samplers.create_uniform_sampler",
        (
            Key(
                "clients",
                Count | None,
                "Cohort size. With null, at most 10; all clients for process=local and analytics",
                None,
            ),
        ),
        runtime_inputs=("seed",),
    ),
    Option("all", "Every client in every round", "simulation.samplers.create_full_sampler"),
    Option(
        "poisson",
        "Each client is sampled independently; recommended for differential privacy",
        "simulation.samplers.create_poisson_sampler",
        (Key("rate", PositiveFraction, "Probability that a client is sampled in a round", 0.1),),
        runtime_inputs=("seed",),
    ),
)

_SYSTEM_MODEL_KEYS = (
    Key("dropout", FractionBelowOne, "Probability that a sampled client never responds", 0.0),
    Key(
        "stragglers",
        Probability,
        "Probability that a sampled client completes only a random fraction of its steps",
        0.0,
    ),
    Key("drop_stragglers", bool, "Whether stragglers' updates are discarded", False),
    Key("speed", Positive, "Median training throughput, in examples per second", 1000.0),
    Key("upload", Positive, "Median upload bandwidth, in megabits per second", 10.0),
    Key("download", Positive, "Median download bandwidth, in megabits per second", 50.0),
    Key(
        "spread",
        Annotated[float, Interval(ge=0, le=10)],
        "Standard deviation, across clients, of the logarithms of throughput and bandwidth",
        0.5,
    ),
)

CONDITIONS = index_options(
    Option(
        "ideal",
        "Every sampled client completes all of its steps",
        "simulation.system_model.create_ideal_system_model",
        runtime_inputs=("seed",),
        traits=Traits(is_instantaneous=True),
    ),
    Option(
        "realistic",
        "Simulated dropout, stragglers and latency; logs time/simulated_s",
        "simulation.system_model.SystemModel",
        _SYSTEM_MODEL_KEYS,
        runtime_inputs=("seed",),
    ),
)
