import importlib
import json
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml
from commands import start_process
from joblib.externals.loky import get_reusable_executor
from mlflow import MlflowClient
from support import assert_same, load_weights

from fedexp.cli.main import run_command
from fedexp.core.resource_limits import count_usable_cores
from fedexp.experiment.run.training import TrainingSession
from fedexp.experiment.storage.run_directory import RunRecord, read_mlflow_link
from fedexp.experiment.tracking.mlflow_store import get_tracking_uri
from fedexp.runtime import compilation_cache

SMALL_RUN = "+experiment=quickstart model=linear rounds=4"
GRID_SWEEP = f"{SMALL_RUN} name=grid process=fedavg,fedprox process.mu=0.01,1 seed=0,1"


class SweepOutput(NamedTuple):
    status: int
    stdout: str
    stderr: str


def run_sweep(overrides, capsys):
    capsys.readouterr()
    status = run_command(["run", "-m", *overrides.split()])
    return SweepOutput(status, *capsys.readouterr())


def find_job_directories(name):
    directories = Path("outputs", name).glob("job_*")
    return {RunRecord.from_directory(path).name: path for path in directories}


def create_client():
    return MlflowClient(get_tracking_uri(Path("outputs").absolute()))


def search_mlflow_runs(name):
    client = create_client()
    return client.search_runs(client.get_experiment_by_name(name).experiment_id)


@pytest.fixture(name="grid_jobs", scope="module")
def run_grid_sweep(project):
    assert run_command(["run", "-m", *GRID_SWEEP.split()]) == 0
    return find_job_directories("grid")


def test_grid_logs_parent_run_with_children_and_comparison(grid_jobs):
    assert len(grid_jobs) == 6
    (parent,) = (run for run in search_mlflow_runs("grid") if "sweep" in run.data.tags)
    children = [
        run
        for run in search_mlflow_runs("grid")
        if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id
    ]
    assert {run.info.run_name for run in children} == set(grid_jobs)
    assert {run.info.status for run in (parent, *children)} == {"FINISHED"}
    client = create_client()
    files = {artifact.path for artifact in client.list_artifacts(parent.info.run_id)}
    assert {"table.csv", "table.md", "table.tex", "curves.png", "outcomes.png"} <= files


def test_grid_repeated_skips_finished_jobs(grid_jobs, capsys):
    status, table, progress = run_sweep(GRID_SWEEP, capsys)
    assert (status, progress.count("finished earlier"), len(search_mlflow_runs("grid"))) == (
        0,
        6,
        7,
    )
    assert "6 jobs, from 8 combinations" in progress
    assert "process.mu is left out" in progress
    assert re.search(r"fedprox +0\.01 +2 +0\.\d+ ± ", table)


def test_single_run_in_new_process_matches_job_bitwise_and_prints_only_progress(grid_jobs, project):
    overrides = f"{SMALL_RUN} process=fedprox process.mu=1 seed=1 name=alone"
    overrides += " hydra.job.chdir=true hydra.run.dir=job"
    with start_process(["run", *overrides.split()], project) as run:
        results, progress = run.communicate()
    assert run.returncode == 0
    first_words = [line.split()[0] for line in progress.splitlines()]
    assert first_words == ["Ignoring", "Starting", "alone:", "round", "round"]
    assert "eval/accuracy" in results
    assert results.strip().endswith("fedexp ui")
    (run_directory,) = Path("outputs/alone").iterdir()
    assert_same(
        load_weights(grid_jobs["fedprox digits process.mu=1 seed=1"]), load_weights(run_directory)
    )


def test_sweep_with_other_hyperparameters_reuses_traces_and_compilations(
    grid_jobs, capsys, monkeypatch
):
    compiled_before = set(compilation_cache._entries)
    monkeypatch.setattr("fedexp.core.ir.local_function._trace_uncached", None)
    command = f"{SMALL_RUN} name=numbers process=fedprox process.mu=2 client_optimizer.lr=0.1,0.3"
    assert run_sweep(command, capsys).status == 0
    assert set(compilation_cache._entries) == compiled_before
    records = map(RunRecord.from_directory, find_job_directories("numbers").values())
    assert len({record.history[4]["eval/loss"] for record in records}) == 2


