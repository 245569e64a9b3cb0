"""Models that Keras cannot load from their file alone, in `fedexp predict` and in MLflow."""

import json
import shutil
import site
import subprocess
import sys
import urllib.request
import venv
from pathlib import Path

import numpy as np
import pytest
from commands import find_free_port, start_process, wait_for_server
from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts

import fedexp as fx
from fedexp.experiment.tracking.mlflow_store import get_mlflow_environment, get_tracking_uri

SOURCE = """
import functools
import pathlib

import keras
import numpy as np

from custom_constants import FACTOR


def compute_loss(labels, outputs):
    return keras.losses.mean_squared_error(labels, outputs)


def build_with_loss(input_shape):
    model = keras.Sequential([keras.Input(input_shape), keras.layers.Dense(1)])
    model.compile(loss=compute_loss)
    return model


def build_with_lambda(input_shape):
    scale = keras.layers.Lambda(lambda x: FACTOR * x)
    return keras.Sequential([keras.Input(input_shape), scale, keras.layers.Dense(1)])


def build_with_file(input_shape):
    factor = float(np.loadtxt(pathlib.Path(__file__).with_name("factor.txt")))
    scale = keras.layers.Lambda(lambda x: factor * x)
    return keras.Sequential([keras.Input(input_shape), scale, keras.layers.Dense(1)])


class Scaled(keras.Model):
    def __init__(self, create_head=None, **settings):
        super().__init__(**settings)
        self.head = create_head() if create_head else keras.layers.Dense(1)

    def call(self, x):
        return self.head(FACTOR * x)


def build_subclassed():
    return Scaled()


def build_unserializable():
    return Scaled(functools.partial(keras.layers.Dense, 1))
"""
ROWS = np.random.default_rng(0).normal(size=(60, 3)).astype("float32")


def unload_modules():
    for name in ("custom_models", "custom_constants"):
        sys.modules.pop(name, None)


def train_model(function_name):
    """Returns the run, and NumPy's predictions from the weights in its checkpoint."""
    result = fx.run(
        f"dataset=arrays dataset.path=rows.npz model._target_=custom_models.{function_name} "
        "rounds=2 partition.clients=2"
    )
    with np.load(result.folder / "checkpoint.npz") as archive:
        kernel, bias = archive["server/0"], archive["server/1"]
    factor = 1 if function_name == "build_with_loss" else 3
    return result, (factor * ROWS[:4] @ kernel + bias)[:, 0]


@pytest.fixture(autouse=True)
def write_custom_project(project, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("custom_models.py").write_text(SOURCE)
    Path("custom_constants.py").write_text("FACTOR = 3\n")
    np.savez("rows.npz", x=ROWS, y=ROWS @ np.float32([0.5, -1, 2]))
    unload_modules()


@pytest.mark.parametrize(
    "function_name",
    ["build_with_loss", "build_with_lambda", "build_subclassed", "build_unserializable"],
)
def test_predict_with_custom_model_uses_archived_code(function_name):
    result, expected = train_model(function_name)
    assert (result.folder / "model_code.zip").exists() == (function_name != "build_with_loss")
    np.testing.assert_allclose(fx.predict(result.folder, ROWS[:4]).prediction, expected, 1e-5)
    Path("custom_constants.py").write_text("FACTOR = 500\n")
    unload_modules()
    np.testing.assert_allclose(fx.predict(result.folder, ROWS[:4]).prediction, expected, 1e-5)


def test_predict_without_code_archive_requires_unchanged_project():
    result, expected = train_model("build_with_lambda")
    (result.folder / "model_code.zip").unlink()  # as in a run of release 0.1.0
    np.testing.assert_allclose(fx.predict(result.folder, ROWS[:4]).prediction, expected, 1e-5)
    Path("custom_constants.py").write_text("FACTOR = 500\n")
    unload_modules()
    with pytest.raises(fx.UsageError, match="the module custom_constants has changed"):
        fx.predict(result.folder, ROWS[:4])


def test_predict_with_differing_rebuilt_model_raises_usage_error():
    Path("factor.txt").write_text("3")
    result, expected = train_model("build_with_file")
    np.testing.assert_allclose(fx.predict(result.folder, ROWS[:4]).prediction, expected, 1e-5)
    Path("factor.txt").write_text("3.1")
    with pytest.raises(fx.UsageError, match="outputs differ from those of the trained model"):
        fx.predict(result.folder, ROWS[:4])


def test_logged_model_in_fresh_environment_serves_predictions(project, tmp_path):
    """The environment shares the installed libraries, but has neither fedexp nor the project."""
    result, expected = train_model("build_subclassed")
    client = MlflowClient(get_tracking_uri(project / "outputs"))
    (output,) = client.get_run(result.run_id).outputs.model_outputs
    location = client.get_logged_model(output.model_id).artifact_location
    model = Path(shutil.copytree(download_artifacts(location), tmp_path / "model"))
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv/bin/python"
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (wheel,) = (r for r in (model / "requirements.txt").read_text().split() if "fedexp" in r)
    install = ["install", "--no-index", "--no-deps", "--no-compile", "--target", packages, wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], cwd=model, check=True)
    (packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))

    port = find_free_port()
    serve = f"models serve --env-manager local --host 127.0.0.1 --port {port} --model-uri model"
    variables = {k: v for k, v in get_mlflow_environment().items() if k.startswith("MLFLOW_")}
    Path(tmp_path / "venv/bin/uvicorn").write_text(f'#!/bin/sh\nexec {python} -m uvicorn "$@"\n')
    Path(tmp_path / "venv/bin/uvicorn").chmod(0o755)
    variables |= {"PATH": f"{python.parent}:/usr/bin:/bin", "PYTHONPATH": ""}
    with start_process(serve.split(), tmp_path, [python, "-m", "mlflow"], **variables):
        wait_for_server(port)
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/invocations",
            json.dumps({"inputs": ROWS[:4].tolist()}).encode(),
            {"Content-Type": "application/json"},
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        predictions = json.load(opener.open(request))["predictions"]
    np.testing.assert_allclose([row["prediction"] for row in predictions], expected, 1e-5)
