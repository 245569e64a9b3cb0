"""Whole runs in this process, and what they record in MLflow."""

import json

import keras
import mlflow
import numpy as np
import pytest
from mlflow import MlflowClient
from support import assert_same, load_weights, read_client_table

import fedexp as fx
from fedexp.cli.main import run_command
from fedexp.experiment.build.dataset_builder import load_clients
from fedexp.experiment.config.hydra_composition import compose_config
from fedexp.experiment.storage.results import RunFailedError
from fedexp.experiment.tracking.mlflow_store import get_tracking_uri

SITES = "dataset._target_=own.load_sites sampler=all rounds=2"
EXECUTORS = ["local", "reference", "tree executor.fanout=2"]


@pytest.fixture(name="quickstart", scope="module")
def run_quickstart(project):
    return fx.run("+experiment=quickstart")


@pytest.fixture(name="mlflow_client")
def create_mlflow_client(project, quickstart):
    return MlflowClient(get_tracking_uri(project / "outputs"))


def test_quickstart_model_loaded_in_keras_has_logged_accuracy(quickstart):
    assert quickstart.metrics["eval/accuracy"] >= 0.9
    x, y = load_clients(compose_config(["+experiment=quickstart"])).stores["test"].columns
    logits = keras.saving.load_model(quickstart.folder / "model.keras")(x)
    assert np.mean(np.argmax(logits, -1) == y) == quickstart.metrics["eval/accuracy"]
    accuracies = [float(row["eval/accuracy"]) for row in read_client_table(quickstart).values()]
    assert quickstart.metrics["eval/client_worst/accuracy"] == min(accuracies)
    assert quickstart.metrics["eval/client_mean/accuracy"] == pytest.approx(np.mean(accuracies))


def test_mlflow_run_of_quickstart_has_status_name_and_parameters(
    quickstart, mlflow_client, project
):
    run = mlflow_client.get_run(quickstart.run_id)
    assert (project / "outputs/mlflow.db").exists()
    assert run.info.status == "FINISHED"
    assert run.info.run_name == "fedavg digits seed=0"
    assert mlflow_client.get_experiment(run.info.experiment_id).name == "quickstart"
    assert run.data.params["client_optimizer.lr"] == "0.2"


def test_mlflow_run_of_quickstart_has_each_metric_at_its_steps(quickstart, mlflow_client):
    metrics = mlflow_client.get_run(quickstart.run_id).data.metrics
    assert metrics == quickstart.metrics
    assert set(metrics) == {
        *("train/loss", "train/accuracy", "eval/loss", "eval/accuracy", "baseline/accuracy"),
        *("eval/client_mean/accuracy", "eval/client_worst/accuracy"),
        *("eval/client_mean/loss", "eval/client_worst/loss", "clients/aggregated"),
        *("clients/trained", "clients/dropped", "bytes/up", "bytes/down", "time/round_s"),
    }
    assert metrics["bytes/down"] == 10 * 4 * (4810 + 1)

    def list_steps(name):
        return [metric.step for metric in mlflow_client.get_metric_history(quickstart.run_id, name)]

    assert list_steps("train/loss") == list(range(1, 41))
    assert list_steps("eval/loss") == list(range(0, 41, 5))


def test_mlflow_run_of_quickstart_has_artifacts_tags_and_dataset(quickstart, mlflow_client):
    run = mlflow_client.get_run(quickstart.run_id)
    assert {artifact.path for artifact in mlflow_client.list_artifacts(quickstart.run_id)} == {
        *("config.yaml", "types.json", "program.txt", "model.keras", "clients.csv", "curves.png"),
        "preprocessing.json",
    }
    types, tags = json.loads((quickstart.folder / "types.json").read_text()), run.data.tags
    assert list(types) == ["initialize", "next", "canonical_form"]
    assert tags["types.next"] == types["next"]
    assert "".join(types["next"].split()) in "".join(tags["mlflow.note.content"].split())
    assert "client_data={<id=string,key=int64>}@CLIENTS" in types["next"]
    digests = [dataset_input.dataset.digest for dataset_input in run.inputs.dataset_inputs]
    assert digests == [tags["data.fingerprint"]]
    assert {"data.fingerprint", "lowering", "version.tensorflow", "types.initialize"} <= set(tags)


def test_logged_model_loaded_as_pyfunc_has_logged_accuracy(quickstart, project, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", get_tracking_uri(project / "outputs"))
    model = mlflow.pyfunc.load_model(f"runs:/{quickstart.run_id}/model")
    x, y = load_clients(compose_config(["+experiment=quickstart"])).stores["test"].columns
    assert (
        np.mean(model.predict(x).prediction.astype(int) == y) == quickstart.metrics["eval/accuracy"]
    )
    assert model.metadata.get_input_schema().inputs[0].shape == (-1, 8, 8, 1)


def test_saved_config_with_more_workers_gives_bitwise_identical_weights(quickstart, project):
    arguments = ["--config-path", str(quickstart.folder), "executor.workers=2", "name=again"]
    assert run_command(["run", *arguments]) == 0
    (directory,) = (project / "outputs/again").iterdir()
    repeated = keras.saving.load_model(directory / "model.keras").get_weights()
    assert_same(repeated, load_weights(quickstart))


def test_run_with_other_learning_rate_keeps_partition_cohorts_and_initial_weights(project):
    results = [fx.run(f"+experiment=quickstart rounds=3 client_optimizer.lr={lr}") for lr in (0, 1)]
    assert results[0].history[0] == results[1].history[0]
    tables = [read_client_table(result).values() for result in results]
    for column in ("rounds_sampled", "train_rows", "test_rows"):
        assert [row[column] for row in tables[0]] == [row[column] for row in tables[1]]


def test_run_with_keras_file_uses_its_weights_and_loss(project):
    network = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, "sigmoid")])
    network.compile("adam", "binary_crossentropy")
    network.set_weights([np.array([[9.0], [0], [0]]), np.zeros(1)])
    network.save("mine.keras")
    result = fx.run(f"{SITES} model=keras model.path=mine.keras")
    assert result.history[0]["eval/accuracy"] == 1
    assert set(read_client_table(result)) == {"a,b (c)", "'=1+1", "007", "7"}


