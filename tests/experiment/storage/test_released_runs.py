"""Opens the runs of release 0.1.0 in another directory, with its own output as the oracle."""

import io
import json
import shutil
import sys
import tarfile
from pathlib import Path

import keras
import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient
from support import assert_same, load_weights

import fedexp as fx
from fedexp.cli.main import run_command
from fedexp.experiment.storage.run_directory import RunRecord, read_mlflow_link
from fedexp.experiment.tracking.mlflow_private_api import clear_artifact_repository_cache
from fedexp.experiment.tracking.mlflow_store import get_tracking_uri

FIXTURES = Path(__file__).parents[2] / "fixtures" / "release_0_1_0"
TABLE = (
    "dataset=table dataset.path=visits.csv dataset.client=site model.hidden=[8] rounds=3 "
    "sampler.clients=3 composition.batch_size=16 client_optimizer.lr=0.1 dataset.label=outcome "
    "dataset.ignore=[stay]"
)


def extract_archive(name, directory):
    with tarfile.open(FIXTURES / f"{name}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


def find_run(name, output_directory="outputs"):
    return min(Path(output_directory, name).glob("2*")).absolute()


def create_client(output_directory="outputs"):
    return MlflowClient(get_tracking_uri(Path(output_directory).absolute()))


def get_artifact_directory(store, run_id):
    return Path.from_uri(store.get_run(run_id).info.artifact_uri)


@pytest.fixture(name="expected", scope="module")
def extract_expected_outputs(tmp_path_factory):
    return extract_archive("expected", tmp_path_factory.mktemp("expected"))


@pytest.fixture(autouse=True)
def extract_released_project(working_directory):
    clear_artifact_repository_cache()  # each copy of the project has the same run ids
    yield extract_archive("project", working_directory)
    for module in ("my_model", "my_algorithm", "my_aggregator"):
        sys.modules.pop(module, None)


@pytest.mark.parametrize("name", ["table", "personal", "regression", "starter"])
def test_resume_released_run_matches_the_release(name, expected, working_directory):
    run = find_run(name)
    run_id = read_mlflow_link(run)["id"]
    assert run_command(["resume", run_id, "rounds=6"]) == 0
    assert_same(load_weights(run), load_weights(expected / name), 1e-5)
    expected_history = json.loads((expected / name / ".run.json").read_text())["history"]
    for step, metrics in RunRecord.from_directory(run).history.items():
        assert metrics.keys() >= expected_history[str(step)].keys()
        for metric, value in expected_history[str(step)].items():
            assert metric == "time/round_s" or metrics[metric] == pytest.approx(value, 1e-5)
    if name == "personal":
        personal_models = (dict(np.load(path / "personal.npz")) for path in (run, expected / name))
        assert_same(*personal_models, 1e-5)
    store = create_client()
    assert read_mlflow_link(run) | {"experiment": ""} == {
        "id": run_id,
        "is_sent": True,
        "experiment": "",
    }
    assert [metric.step for metric in store.get_metric_history(run_id, "train/loss")] == [
        1,
        2,
        3,
        4,
        5,
        6,
    ]
    assert list(working_directory.rglob("mlflow.db")) == [working_directory / "outputs/mlflow.db"]
    assert not Path("/srv/study").exists()
    uploaded = get_artifact_directory(store, run_id) / "model.keras"
    assert uploaded.is_relative_to(working_directory)
    assert_same(keras.saving.load_model(uploaded).get_weights(), load_weights(run))


def test_resume_released_private_run_is_marked_as_a_simulation(expected):
    run = find_run("private")
    assert run_command(["resume", str(run), "rounds=6"]) == 0
    expected_history = json.loads((expected / "private/.run.json").read_text())["history"]
    history = RunRecord.from_directory(run).history
    assert history[3]["eval/loss"] == pytest.approx(expected_history["3"]["eval/loss"], 1e-5)
    assert history[6]["privacy/epsilon"] == pytest.approx(expected_history["6"]["privacy/epsilon"])
    assert (
        create_client().get_run(read_mlflow_link(run)["id"]).data.tags["privacy.randomness"]
        == "simulation"
    )


def test_resume_released_sweep_job_keeps_its_parent():
    job = next(Path("outputs/sweep").glob("job_*"))
    run_id = read_mlflow_link(job)["id"]
    assert run_command(["resume", str(job)]) == 0
    (parent,) = Path("outputs/sweep").absolute().glob("sweep_*")
    assert (read_mlflow_link(job)["id"], RunRecord.from_directory(job).parent) == (
        run_id,
        str(parent),
    )


def test_resume_released_run_with_edited_code_is_refused(capsys):
    with Path("my_model.py").open("a") as file:
        file.write("# edited\n")
    assert run_command(["resume", str(find_run("starter")), "rounds=4"]) == 2
    assert "the module my_model has changed" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["table", "personal", "regression", "sweep", "starter", "private"])
