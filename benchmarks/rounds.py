"""Times rounds of each algorithm and aggregator against plain FedAvg, interleaved in one process.

The workload is an MLP of 784-200-200-10 on Fashion-MNIST: 10 of 100 clients, in batches of 10.
"""

import os
import sys
import tempfile
from contextlib import redirect_stdout
from statistics import median

import numpy as np
from limits import report_measurements, time_call

from fedexp.runtime.machine import pin

pin(1)

import fedexp as fx
from fedexp.aggregators import robust
from fedexp.cli.main import run_command
from fedexp.experiment.build.builder import build_experiment
from fedexp.experiment.config.hydra_composition import compose_config
from fedexp.experiment.run.training import TrainingSession

MLP = "dataset=fashion_mnist partition.clients=100 composition.batch_size=10"
MOMENTUM, BATCH_NORM = (
    "client_optimizer.momentum=0.9",
    "model._target_=__main__.build_batch_norm_model",
)
# The overrides, the gradient count relative to FedAvg's, and overrides that the baseline also has.
ALGORITHMS = [
    ("process=fedsgd", 1, ""),
    ("process=fedprox", 1, ""),
    ("process=fednova", 1, ""),
    ("process=scaffold", 1, ""),
    ("process=feddyn", 1, ""),
    ("process=mimelite", 2, MOMENTUM),
    ("process=fedexp", 1, ""),
    ("process=fedbuff", 1, ""),
    ("process=fedbn", 1, BATCH_NORM),
    ("process=fedper", 1, ""),
    ("process=ditto", 2, ""),
    ("process=local", 1, "sampler.clients=10"),
    ("process=pooled", 10, "executor.workers=1"),
    ("server_optimizer=yogi", 1, ""),
    ("process=my_algorithm", 1, ""),
]
# The overrides, and the limit on the round time relative to the mean's.
AGGREGATORS = [
    ("aggregator=clipped", 1.25),
    ("aggregator=dp aggregator.noise_multiplier=0.1", 1.25),
    ("aggregator=quantized", 1.25),
    ("aggregator=quantized aggregator.bits=2", 1.25),
    ("aggregator=top_k", None),
    ("aggregator=secure_sum", None),
    ("aggregator=median", None),
    ("aggregator=krum", None),
    ("attack=little_is_enough", None),
]
ROUND_COUNT, WARM_UP_ROUNDS = 14, 2


def build_batch_norm_model(input_shape, classes):
    from keras import Input, Sequential, layers

    hidden = [layers.Dense(200), layers.BatchNormalization(), layers.ReLU()]
    return Sequential([Input(input_shape), layers.Flatten(), *hidden, layers.Dense(classes)])


def measure_time_ratio(overrides, baseline=""):
    """Returns the median ratio of round times. The two experiments alternate rounds."""
    runs = [
        TrainingSession(build_experiment(compose_config(f"{MLP} {o}".split())))
        for o in (overrides, baseline)
    ]
    times = [[run.run_round(r + 1)["time/round_s"] for run in runs] for r in range(ROUND_COUNT)]
    return median(
        seconds / baseline_seconds for seconds, baseline_seconds in times[WARM_UP_ROUNDS:]
    )


def time_large_updates(aggregator):
    def aggregate_updates(updates, weights, keys):
        return aggregator.next((), updates, weights, keys).result

    types = (f"{{{member}}}@CLIENTS" for member in ("float32[1000000]", "float64", "int64"))
    program = fx.federated_computation(aggregate_updates, *map(fx.parse_type, types))
    updates = np.random.default_rng(0).standard_normal((100, 10**6), np.float32)
    arguments = fx.Stacked(updates, 100), np.ones(100), np.arange(100)
    return median(time_call(lambda: program(*arguments))[0] for _ in range(5))


def measure_all():
    for overrides, gradient_count, shared_overrides in ALGORITHMS:
        ratio = (
            measure_time_ratio(f"{overrides} {shared_overrides}", shared_overrides) / gradient_count
        )
        yield f"`{overrides}`: time per gradient, relative to FedAvg", ratio, 1.5
    ratio = measure_time_ratio("process=my_algorithm", "process=fedprox")
    yield "the starter's algorithm, relative to the equivalent `fedprox`", ratio, 1.1
    for overrides, limit in AGGREGATORS:
        yield (
            f"`{overrides}`: round time, relative to the mean",
            measure_time_ratio(overrides),
            limit,
        )
    for name in ("median", "krum"):
        seconds = time_large_updates(getattr(robust, f"build_{name}_aggregator")())
        yield f"`{name}` of 100 updates of a million values: seconds", seconds, 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as project:
        os.chdir(project)
        with redirect_stdout(sys.stderr):
            run_command(["init"])
        report_measurements(measure_all())