def test_sweep_continues_after_failed_job_and_resumes_interrupted_job(project, capsys, monkeypatch):
    command = f"{SMALL_RUN} name=broken checkpoint.every=1 client_optimizer.lr=1e37,0.1,0.2"
    run_round = TrainingSession.run_round

    def run_round_or_interrupt(training, round_):
        if round_ == 3 and training.experiment.config.flat_settings["client_optimizer.lr"] == 0.2:
            raise KeyboardInterrupt
        return run_round(training, round_)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(TrainingSession, "run_round", run_round_or_interrupt)
        run_sweep(command, capsys)
    statuses = sorted(run.info.status for run in search_mlflow_runs("broken"))
    assert statuses == ["FAILED", "FINISHED", "KILLED", "KILLED"]
    status, table, progress = run_sweep(command, capsys)
    assert (status, progress.count("earlier"), len(search_mlflow_runs("broken"))) == (1, 1, 4)
    assert "after round 2" in progress
    assert "1 failed, 2 finished" in table


def test_job_with_changed_code_reruns_and_gets_separate_row(project, capsys):
    command = (
        "name=edited rounds=1 model._target_=own.build_network model.width=2 dataset=synthetic"
    )
    assert "earlier" not in run_sweep(command, capsys).stderr
    with Path("own.py").open("a") as file:
        file.write("# edited\n")
    assert "earlier" in run_sweep(command, capsys).stderr  # this process still has the old code
    importlib.reload(sys.modules["own"])
    assert "earlier" not in run_sweep(command, capsys).stderr
    assert run_command(["compare", "edited", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [list(row["settings"]) for row in rows] == [["inputs"]] * 2


def test_user_code_with_captured_hyperparameter_trains_and_logs_custom_metric(project, capsys):
    command = (
        f"{SMALL_RUN} name=captured process._target_=own.build_rescaled_fed_avg "
        "client_optimizer.lr=0.1,0.01 aggregator=clipped "
        "aggregator.inner._target_=own.build_percent_metric_aggregator"
    )
    assert run_sweep(command, capsys).status == 0
    logged = [
        run.data.metrics for run in search_mlflow_runs("captured") if "w_" in run.data.metrics
    ]
    assert [metrics["eval/accuracy"] > 0.5 for metrics in logged] == [True, True]


def test_job_rejects_new_rounds_and_is_resent_after_deletion_in_mlflow(project, capsys):
    command = f"{SMALL_RUN} name=lost aggregator=dp aggregator.noise_multiplier=0 rounds=1"
    run_sweep(command, capsys)
    (directory,) = find_job_directories("lost").values()
    assert run_command(["resume", str(directory), "rounds=9"]) == 2
    create_client().delete_run(read_mlflow_link(directory)["id"])
    assert "earlier" not in run_sweep(command, capsys).stderr
    filters = ["client_optimizer.lr=2e-1", "composition.shuffle=true"]
    assert run_command(["compare", "lost", *filters, "--format", "csv"]) == 0
    assert ",inf," in capsys.readouterr().out


def test_grid_with_unused_group_merges_jobs(project, capsys):
    _, table, progress = run_sweep(
        f"{SMALL_RUN} rounds=1 name=groups process=fedavg,local aggregator=median,krum", capsys
    )
    assert "3 jobs, from 4" in progress
    assert "3 finished" in table


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("process=fedavg,scaffold process.mu=1", "belongs to process=fedprox"),
        ("rounds=1,0", "rounds must be from 1"),
        ("model=mlp,cn", "Did you mean 'cnn'"),
        ("seed=range(100000)", "10,000 combinations"),
        ("client_optimizer.lr=interval(0,1)", "hydra/sweeper=optuna"),
        ("hydra/sweeper=basic seed=0,1", "hydra/sweeper=grid"),
        ("hydra/sweeper=optuna client_optimizer.lr=interval(0.1,1)", "needs validation rows"),
        ("hydra/sweeper=optuna hydra.sweeper.metric=eval/loss seed=0", "scored on validation rows"),
        ("hydra/sweeper=optuna seed=0,1", "other than the seed"),
    ],
)
def test_sweep_with_invalid_overrides_fails_before_any_job(project, overrides, message, capsys):
    status, _, progress = run_sweep(f"name=refused {overrides}", capsys)
    assert (status, message in progress) == (2, True)
    assert not Path("outputs/refused").exists()


