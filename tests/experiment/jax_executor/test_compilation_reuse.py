"""`executor=jax` compiles a round once: for the jobs of a sweep, and for later processes."""

import json
import os
import subprocess
import sys

import jax
import pytest
from mlflow import MlflowClient

from fedexp.cli.main import run_command
from fedexp.experiment.storage.run_directory import RunRecord, read_mlflow_link
from fedexp.experiment.tracking.mlflow_store import get_tracking_uri

pytestmark = pytest.mark.jax

OVERRIDES = ["executor=jax", "model=mlp", "model.hidden=[3]", "rounds=2"]
CACHE_SCRIPT = """
import collections, json, sys, jax
from fedexp.runtime.machine import pin
pin(1, backend="jax")
from fedexp.experiment.build.builder import build_experiment
from fedexp.experiment.config.hydra_composition import compose_config
from fedexp.experiment.run.training import TrainingSession

session, events = TrainingSession(build_experiment(compose_config(sys.argv[1:]))), []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
print(json.dumps([session.run_round(1)["train/loss"], collections.Counter(events)]))
"""


@pytest.fixture(name="compilations")
def record_compilations():
    """The name of each function that XLA compiles, or loads from the disk cache."""
    names = []

    def record_event(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield names
    jax.monitoring.unregister_event_duration_listener(record_event)


def test_sweep_over_seed_and_learning_rate_compiles_once(project, compilations):
    assert run_command(["run", *OVERRIDES]) == 0
    assert compilations
    compilations.clear()
    swept = ["name=swept", "seed=1,2", "client_optimizer.lr=0.2,0.3"]
    assert run_command(["run", "-m", *OVERRIDES, *swept]) == 0
    assert not compilations

    directories = [path.parent for path in project.glob("outputs/swept/*/model.keras")]
    client = MlflowClient(get_tracking_uri(project / "outputs"))
    runs = [client.get_run(read_mlflow_link(directory)["id"]) for directory in directories]
    assert {run.info.status for run in runs} == {"FINISHED"}
    settings = {(run.data.params["seed"], run.data.params["client_optimizer.lr"]) for run in runs}
    assert settings == {(seed, rate) for seed in "12" for rate in ("0.2", "0.3")}
    losses = [RunRecord.from_directory(path).history[2]["eval/loss"] for path in directories]
    assert [run.data.metrics["eval/loss"] for run in runs] == losses
    assert len(set(losses)) == 4


def test_second_process_loads_round_from_disk_cache(tmp_path):
    # By default, JAX stores only a program that took a second to compile.
    variables = {"FEDEXP_CACHE": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    variables |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # this process also uses the GPU
    command = [sys.executable, "-c", CACHE_SCRIPT, *OVERRIDES]
    (first_loss, first_events), (second_loss, second_events) = (
        json.loads(subprocess.check_output(command, env=os.environ | variables, cwd=tmp_path))
        for _ in range(2)
    )
    assert first_events["cache_misses"] == second_events["cache_hits"] > 0
    assert "cache_misses" not in second_events
    assert second_loss == first_loss
