"""Commands on the backend jax, in processes that cannot import TensorFlow."""

import io
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import FEDEXP_COMMAND, get_clean_environment
from mlflow import MlflowClient
from support import assert_same, load_test_population, load_weights

from fedexp.experiment.storage.run_directory import RunRecord, read_mlflow_link
from fedexp.experiment.tracking.mlflow_store import get_tracking_uri

pytestmark = pytest.mark.skipif(not find_spec("jax"), reason="the extra jax is not installed")

ON_JAX = ["executor=reference", "executor.backend=jax"]
QUICKSTART = ["+experiment=quickstart", *ON_JAX]
PYFUNC_SCRIPT = """
import sys, mlflow.pyfunc, numpy
model = mlflow.pyfunc.load_model(sys.argv[1])
print(*model.predict(numpy.load("rows.npy")).prediction)
"""


def run_without_tensorflow(*arguments, program=FEDEXP_COMMAND):
    """Returns the standard output of a process in which, as in its children, the import fails."""
    (stub_directory := Path("stubs").absolute()).mkdir(exist_ok=True)
    (stub_directory / "tensorflow.py").write_text("raise ImportError('TensorFlow is blocked')")
    environment = get_clean_environment()
    search_path = filter(None, [str(stub_directory), environment.get("PYTHONPATH")])
    environment["PYTHONPATH"] = os.pathsep.join(search_path)
    process = subprocess.run(
        [*program, *arguments], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def run_quickstart(name, rounds):
    run_without_tensorflow("run", *QUICKSTART, f"name={name}", f"rounds={rounds}")
    (directory,) = Path("outputs", name).absolute().iterdir()
    return directory


@pytest.fixture(name="run_directory", scope="module")
def create_two_round_run(project):
    return run_quickstart("uninterrupted", 2)


def test_run_on_jax_trains_and_logs_jax_version(project, run_directory):
    history = RunRecord.from_directory(run_directory).history
    assert history[2]["eval/loss"] < history[0]["eval/loss"]
    client = MlflowClient(get_tracking_uri(project / "outputs"))
    run = client.get_run(read_mlflow_link(run_directory)["id"])
    assert run.info.status == "FINISHED"
    assert run.data.metrics["eval/loss"] == history[2]["eval/loss"]
    assert "version.jax" in run.data.tags
    assert "version.tensorflow" not in run.data.tags


def test_resume_on_jax_is_bitwise_identical(run_directory):
    resumed_directory = run_quickstart("resumed", 1)
    run_without_tensorflow("resume", str(resumed_directory), "rounds=2")
    assert_same(load_weights(resumed_directory), load_weights(run_directory))


def test_predict_command_and_logged_model_on_jax_have_logged_accuracy(run_directory):
    x, y = load_test_population("+experiment=quickstart").stores["test"].columns
    np.save("rows.npy", x)
    output = run_without_tensorflow("predict", str(run_directory), "rows.npy")
    predictions = pd.read_csv(io.StringIO(output)).prediction
    history = RunRecord.from_directory(run_directory).history
    assert np.mean(predictions == y) == history[2]["eval/accuracy"]

    client = MlflowClient(get_tracking_uri(run_directory.parents[1]))
    (logged_model,) = client.get_run(read_mlflow_link(run_directory)["id"]).outputs.model_outputs
    location = client.get_logged_model(logged_model.model_id).artifact_location
    output = run_without_tensorflow(PYFUNC_SCRIPT, location, program=[sys.executable, "-c"])
    assert list(map(int, output.split())) == list(predictions)


def test_check_command_on_jax_skips_tensorflow_modes_with_reason(project):
    overrides = [*ON_JAX, "model=linear", "sampler.clients=3"]
    findings = json.loads(run_without_tensorflow("check", *overrides, "--json"))["findings"]
    assert {row["way"] for row in findings if row["verdict"] == "agrees"} == {"raw", "tree", "jax"}
    *skipped, other_engine = [row for row in findings if row["verdict"] != "agrees"]
    assert other_engine["verdict"] == "not used"
    assert "TensorFlow is blocked" in other_engine["detail"]
    assert {"function", "xla", "saved", "local, graph"} <= {row["way"] for row in skipped}
    assert {row["detail"] for row in skipped} == {"it needs the backend tensorflow"}
