"""The TensorFlow engine in this process, against the JAX engine in one child process."""

import sys
from importlib.util import find_spec

import keras
import numpy as np
import pytest
import tensorflow as tf

from fedexp.data.dataset import Dataset, Examples
from fedexp.experiment.build.builder import build_experiment
from fedexp.experiment.config.hydra_composition import compose_config
from fedexp.experiment.config.options import GROUPS
from fedexp.experiment.run import consistency_check
from fedexp.experiment.run.consistency_check import compare_engines, create_first_round
from fedexp.experiment.run.engine_comparison import start_other_engine

pytestmark = pytest.mark.skipif(not find_spec("jax"), reason="the extra jax is not installed")

TOLERANCE = 1e-4
CLIENT_SIZES = [3, 6, 9]
BASE_OVERRIDES = (
    f"dataset._target_={__name__}.create_images sampler=all composition.batch_size=4 "
    "client_optimizer.lr=0.05 executor.workers=1"
)
COMPARABLE_CASES = {
    "linear": "model=linear process=ditto",
    "mlp": "model=mlp model.hidden=[4] aggregator=dp aggregator.noise_multiplier=1",
    "cnn": "model=cnn model.filters=[2] model.hidden=[4] composition.transforms=[flip]",
    "lenet": "model=lenet",
    "resnet18": "model=resnet18 model.width=2 model.groups=1 client_optimizer.lr=0.001",
    "lstm": "model=lstm model.hidden=[3]",
    "keras": "model=keras model.path=batch_norm.keras",
    "frozen": f"model._target_={__name__}.build_frozen_model",
}
SKIPPED_CASES = {
    "dropout": ("model=cnn model.filters=[2] model.dropout=0.5", "draws random numbers"),
    "noise": ("model=linear attack=noise", "draw_noise draws random numbers"),
    "bfloat16": ("model.hidden=[4] precision=mixed_bfloat16", "precision=mixed_bfloat16"),
    "tensorflow": (
        f"model._target_={__name__}.build_tensorflow_model",
        "build_tensorflow_model needs TensorFlow",
    ),
}


def create_images():
    rng, clients = np.random.default_rng(0), np.repeat(["a", "b", "c"], CLIENT_SIZES)
    x = rng.normal(size=(len(clients), 16, 16)).astype("float32")
    return Dataset(*[Examples(x, np.arange(len(clients)) % 3, clients)] * 2)


def build_network(*hidden_layers):
    layers = keras.layers.Flatten(), *hidden_layers, keras.layers.Dense(3)
    return keras.Sequential([keras.Input((16, 16)), *layers])


def build_frozen_model():
    return build_network(keras.layers.Dense(4, trainable=False))


def build_tensorflow_model():
    return build_network(keras.layers.Dense(4, activation=tf.math.tanh))


def create_round(overrides):
    config = compose_config(f"{BASE_OVERRIDES} {overrides}".split())
    return create_first_round(build_experiment(config))


@pytest.fixture(name="results", scope="module")
def run_cases_on_jax(project):
    """The round and the JAX engine's result, by case."""
    layers = keras.layers.Dense(4), keras.layers.BatchNormalization()
    build_network(*layers).save("batch_norm.keras")
    cases = COMPARABLE_CASES | {name: case[0] for name, case in SKIPPED_CASES.items()}
    rounds = list(map(create_round, cases.values()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")
        with start_other_engine(rounds) as process:
            return dict(
                zip(cases, zip(rounds, process.wait_for_results(), strict=True), strict=True)
            )


@pytest.mark.parametrize("name", dict.fromkeys([*GROUPS["model"], *COMPARABLE_CASES]))
def test_engines_with_unequal_clients_agree(results, name):
    finding = compare_engines(*results[name], TOLERANCE)
    assert finding.verdict == "agrees", finding.detail


@pytest.mark.parametrize("name", SKIPPED_CASES)
def test_incomparable_round_is_not_used_with_reason(results, name):
    finding = compare_engines(*results[name])
    assert finding.verdict == "not used"
    assert SKIPPED_CASES[name][1] in finding.detail


def test_result_for_other_clients_differs(results):
    first_round, result = results["linear"]
    reversed_round = first_round._replace(clients=first_round.clients[::-1])
    assert compare_engines(reversed_round, result).verdict == "differs"


def test_comparison_without_jax_is_not_used(results, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with start_other_engine([results["linear"][0]]) as process:
        assert process.wait_for_results()[0].skip_reason == "jax is not installed"


def test_comparison_after_timeout_is_not_used(results):
    with start_other_engine([results["linear"][0]]) as process:
        assert "timed out" in consistency_check._wait_for_result(process, timeout=0).skip_reason