def test_compare_released_runs_matches_the_release(name, expected, capsys):
    assert run_command(["compare", name, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    for row, expected_row in zip(
        rows, json.loads((expected / f"{name}.json").read_text()), strict=True
    ):
        assert {key: row[key] for key in expected_row} == expected_row


@pytest.mark.parametrize("name", ["table", "personal", "regression"])
def test_predict_released_run_matches_the_release(name, expected, capsys, monkeypatch):
    client = "south" if name == "personal" else None
    arguments = [str(find_run(name)), "new_visits.csv", *(["--client", client] if client else [])]
    assert run_command(["predict", *arguments]) == 0
    expected_table = pd.read_csv(expected / f"{name}.csv")
    predictions = pd.read_csv(io.StringIO(capsys.readouterr().out))
    pd.testing.assert_frame_equal(predictions, expected_table, rtol=1e-5)

    assert run_command(["compare", name, "--json"]) == 0  # any command relocates the store
    monkeypatch.setenv("MLFLOW_TRACKING_URI", get_tracking_uri(Path("outputs").absolute()))
    model = mlflow.pyfunc.load_model(f"runs:/{read_mlflow_link(find_run(name))['id']}/model")
    served = model.predict(pd.read_csv("new_visits.csv"), client and {"client": client})
    pd.testing.assert_frame_equal(
        served, expected_table.drop(columns="row"), rtol=1e-5, check_dtype=False
    )


def test_released_starter_runs_unchanged_into_the_moved_store():
    result = fx.run("+experiment=starter rounds=3 model.width=8")
    assert_same(load_weights(result), load_weights(find_run("starter")), 1e-5)
    assert create_client().get_run(result.run_id).info.artifact_uri.startswith(Path.cwd().as_uri())


def test_config_path_of_released_run_repeats_it_in_the_new_location():
    released = find_run("table")
    assert run_command(["run", "--config-path", str(released), "name=repeated"]) == 0
    assert_same(load_weights(find_run("repeated")), load_weights(released), 1e-5)


def test_compare_joins_runs_from_before_and_after_a_move(capsys):
    fx.run(f"{TABLE} name=sweep seed=2")
    capsys.readouterr()
    assert run_command(["compare", "sweep", "--json"]) == 0
    assert [row["seeds"] for row in json.loads(capsys.readouterr().out)] == [3]


def test_resume_in_copied_output_directory_leaves_original_unchanged(
    working_directory, monkeypatch
):
    assert run_command(["resume", str(find_run("table"))]) == 0
    copy = Path(shutil.copytree("outputs", working_directory / "archive" / "2027" / "runs"))
    run_id = read_mlflow_link(find_run("table"))["id"]
    monkeypatch.chdir(copy)  # the data is now known only from the run's record
    assert run_command(["resume", str(find_run("table", copy)), "rounds=4"]) == 0
    for directory, round_count in ((copy, 4), (working_directory / "outputs", 3)):
        store = create_client(directory)
        assert len(store.get_metric_history(run_id, "train/loss")) == round_count
        config = (get_artifact_directory(store, run_id) / "config.yaml").read_text()
        assert f"rounds: {round_count}\n" in config


def test_resume_with_moved_data_takes_its_path_and_verifies_the_content(capsys):
    Path("visits.csv").rename("renamed (1).csv")
    Path("other.csv").write_text("".join(Path("renamed (1).csv").read_text().splitlines(True)[:-1]))
    run = str(find_run("regression"))
    assert run_command(["resume", run, "dataset.path=other.csv"]) == 2
    assert "the data has changed" in capsys.readouterr().err
    assert run_command(["resume", run, "dataset.path=renamed (1).csv"]) == 0