def test_run_with_multi_output_column_or_boolean_labels_learns(project):
    def train_on_labels(label_kind):
        return fx.run(
            f"dataset._target_=own.load_labelled_rows dataset.kind={label_kind} model=linear "
            "client_optimizer.lr=0.5 evaluation.every=20"
        ).metrics

    assert train_on_labels("several")["eval/loss"] < 1e-3
    column_accuracy = train_on_labels("column")["eval/accuracy"]
    assert column_accuracy == train_on_labels("bool")["eval/accuracy"] > 0.9
    with pytest.raises(fx.UsageError, match="the label -1"):
        train_on_labels("signs")


def test_run_with_unserializable_model_saves_weights_file(project):
    result = fx.run(f"{SITES} model._target_=own.build_unsaveable_model")
    file_names = {path.name for path in result.folder.iterdir()}
    assert {"model.weights.h5", "clients.csv"} <= file_names
    assert "model.keras" not in file_names


def test_run_with_repartitioned_clients_repartitions_test_rows(project):
    clients = read_client_table(fx.run(f"{SITES} partition=iid partition.clients=2"))
    assert list(clients) == ["0", "1"]


def test_run_with_nan_clients_drops_them_and_fails_if_none_remain(project, mlflow_client):
    assert fx.run(f"{SITES} dataset.gaps=1").metrics["clients/dropped"] == 1
    with pytest.raises(RunFailedError, match="NaN"):
        fx.run(f"{SITES} dataset.gaps=4 name=hopeless")
    (run,) = mlflow_client.search_runs(
        mlflow_client.get_experiment_by_name("hopeless").experiment_id
    )
    assert run.info.status == "FAILED"
    assert "NaN" in run.data.tags["failure"]


def test_run_with_custom_process_and_composition_logs_state_and_no_model(project, mlflow_client):
    result = fx.run(
        f"{SITES} process._target_=own.build_row_counter "
        "composition._target_=own.build_first_batch_reader composition.size=3"
    )
    assert result.metrics["rows"] == 4 * 3
    assert json.loads((result.folder / "state.json").read_text()) == 24
    assert "model.name" not in mlflow_client.get_run(result.run_id).data.params


@pytest.mark.parametrize("executor", EXECUTORS)
def test_canonical_sum_example_on_each_executor_reports_state_and_bytes(project, executor):
    result = fx.run(f"+experiment=canonical_sum executor={executor}")
    assert json.loads((result.folder / "state.json").read_text()) == [3, 3]
    assert result.metrics["bytes/up"] == result.metrics["bytes/down"] == 3 * 8
    assert result.metrics.get("bytes/level_1/up") == (2 * 8 if "tree" in executor else None)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_temperature_example_on_each_executor_reports_expected_outputs(project, executor):
    result = fx.run(f"+experiment=temperature executor={executor}")
    shares = [metrics["share_over_threshold"] for metrics in result.history.values()]
    assert shares == [0.75, 0.5, 0.5, 0.25]
    assert [row["output"] for row in read_client_table(result).values()] == ["1", "3", "2", "1"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+experiment=temperature client_optimizer.lr=1", "client_optimizer is set"),
        ("+experiment=temperature process.treshold=1", "Did you mean 'threshold'"),
        ("+experiment=canonical_sum dataset.clients=[1,a]", r"clients\[1\]"),
        ("+experiment=temperature evaluation.every=3", "no model to evaluate"),
        ("dataset=inline dataset.clients=[1]", "has no rows"),
        ("model._target_=own.build_network", r"Set model\.width"),
        ("model._target_=own.missing", "cannot load own.missing"),
        ("model=keras model.path=own.py", r"\.keras file"),
        ("model=cnn executor.lowering=xla", "cannot run this"),
        ("sampler.clients=11", "there are 10 clients"),
        ("output_dir=own.py/runs", "output_dir"),
    ],
)
def test_run_with_invalid_config_raises_usage_error(project, overrides, message):
    with pytest.raises(fx.UsageError, match=message):
        fx.run(overrides)


def test_inspect_command_prints_logged_types_and_byte_counts(project, quickstart, capsys):
    capsys.readouterr()
    assert run_command(["inspect", "+experiment=quickstart", "--json"]) == 0
    assert capsys.readouterr().out == (quickstart.folder / "types.json").read_text()
    assert run_command(["inspect", "+experiment=canonical_sum"]) == 0
    assert "24 bytes for a round of 3" in capsys.readouterr().out


def test_run_with_long_type_truncates_tag_but_not_file(project):
    result = fx.run(
        "dataset=inline dataset.clients=[1] process._target_=own.build_long_type_process rounds=1"
    )
    full_type = json.loads((result.folder / "types.json").read_text())["initialize"]
    run = MlflowClient(get_tracking_uri(project / "outputs")).get_run(result.run_id)
    assert (run.info.status, len(full_type) > 10_000) == ("FINISHED", True)
    assert full_type.startswith(run.data.tags["types.initialize"].removesuffix("..."))
