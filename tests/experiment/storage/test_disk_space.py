"""The output directory is a small tmpfs, which a sampler fills during the run."""

import subprocess
from pathlib import Path

import keras
import pytest
from commands import start_process
from mlflow import MlflowClient
from support import assert_same, load_weights

import fedexp as fx
from fedexp.cli.main import run_command
from fedexp.experiment.storage.run_directory import RunRecord, read_mlflow_link
from fedexp.experiment.tracking.mlflow_store import get_tracking_uri

SAMPLER_SOURCE = """
import os
import time
from contextlib import suppress
from pathlib import Path

def create_sampler(population):
    def sample_cohort(round_):
        if round_ == 3 and "FREE_BYTES" in os.environ and not Path("outputs/filler").exists():
            while not list(Path("outputs/artifacts").glob("*/artifacts/program.txt")):
                time.sleep(0.1)
            with open("outputs/filler", "wb", buffering=0) as file:
                with suppress(OSError):
                    while True:
                        file.write(bytes(4096))
                file.truncate(file.tell() - int(os.environ["FREE_BYTES"]))
        return [round_ % population]

    return sample_cohort
"""
OVERRIDES = "sampler._target_=filling.create_sampler rounds=4"


@pytest.fixture(name="small_disk")
def mount_small_disk(working_directory):
    Path("filling.py").write_text(SAMPLER_SOURCE)
    (directory := working_directory / "outputs").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", directory]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs permission to mount a tmpfs")
    yield directory
    subprocess.run(["umount", "--lazy", directory], check=True)


@pytest.mark.parametrize(("flags", "free_bytes"), [("", 100_000), ("-m seed=0,1", 0)])
def test_run_on_full_disk_fails_with_one_message_and_resumes(small_disk, flags, free_bytes):
    arguments = ["run", *OVERRIDES.split(), *flags.split()]
    with start_process(arguments, small_disk.parent, FREE_BYTES=str(free_bytes)) as process:
        stderr = process.communicate()[1]
    assert process.returncode == 1
    assert (stderr.count("No space left on device"), "Traceback" in stderr) == (1, False), stderr
    assert len(stderr) < 1000
    (run,) = (path.parent for path in small_disk.glob("default/*/config.yaml"))
    assert ("repeat the command" if flags else f"fedexp resume {run}") in stderr
    assert not [*small_disk.rglob("*partial*"), *small_disk.rglob("*.keras")]
    client = MlflowClient(get_tracking_uri(small_disk))
    assert (
        RunRecord.from_directory(run).status
        == client.get_run(read_mlflow_link(run)["id"]).info.status
        == "FAILED"
    )

    (small_disk / "filler").unlink()
    assert run_command(["resume", str(run)]) == 0
    run_id = read_mlflow_link(run)["id"]
    assert [metric.step for metric in client.get_metric_history(run_id, "train/loss")] == [
        1,
        2,
        3,
        4,
    ]
    assert_same(load_weights(run), load_weights(fx.run(OVERRIDES)))
    for path in small_disk.rglob("*.keras"):
        assert keras.saving.load_model(path).count_params() == 55_210


def test_store_created_on_full_disk_leaves_no_damaged_database(small_disk, capsys):
    (small_disk / "filler").write_bytes(bytes(12 * 2**20 - 100_000))
    assert run_command(["run", "+experiment=canonical_sum"]) != 0
    assert capsys.readouterr().err.count("No space left on device") == 1
    (small_disk / "filler").unlink()
    assert run_command(["run", "+experiment=canonical_sum"]) == 0
