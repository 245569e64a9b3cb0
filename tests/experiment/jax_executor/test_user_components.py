"""A user's components with `executor=jax`: which run, which fall back, and which are refused."""

import json

import numpy as np
import pytest

import fedexp as fx
from fedexp.cli.main import run_command
from fedexp.core.errors import UsageError
from fedexp.experiment.build.builder import build_experiment
from fedexp.experiment.config.hydra_composition import compose_config
from fedexp.experiment.run.executor_notices import generate_executor_notices
from fedexp.runtime.reference.executor_stack import Reference

pytestmark = pytest.mark.jax

BASE_OVERRIDES = ["executor=jax", "sampler.clients=2"]
FALLBACK_OVERRIDES = ["model=linear", f"composition._target_={__name__}.build_centering_reader"]


def build_tensorflow_model():
    import tensorflow as tf

    return tf.keras.Sequential()


def build_tensorflow_reader(store):
    take_batch = fx.tf_computation(lambda data: data.take(1))
    return fx.federated_computation(
        lambda client: take_batch(fx.read_batches(store, client, batch_size=4)), str
    )


def build_failing_model():
    raise ZeroDivisionError


def build_centering_reader(store):
    def center_batch(batch):
        return {"x": batch["x"] - batch["x"].mean(axis=0), "y": batch["y"]}

    def read_client(client):
        return fx.sequence_map(center_batch, fx.read_batches(store, client, batch_size=100))

    return fx.federated_computation(read_client, str)


def build_scaling_reader(store):
    def scale_batch(batch):
        return {"x": 2 * batch["x"], "y": batch["y"]}

    def read_client(client):
        batches = fx.read_batches(store, client.id, share=client.share, batch_size=50, epochs=2)
        return fx.sequence_map(scale_batch, batches, rowwise=True)

    return fx.federated_computation(read_client, fx.parse_type("<id=string,share=float32>"))


def build_from_overrides(*overrides):
    return build_experiment(compose_config([*BASE_OVERRIDES, *overrides]))


@pytest.mark.parametrize(
    ("group", "function", "source_line"),
    [
        ("model", "build_tensorflow_model", "import tensorflow as tf"),
        ("composition", "build_tensorflow_reader", "take_batch = fx.tf_computation"),
    ],
)
def test_component_that_needs_tensorflow_is_refused_by_name(group, function, source_line):
    override = f"{group}._target_={__name__}.{function}"
    with pytest.raises(UsageError, match=rf"^{override} needs TensorFlow.*\n.*: {source_line}"):
        build_from_overrides(override)


def test_unrelated_error_in_component_is_not_translated():
    with pytest.raises(ZeroDivisionError):
        build_from_overrides(f"model._target_={__name__}.build_failing_model")


def test_rowwise_composition_is_compiled_and_counted_without_running(monkeypatch):
    experiment = build_from_overrides(
        "model=linear", f"composition._target_={__name__}.build_scaling_reader"
    )
    assert not list(generate_executor_notices(experiment))
    monkeypatch.delattr(Reference, "run")
    row_counts = experiment.participation.row_counter(1, np.arange(2), np.array([1, 0.5]))
    assert list(row_counts) == list(experiment.train.sizes[:2] * [2, 1])


def test_fallback_notice_names_program_and_function():
    notices = list(generate_executor_notices(build_from_overrides(*FALLBACK_OVERRIDES)))
    assert notices[0] == (
        "executor=jax runs training one client at a time, which is slow: center_batch cannot take "
        "a padded batch."
    )


@pytest.mark.parametrize(
    ("overrides", "verdict", "detail"),
    [
        (["model=linear", "process=scaffold", "precision=tf32"], "agrees", ""),
        (
            FALLBACK_OVERRIDES,
            "not used",
            "it falls back to the reference executor: center_batch cannot take a padded batch",
        ),
    ],
)
def test_check_command_compares_engine_with_reference(overrides, verdict, detail, capsys):
    assert run_command(["check", *BASE_OVERRIDES, *overrides, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["findings"]
    findings = {row["way"]: (row["verdict"], row["detail"]) for row in rows}
    assert findings["jax"] == (verdict, detail)
    assert findings["the engine of tensorflow"] == ("not used", "tensorflow is not installed")
