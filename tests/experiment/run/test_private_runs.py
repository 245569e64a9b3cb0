"""The secret keys of a private run, and the files that the run publishes."""

import base64
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient
from support import assert_same, load_weights

import fedexp as fx
from fedexp.cli.main import run_command
from fedexp.experiment.run.training import TrainingSession
from fedexp.experiment.storage.run_directory import RunRecord
from fedexp.experiment.tracking.mlflow_store import get_tracking_uri

PRIVATE = (
    "model=linear partition.clients=40 sampler=poisson sampler.rate=0.5 rounds=4 aggregator=dp "
    "aggregator.noise_multiplier=1 evaluation.every=4"
)


def get_cohort_counts(result):
    with np.load(result.folder / "checkpoint.npz") as archive:
        return archive["figures/0"].tolist()


def get_tags(result):
    return MlflowClient(get_tracking_uri(result.folder.parents[1])).get_run(result.run_id).data.tags


def test_private_runs_with_same_config_differ_in_noise_and_cohorts(project):
    result, repeated = fx.run(PRIVATE), fx.run(PRIVATE)
    assert get_cohort_counts(result) != get_cohort_counts(repeated)
    assert get_tags(result)["privacy.randomness"] == "secret"
    # With a learning rate of 0, the weights change by the noise alone.
    biases = [load_weights(fx.run(f"{PRIVATE} client_optimizer.lr=0"))[1] for _ in range(2)]
    assert not np.intersect1d(*biases).size


def test_private_run_with_noise_seed_is_reproducible_and_tagged_as_simulation(project, capsys):
    result, repeated, reseeded = (
        fx.run(f"{PRIVATE} aggregator.noise_seed={seed}") for seed in (1, 1, 2)
    )
    assert_same(load_weights(repeated), load_weights(result))
    assert get_cohort_counts(repeated) == get_cohort_counts(result) != get_cohort_counts(reseeded)
    assert get_tags(result)["privacy.randomness"] == "simulation"
    assert "This is a simulation" in capsys.readouterr().err


@pytest.mark.parametrize("checkpoint_interval", [0, 2])
def test_resume_with_secret_keys_matches_uninterrupted_run(
    project, checkpoint_interval, monkeypatch
):
    name = f"copied_{checkpoint_interval}"
    run_round = TrainingSession.run_round

    def copy_before_round_four(training, round_):
        if round_ == 4:
            (directory,) = Path("outputs", name).iterdir()
            shutil.copytree(directory, directory.with_name("copy"))
        return run_round(training, round_)

    with monkeypatch.context() as patch:
        patch.setattr(TrainingSession, "run_round", copy_before_round_four)
        uninterrupted = fx.run(f"{PRIVATE} name={name} checkpoint.every={checkpoint_interval}")
    copy = uninterrupted.folder.with_name("copy")
    assert run_command(["resume", str(copy)]) == 0
    assert_same(load_weights(copy), load_weights(uninterrupted))
    assert (
        RunRecord.from_directory(copy).history[4]["train/loss"]
        == uninterrupted.history[4]["train/loss"]
    )


def test_resume_of_private_run_without_checkpoint_fails(project, capsys):
    result = fx.run(PRIVATE)
    (result.folder / "checkpoint.npz").unlink()
    assert run_command(["resume", str(result.folder)]) == 2
    assert "spend its epsilon twice" in capsys.readouterr().err


def test_published_files_of_private_run_omit_keys_and_personal_weights(working_directory):
    result = fx.run(
        f"{PRIVATE} sampler.rate=1 process=fedper model=mlp model.hidden=[4] checkpoint.every=0"
    )
    checkpoint = result.folder / "checkpoint.npz"
    assert checkpoint.stat().st_mode & 0o777 == 0o600
    with np.load(checkpoint) as archive:
        cohort_key = json.loads(archive.zip.read("facts.json"))["timeline"]["cohort_key"]
        arrays = [archive[name] for name in archive if name.startswith("server/")]
    (noise_key,) = (x for x in arrays if x.dtype == np.int64 and x.shape == (2,))
    key_bytes = noise_key.tobytes()
    secrets = [cohort_key.encode(), str(noise_key[0]).encode(), base64.b64encode(key_bytes[:12])]
    for path in filter(Path.is_file, Path("outputs").rglob("*")):
        is_leaked = any(secret in path.read_bytes() for secret in (*secrets, key_bytes))
        assert is_leaked == (path.absolute() == checkpoint), path
    (model_data,) = Path("outputs/artifacts/models").glob("*/artifacts/data/run")
    assert {path.name for path in model_data.iterdir()} == {"model.keras", "preprocessing.json"}
    images = np.zeros((1, 8, 8, 1), np.float32)
    assert len(fx.predict(result.folder, images, client="0")) == 1
    with pytest.raises(fx.UsageError, match="needs a client's own layers"):
        fx.predict(model_data, images)


def test_preprocessing_file_of_private_run_omits_unit_text(project):
    Path("doses.csv").write_text("dose,y\n" + "".join(f"{i} mg,{'ab'[i % 2]}\n" for i in range(99)))
    table = "dataset=table dataset.path=doses.csv dataset.label=y"
    result = fx.run(f"{PRIVATE} {table} dataset.known={{dose:{{mean:50,deviation:30}},y:[a,b]}}")
    assert '"mg"' not in (result.folder / "preprocessing.json").read_text()
    assert len(fx.predict(result.folder, {"dose": 12})) == 1


def test_state_file_of_private_process_omits_noise_key(project):
    result = fx.run(
        "+experiment=canonical_sum process._target_=own.build_private_sum sampler=all "
        "aggregator=dp aggregator.noise_multiplier=1"
    )
    assert json.loads((result.folder / "state.json").read_text())["key"] is None
