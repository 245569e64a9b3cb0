"""Checkpoints, and `fedexp resume`."""

import errno
import os
import random
import shutil
import signal
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
from commands import start_process, wait_until
from mlflow import MlflowClient
from support import assert_same, load_weights

import fedexp as fx
from fedexp.cli.main import run_command
from fedexp.experiment.storage.run_directory import RunRecord, read_mlflow_link
from fedexp.experiment.tracking.mlflow_store import get_tracking_uri

LINEAR = "+experiment=quickstart model=linear"
ROUNDS = 60
VARIANTS = {
    "fedadam": "server_optimizer=adam server_optimizer.schedule=cosine",
    "scaffold": "process=scaffold client_memory_gb=2e-5",
    "fedbuff": "process=fedbuff conditions=realistic conditions.dropout=0.2",
    "dp": "aggregator=dp aggregator.noise_multiplier=0.1 aggregator.quantile=0.5 sampler=poisson "
    "aggregator.noise_seed=0",
}


def read_logged_metrics(directory):
    """Returns each metric's steps and value bytes in MLflow, except for the wall-clock time."""
    client = MlflowClient(get_tracking_uri(directory.parents[1]))
    run = client.get_run(read_mlflow_link(directory)["id"])
    assert run.info.status == "FINISHED"
    histories = {
        name: sorted(
            (metric.step, np.float64(metric.value).tobytes())
            for metric in client.get_metric_history(run.info.run_id, name)
        )
        for name in run.data.metrics
    }
    assert len(histories.pop("time/round_s")) == len(histories["clients/trained"])
    return histories


def assert_runs_identical(directory, expected_directory):
    assert_same(load_weights(directory), load_weights(expected_directory))
    assert read_logged_metrics(directory) == read_logged_metrics(expected_directory)
    expected_table = (expected_directory / "clients.csv").read_text()
    assert (directory / "clients.csv").read_text() == expected_table


@pytest.mark.parametrize("variant", VARIANTS)
def test_resume_after_sigkill_is_bitwise_identical(project, variant):
    overrides = f"{LINEAR} rounds={ROUNDS} {VARIANTS[variant]}"
    rng = random.Random(variant)
    with start_process(
        ["run", *overrides.split(), f"name={variant}", "checkpoint.every=2"], project
    ) as process:
        kill_round = 5 * rng.randint(1, 5)
        next(line for line in process.stderr if line.split()[:2] == ["round", str(kill_round)])
        time.sleep(rng.random() / 20)
        os.killpg(process.pid, signal.SIGKILL)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == -9
    (directory,) = (project / "outputs" / variant).iterdir()
    assert RunRecord.from_directory(directory).status == "RUNNING"
    run_id = wait_until(lambda: read_mlflow_link(directory)["id"])
    client = MlflowClient(get_tracking_uri(project / "outputs"))
    wait_until(lambda: client.get_run(run_id).info.status == "KILLED")
    assert len(client.get_metric_history(run_id, "train/loss")) >= kill_round
    assert "model.keras" not in {file.path for file in client.list_artifacts(run_id)}
    assert run_command(["resume", run_id]) == 0
    assert read_mlflow_link(directory)["id"] == run_id
    assert_runs_identical(directory, fx.run(overrides).folder)


@pytest.fixture(name="finished_run", scope="module")
def create_finished_run(project):
    return fx.run(f"{LINEAR} process=ditto rounds=5").folder


def test_resume_of_finished_run_with_more_rounds_matches_longer_run(project):
    directory = fx.run(f"{LINEAR} process=ditto rounds=5 name=longer").folder
    assert run_command(["resume", str(directory), "rounds=10"]) == 0
    uninterrupted = fx.run(f"{LINEAR} process=ditto rounds=10").folder
    assert_runs_identical(directory, uninterrupted)
    assert run_command(["resume", str(directory)]) == 0
    assert_runs_identical(directory, uninterrupted)
    assert_same(*(dict(np.load(path / "personal.npz")) for path in (directory, uninterrupted)))


def test_resume_of_copied_directory_creates_separate_mlflow_run(finished_run):
    copy = Path(shutil.copytree(finished_run, finished_run.with_name("fork")))
    assert run_command(["resume", str(copy), "rounds=6"]) == 0
    assert [
        len(read_logged_metrics(directory)["train/loss"]) for directory in (finished_run, copy)
    ] == [5, 6]


def test_checkpoint_on_full_disk_keeps_previous_file_and_run_continues(
    project, monkeypatch, capsys
):
    save_array, saved_arrays = np.save, []

    def save_until_disk_full(file, array, **settings):
        if isinstance(file, zipfile._ZipWriteFile) and "server/1." in file._zinfo.filename:
            saved_arrays.append(array)
            if len(saved_arrays) > 2:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save_array(file, array, **settings)

    with monkeypatch.context() as patch:
        patch.setattr(np, "save", save_until_disk_full)
        result = fx.run(f"{LINEAR} rounds=5 checkpoint.every=1")
    assert "Round 3 has no checkpoint" in capsys.readouterr().err
    assert not list(result.folder.glob(".*partial"))
    expected = load_weights(result.folder)
    assert run_command(["resume", str(result.folder)]) == 0
    assert "after round 2" in capsys.readouterr().err
    assert_same(load_weights(result.folder), expected)


def test_checkpoint_loads_without_pickle(finished_run):
    with np.load(finished_run / "checkpoint.npz", allow_pickle=False) as archive:
        assert {archive[name].dtype.kind for name in archive if "/" in name} == {"f", "i"}


@pytest.mark.parametrize(
    ("overrides", "edit", "message"),
    [
        ("seed=1 rounds=9", None, "seed=1 would make it another run"),
        ("rounds=2", None, "has 5 rounds, and can only take more"),
        ("rounds=[1", None, "cannot be read"),
        ("", ("lr: 0.2", "lr: 0.3"), "client_optimizer.lr is 0.3, but the run has 0.2."),
        ("", ("alpha: 0.5", "alpha: 0.6"), "but the run has 0.5; the data has changed"),
    ],
)
def test_resume_with_changed_config_fails(finished_run, overrides, edit, message, capsys):
    copy = Path(shutil.copytree(finished_run, finished_run.with_name(f"copy {len(message)}")))
    if edit:
        (copy / "config.yaml").write_text((copy / "config.yaml").read_text().replace(*edit))
    assert run_command(["resume", str(copy), *overrides.split()]) == 2
    assert message in capsys.readouterr().err


def test_resume_with_target_epsilon_and_more_rounds_fails(project, capsys):
    directory = fx.run(f"{LINEAR} rounds=1 aggregator=dp aggregator.target_epsilon=9").folder
    (directory / "checkpoint.npz").unlink()
    assert run_command(["resume", str(directory), "rounds=2"]) == 2
    assert "target_epsilon was planned for 1 rounds" in capsys.readouterr().err


def test_resume_with_truncated_checkpoint_names_the_file(finished_run, capsys):
    copy = Path(shutil.copytree(finished_run, finished_run.with_name("truncated")))
    (copy / "checkpoint.npz").write_bytes((copy / "checkpoint.npz").read_bytes()[:500])
    assert run_command(["resume", str(copy)]) == 2
    assert "checkpoint.npz cannot be read" in capsys.readouterr().err


def test_resume_with_unknown_run_id_fails(finished_run):
    assert run_command(["resume", "0123456789"]) == 2
