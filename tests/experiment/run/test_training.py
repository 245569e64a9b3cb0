"""`TrainingSession` on built-in and user-defined algorithms."""

import sys

import numpy as np
import pytest
from site_table import SITE_TABLE, write_site_table
from support import assert_same, train_experiment

from fedexp.cli.main import run_command

pytestmark = pytest.mark.usefixtures("project")

LINEAR = "+experiment=quickstart model=linear rounds=3"


def test_training_with_several_inputs_outputs_and_weights_matches_keras_fit():
    training, _ = train_experiment(
        "dataset._target_=own.load_two_input_rows model._target_=own.build_two_headed_model "
        "partition.clients=1 composition.shuffle=false composition.batch_size=16 rounds=1"
    )
    metrics, model = training.evaluate_model(), training.experiment.model
    rows = sys.modules["own"].load_two_input_rows().train
    trained_weights = model.to_keras(training.weights).get_weights()
    network = model.to_keras(model.initial)
    network.optimizer.learning_rate = 0.05
    network.fit(rows.x, rows.y, 16, sample_weight=rows.weights, shuffle=False, verbose=0)
    assert_same(trained_weights, network.get_weights(), 1e-5)
    expected = network.evaluate(rows.x, rows.y, 128, 0, rows.weights, return_dict=True)
    for name in ("loss", "kind_accuracy", "cost_mae"):
        assert_same(metrics[f"eval/{name}"], expected[name], 1e-5)


def test_local_baseline_on_conflicting_sites_learns_without_downloading_weights():
    write_site_table()
    training, history = train_experiment(
        f"{SITE_TABLE} dataset.label=ill process=local model=linear sampler=all "
        "client_optimizer.lr=0.5"
    )
    assert training.evaluate_model()["eval/accuracy"] > 0.85
    assert history[-1]["bytes/down"] == 12 * 4  # the learning rate


def test_pooled_baseline_trains_one_client_with_all_rows():
    training, history = train_experiment(f"{LINEAR} process=pooled")
    assert history[0]["clients/trained"] == 1
    assert training.experiment.train.sizes.tolist() == [1438]
    assert training.evaluate_model()["eval/accuracy"] > 0.9


def test_custom_process_with_client_states_counts_each_clients_rounds():
    training, _ = train_experiment(
        "process._target_=own.build_visit_counter sampler.clients=3 rounds=9"
    )
    visit_counts = np.nan_to_num(training.client_metrics["visits"])
    assert np.array_equal(visit_counts, training.client_metrics["rounds_sampled"])


def test_debug_executor_runs_client_code_on_concrete_values():
    train_experiment(
        f"{LINEAR} process._target_=own.build_recording_algorithm executor=debug rounds=1 "
        "sampler.clients=1"
    )
    gradients = sys.modules["own"].RECORDED_GRADIENTS
    assert len(gradients) > 1
    assert gradients[0].any()


def test_starter_project_learns_with_xla_lowering(working_directory):
    assert run_command(["init"]) == 0
    training, _ = train_experiment("+experiment=starter rounds=10 aggregator.inner=clipped")
    assert training.evaluate_model()["eval/accuracy"] > 0.85
    assert training.lowerings == {"xla"}


def test_init_command_in_existing_project_fails_and_keeps_files(working_directory):
    assert run_command(["init"]) == 0
    (working_directory / "my_model.py").write_text("edited")
    assert run_command(["init"]) == 2
    assert (working_directory / "my_model.py").read_text() == "edited"