def test_search_with_diverging_trials_prunes_and_resumes(project, capsys):
    search = (
        f"{SMALL_RUN} name=search hydra/sweeper=optuna dataset.validation_fraction=0.2 "
        "client_optimizer.lr=tag(log,interval(1e-4,1)) client_optimizer.weight_decay=0,0.01,1e30 "
        "evaluation.every=2 hydra.sweeper.n_trials="
    )
    status, results, _ = run_sweep(f"{search}14", capsys)
    records = [
        RunRecord.from_directory(directory) for directory in find_job_directories("search").values()
    ]
    assert (status, {record.status for record in records}) == (0, {"FINISHED", "PRUNED", "FAILED"})
    assert all(max(record.history) < 4 for record in records if record.status == "PRUNED")
    best_record = min(
        (record for record in records if record.status == "FINISHED"),
        key=lambda record: record.history[4]["validation/loss"],
    )
    assert best_record.name.split()[2] in results.split("Best:")[1]
    assert "eval/" not in results
    progress = run_sweep(f"{search}15", capsys).stderr
    assert progress.count("failed:") < 8
    assert progress.count("earlier") == sum(record.status != "FAILED" for record in records)


@pytest.mark.parametrize("launcher", ["joblib hydra.launcher.n_jobs=2", "submitit_local"])
def test_parallel_launcher_divides_cores_and_matches_bitwise(grid_jobs, launcher, capsys):
    name = launcher.split()[0]
    results = run_sweep(
        f"{SMALL_RUN} name={name} seed=0,1 hydra/launcher={launcher}", capsys
    ).stdout
    get_reusable_executor(reuse=True).shutdown()  # joblib would keep its processes
    assert "2 finished" in results
    for run_name, directory in find_job_directories(name).items():
        assert_same(load_weights(directory), load_weights(grid_jobs[run_name]))
        workers = yaml.safe_load((directory / "config.yaml").read_text())["executor"]["workers"]
        assert (workers or 1) == max(1, count_usable_cores() // 2)
        assert read_mlflow_link(directory)["is_sent"]
    assert sum("mlflow.parentRunId" in run.data.tags for run in search_mlflow_runs(name)) == 2


def test_compare_after_grid_summarizes_logged_runs(grid_jobs, capsys):
    capsys.readouterr()
    assert run_command(["compare", "grid", "--json", "--metric", "eval/loss"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [list(row["settings"].values()) for row in rows] == [
        ["fedavg", ""],
        ["fedprox", "0.01"],
        ["fedprox", "1.0"],
    ]
    loss_0, loss_1 = (
        RunRecord.from_directory(grid_jobs[f"fedavg digits seed={seed}"]).history[4]["eval/loss"]
        for seed in (0, 1)
    )
    assert_same(
        rows[0]["metrics"]["eval/loss"],
        {"mean": (loss_0 + loss_1) / 2, "deviation": abs(loss_0 - loss_1) / 2**0.5},
        1e-12,
    )
    assert run_command(["compare", "grid", "process=fedprox", "--format", "csv"]) == 0
    assert capsys.readouterr().out.startswith("process.mu,seeds,unfinished,eval/accuracy mean,")
    assert Path("outputs/grid/comparison/curves.png").exists()
    assert run_command(["compare", "gird"]) == 2
    assert "Did you mean 'grid'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("attacks", "aggregator=mean,median attack=sign_flip,little_is_enough rounds=2"),
        (
            "privacy",
            "dataset=digits partition.clients=99 aggregator.target_epsilon=1,9 seed=0 rounds=2",
        ),
    ],
)
def test_shipped_sweep_writes_outcome_plot(project, name, overrides, capsys):
    assert run_command(["run", f"+experiment={name}", *overrides.split()]) == 0
    assert len(list(Path("outputs", name).glob("sweep_*/outcomes.png"))) == 1


def test_jobs_with_chdir_find_data_and_share_one_store(project, capsys):
    Path("rows.csv").write_text("x,y\n" + "1,a\n2,b\n" * 20)
    table = "dataset=table dataset.path=rows.csv dataset.label=y model=linear rounds=1"
    status, results, _ = run_sweep(f"{table} name=moving hydra.job.chdir=true seed=0,1", capsys)
    assert (status, len(search_mlflow_runs("moving"))) == (0, 3)
    assert list(project.rglob("mlflow.db")) == [project / "outputs/mlflow.db"]
    assert "fedexp ui" in results


@pytest.mark.skipif(not find_spec("jax"), reason="the extra jax is not installed")
@pytest.mark.parametrize("sweeper", ["grid", "optuna"])
def test_sweep_over_backends_is_refused_before_any_job(working_directory, capsys, sweeper):
    assert run_command(["run", "-m", f"hydra/sweeper={sweeper}", "executor=jax,local"]) == 2
    assert "jax (executor=jax) and tensorflow (executor=local)" in capsys.readouterr().err
    assert not list(working_directory.rglob("mlflow.db"))
