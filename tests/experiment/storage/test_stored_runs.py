"""Stored runs contain no secrets, and are invalidated when user code changes."""

import pickle
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from mlflow import MlflowClient

import fedexp as fx
from fedexp.cli.main import run_command
from fedexp.experiment.config.hydra_composition import compose_config
from fedexp.experiment.storage.run_directory import RunRecord, read_mlflow_link
from fedexp.experiment.sweeps.jobs import JobSpec
from fedexp.experiment.tracking.mlflow_store import get_tracking_uri

SECRET = "hf_s3cr3tT0ken"
MODEL_SOURCE = """
import keras

def build_model(input_shape, classes, token=None, headers=()):
    from blocks.heads import create_head

    head = create_head(classes)
    return keras.Sequential([keras.Input(input_shape), keras.layers.Flatten(), head])

def create_sampler(population, token):
    def sample_cohort(round_):
        raise ValueError(f"The service rejected {token}.")

    return sample_cohort
"""
HEADS_SOURCE = """
import keras
from .settings import USE_BIAS

def create_head(classes):
    return keras.layers.Dense(classes, use_bias=USE_BIAS)
"""


def write_files(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


def unload_modules(directory):
    """Removes the modules under `directory` from `sys.modules`, to simulate a new process."""
    for name, module in list(sys.modules.items()):
        locations = [getattr(module, "__file__", None), *vars(module).get("__path__", ())]
        if any(str(location).startswith(str(directory)) for location in locations):
            del sys.modules[name]
    sys.path_importer_cache.clear()


def read_all_bytes(directory):
    """Yields the path and content of each file under `directory`, and of each archive member."""
    for path in filter(Path.is_file, Path(directory).rglob("*")):
        yield path, path.read_bytes()
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                yield from ((path / name, archive.read(name)) for name in archive.namelist())


@pytest.fixture(name="model_project")
def write_model_project(working_directory, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write_files({
        "network.py": MODEL_SOURCE,
        "blocks/heads.py": HEADS_SOURCE,
        "blocks/settings.py": "USE_BIAS = True\n",
        "unrelated.py": "",
    })  # fmt: skip
    yield working_directory
    for name in ("network", "blocks", "blocks.heads", "blocks.settings", "entry", "extra"):
        sys.modules.pop(name, None)


def test_sweep_reruns_after_module_change_but_not_after_move(
    model_project, tmp_path_factory, monkeypatch, capsys
):
    def run_sweep():
        unload_modules(model_project)
        capsys.readouterr()
        assert run_command(["run", "-m", "model._target_=network.build_model", "rounds=1"]) == 0
        return capsys.readouterr().err

    assert "earlier" not in run_sweep()
    write_files({"unrelated.py": "CHANGED = True\n"})
    assert "finished earlier" in run_sweep()
    write_files({"blocks/settings.py": "USE_BIAS = False\n"})
    assert "earlier" not in run_sweep()
    losses = {
        RunRecord.from_directory(job).history[1]["eval/loss"]
        for job in Path().glob("outputs/*/job_*")
    }
    assert len(losses) == 2
    monkeypatch.chdir(shutil.copytree(model_project, tmp_path_factory.mktemp("moved") / "project"))
    assert "finished earlier" in run_sweep()


@pytest.mark.parametrize(
    ("entry", "overrides", "dependency"),
    [
        ("import extra", [], "extra.py"),
        ("def load_extra():\n    from blocks import extra", [], "blocks/extra.py"),
        ("import sys; sys.path.append('lib'); import extra", [], "lib/extra.py"),
        ("import importlib\ndef load_module(x): importlib.import_module(x)", [], "zoo/extra.py"),
        (
            "def load_extra():\n    sys.path.append('lib/v1')\n    import extra",
            [],
            "lib/v1/extra.py",
        ),
        ("", ["model.parts=[{file:initial.txt}]"], "initial.txt"),
        ("", ["model.weights=initial.txt"], "initial.txt"),
    ],
)
def test_code_digests_follow_each_kind_of_dependency(model_project, entry, overrides, dependency):
    digests = []
    for content in ("WIDTH = 1\n", "WIDTH = 22\n"):
        write_files({"entry.py": f"{entry}\ndef build_model(): pass\n", dependency: content})
        sys.modules.pop("entry", None), sys.modules.pop("extra", None)
        sys.path_importer_cache.clear()
        digests.append(
            compose_config(["model._target_=entry.build_model", *overrides]).code_digests
        )
    assert digests[0].keys() == digests[1].keys()
    assert sum(digests[0][key] != digests[1][key] for key in digests[0]) == 1


def test_environment_value_is_stored_as_its_interpolation(model_project, monkeypatch, capsys):
    monkeypatch.setenv("TOKEN", SECRET)
    monkeypatch.setenv("SEED", "7")
    secrets = ["model.token=${oc.env:TOKEN}", "model.headers=['Bearer ${model.token}']"]
    overrides = ["model._target_=network.build_model", "rounds=1", "seed=${oc.env:SEED}", *secrets]
    assert run_command(["run", *overrides]) == 0
    (run,) = Path("outputs/default").iterdir()
    assert (
        run_command(["run", "-m", "name=sweep", *overrides, "model.token=${oc.env:TOKEN},x"]) == 0
    )
    with pytest.raises(ValueError, match=SECRET):
        fx.run(
            [
                "model=linear",
                "sampler._target_=network.create_sampler",
                "sampler.token=${oc.env:TOKEN}",
            ]
        )
    assert [path for path, data in read_all_bytes("outputs") if SECRET.encode() in data] == []
    store = MlflowClient(get_tracking_uri(model_project / "outputs"))
    parameters = store.get_run(read_mlflow_link(run)["id"]).data.params
    assert (parameters["model.token"], parameters["seed"]) == ("${oc.env:TOKEN}", "7")

    assert run_command(["resume", str(run), "rounds=2"]) == 0
    monkeypatch.setenv("TOKEN", "rotated")
    assert run_command(["resume", str(run), "rounds=3"]) == 2
    assert "add 'model.token=${oc.env:TOKEN}'" in capsys.readouterr().err
    restated = [secrets[0], "model.headers=['Bearer ${model.token}']"]
    assert run_command(["resume", str(run), "rounds=3", *restated]) == 0
    assert (
        run_command(["run", "-m", "name=sweep", *overrides, "model.token=${oc.env:TOKEN},x"]) == 0
    )
    assert capsys.readouterr().err.count("finished earlier") == 1


def test_job_spec_pickle_contains_no_secret(working_directory, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    config = compose_config(["model._target_=network.build_model", "model.token=${oc.env:TOKEN}"])
    pickled = pickle.dumps(JobSpec(config, RunRecord("job", str(working_directory))))
    assert SECRET.encode() not in pickled
    assert pickle.loads(pickled).config.flat_settings == config.flat_settings
