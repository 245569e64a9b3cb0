"""Every declared run-time input leaves the traced TensorFlow graphs unchanged."""

from collections import Counter

import pytest

from fedexp.backends.tensorflow.graphs import iterate_nodes
from fedexp.experiment.build import builder, trace_cache
from fedexp.experiment.build.dataset_builder import load_clients
from fedexp.experiment.config.hydra_composition import compose_config
from fedexp.experiment.config.options import GROUPS, TOP_LEVEL_RUNTIME_INPUTS

# Two values for each argument. A zero exposes code that branches on it.
VALUES = {
    "noise_seed": (1, 2),
    "name": ("a", "b"),
    "seed": (0, 1),
    "rounds": (3, 7),
    "evaluation.every": (1, 2),
    "lr": (0.1, 0),
    "beta1": (0.8, 0),
    "beta2": (0.9, 0),
    "epsilon": (0.01, 0.02),
    "momentum": (0.5, 0.7),
    "weight_decay": (0.01, 0.03),
    "mu": (0.3, 0),
    "alpha": (0.1, 0.2),
    "clip": (2, 3),
    "noise_multiplier": (0, "null"),
    "target_epsilon": ("null", 5),
    "delta": (1e-5, 1e-4),
    "share": (0.3, 0),
}
# Options that can be combined, so that few configs cover all declarations.
COMBINATIONS = [
    "process=fedprox aggregator=dp sampler=all attack=sign_flip server_optimizer=adam",
    "process=ditto aggregator=clipped attack=backdoor client_optimizer=adam sampler=poisson",
    "process=feddyn attack=little_is_enough client_optimizer=adamw server_optimizer=yogi",
    "process=fedexp attack=noise client_optimizer=yogi server_optimizer=adagrad",
    "process=fednova attack=scaling server_optimizer=adamw conditions=realistic",
    "process=mimelite attack=label_flip client_optimizer=adagrad",
]
BASE_OVERRIDES = ["model=linear", "client_optimizer.schedule=cosine"]


def compose_variants(combination):
    """Returns two configs that differ in every key that their options declare."""
    overrides = [*BASE_OVERRIDES, *combination.split()]
    keys = {name: name for name in TOP_LEVEL_RUNTIME_INPUTS}
    for group, component in compose_config(overrides).components.items():
        option = GROUPS[group][component.option]
        declared = {*option.runtime_inputs, *option.runtime_switches} - keys.keys()
        keys |= {f"{group}.{name}": name for name in declared}
    return [
        compose_config(
            [*overrides, *(f"{key}={VALUES[name][index]}" for key, name in keys.items())]
        )
        for index in (0, 1)
    ]


def get_shared_traces(config):
    return trace_cache.get_trace_cache(config, load_clients(config), [])


def count_traced_operations(config, monkeypatch):
    """Builds `config` with an empty cache, and counts each function's operations and constants."""
    functions = {}
    monkeypatch.setattr(builder, "get_trace_cache", lambda *_: functions)
    builder.build_experiment(config)
    return {
        key: Counter(
            (node.op, node.attr["value"].SerializeToString() if node.op == "Const" else None)
            for node in iterate_nodes(function.traced.graph.as_graph_def())
        )
        for key, function in functions.items()
    }


@pytest.mark.parametrize("combination", COMBINATIONS)
def test_shared_traces_with_other_runtime_inputs_equal_fresh_traces(combination, monkeypatch):
    config, variant = compose_variants(combination)
    assert get_shared_traces(config) is get_shared_traces(variant)
    shared, fresh = (
        count_traced_operations(config, monkeypatch),
        count_traced_operations(variant, monkeypatch),
    )
    assert fresh
    assert [key[0] for key in fresh if fresh[key] != shared.get(key)] == []


@pytest.mark.parametrize("process", ["fedavg", "kmeans"])
def test_shared_traces_with_other_data_equal_fresh_traces(process, monkeypatch):
    config, variant = (
        compose_config([f"process={process}", "dataset=synthetic", f"dataset.beta={beta}"])
        for beta in (0, 1)
    )
    is_shared = get_shared_traces(config) is get_shared_traces(variant)
    assert not is_shared or count_traced_operations(config, monkeypatch) == count_traced_operations(
        variant, monkeypatch
    )


def test_combinations_cover_every_option_with_runtime_keys():
    covered = {
        (group, component.option)
        for combination in COMBINATIONS
        for group, component in compose_config(combination.split()).components.items()
    }
    declared = {
        (group, name)
        for group, options in GROUPS.items()
        for name, option in options.items()
        if option.runtime_inputs or option.runtime_switches
    }
    assert declared - covered == set()


@pytest.mark.parametrize(
    ("common", "override", "other_override"),
    [
        ("process=fedprox", "process.mu=0.1", "process.mu=0.2"),
        ("process=kmeans", "seed=0", "seed=1"),
        ("model=linear", "client_optimizer.momentum=0", "client_optimizer.momentum=0.5"),
    ],
)
def test_traces_with_undeclared_difference_are_not_shared(
    common, override, other_override, monkeypatch
):
    fedprox = GROUPS["process"]["fedprox"]
    monkeypatch.setitem(GROUPS["process"], "fedprox", fedprox._replace(runtime_inputs=()))
    configs = compose_config([common, override]), compose_config([common, other_override])
    assert get_shared_traces(configs[0]) is not get_shared_traces(configs[1])
