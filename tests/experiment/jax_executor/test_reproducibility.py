"""With `executor=jax`, no bit depends on a rerun, a resume, or the engine's optimizations."""

import zipfile

import numpy as np
import pytest
from support import assert_same

import fedexp as fx
from fedexp.cli.main import run_command
from fedexp.data.dataset import Dataset, Examples
from fedexp.experiment.build.builder import build_experiment
from fedexp.experiment.build.client_states import DeviceStateStore
from fedexp.experiment.config.hydra_composition import compose_config
from fedexp.experiment.run.checkpoints import CHECKPOINT_FILE
from fedexp.experiment.run.launch import launch_run
from fedexp.experiment.run.progress import ProgressObserver
from fedexp.experiment.run.training import TrainingSession
from fedexp.experiment.storage.run_directory import RunRecord

pytestmark = pytest.mark.jax

BASE = "executor=jax model=linear partition=dirichlet sampler.clients=4 rounds=4 evaluation.every=2"
VARIANTS = {
    "fedavg": "server_optimizer=adam",
    "scaffold": "process=scaffold conditions=realistic conditions.stragglers=0.5",
    "fedbuff": "process=fedbuff conditions=realistic",
}


def get_overrides(variant):
    return f"{BASE} {VARIANTS[variant]}".split()


def drop_durations(metrics):
    return {name: value for name, value in metrics.items() if name != "time/round_s"}


def read_results(run_directory):
    """Returns a run's metrics, and the bytes of its checkpoint's server state and client states."""
    with zipfile.ZipFile(run_directory / CHECKPOINT_FILE) as archive:
        members = {name: archive.read(name) for name in archive.namelist() if name != "facts.json"}
    history = RunRecord.from_directory(run_directory).history
    return members, {step: drop_durations(metrics) for step, metrics in history.items()}


class InterruptingObserver(ProgressObserver):
    def report_round(self, round_, metrics):
        if round_ == 3:
            raise KeyboardInterrupt


class PruningObserver(ProgressObserver):
    def should_prune(self, history):
        return max(history) == 2


@pytest.fixture(name="complete_run", scope="module", params=VARIANTS)
def run_without_interruption(project, request):
    overrides = get_overrides(request.param)
    return overrides, read_results(fx.run(overrides).folder)


def test_rerun_is_bitwise_identical(complete_run):
    overrides, expected = complete_run
    assert read_results(fx.run(overrides).folder) == expected


def test_resume_after_interrupt_is_bitwise_identical(complete_run, tmp_path):
    overrides, expected = complete_run
    config = compose_config([*overrides, "checkpoint.every=1"])
    with pytest.raises(KeyboardInterrupt), InterruptingObserver() as observer:
        launch_run(config, observer, run_directory=tmp_path)
    assert RunRecord.from_directory(tmp_path).status == "KILLED"
    assert run_command(["resume", str(tmp_path)]) == 0
    assert read_results(tmp_path) == expected


def test_pruned_run_equals_shorter_run(project):
    overrides = get_overrides("fedbuff")
    with PruningObserver() as observer:
        pruned = launch_run(compose_config(overrides), observer)
    assert pruned.status == "PRUNED"
    assert read_results(pruned.folder) == read_results(fx.run([*overrides, "rounds=2"]).folder)


def create_session(overrides):
    return TrainingSession(build_experiment(compose_config([*overrides, "evaluation.every=100"])))


def train_session(session):
    """Returns the metrics, the server's state, and each client's state after all rounds."""
    history = [drop_durations(session.run_round(number)) for number in range(1, 5)]
    states = {x: session.client_states.get_state(x) for x in session.client_states.clients}
    return history, session.evaluate_model(), session.state, states


@pytest.mark.parametrize("variant", ["fedavg", "fedbuff"])
def test_running_ahead_changes_no_bit(variant):
    ahead, serial = (create_session(get_overrides(variant)) for _ in range(2))
    assert ahead._launcher._can_run_ahead
    serial._launcher._can_run_ahead = False
    assert_same(train_session(ahead), train_session(serial))


def create_dataset_with_invalid_client():
    """Client 0 has NaN features, so its state is never updated."""
    x = np.random.default_rng(0).normal(size=(60, 3)).astype("float32")
    y, clients = (x[:, 0] > 0).astype("int32"), np.repeat(list("abcde"), [8, 3, 9, 15, 25])
    return Dataset(
        Examples(np.where(clients[:, None] == "a", np.nan, x), y, clients), Examples(x, y)
    )


def test_states_on_device_change_no_bit(monkeypatch):
    dataset = f"dataset._target_={__name__}.create_dataset_with_invalid_client"
    overrides = [*get_overrides("scaffold"), dataset, "partition=natural"]
    on_device = create_session(overrides)
    monkeypatch.setattr(fx.JaxEngine, "create_state_table", lambda *_: None)
    on_host = create_session(overrides)
    assert isinstance(on_device.client_states, DeviceStateStore)
    assert not isinstance(on_host.client_states, DeviceStateStore)
    assert_same(train_session(on_device), train_session(on_host))
    assert on_device.client_metrics["rounds_sampled"].all()
    assert on_device.client_states.clients == [1, 2, 3, 4]
