"""Uploads a run's files and its logged model to MLflow."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mlflow.entities import LoggedModelOutput

from fedexp.experiment.tracking.mlflow_private_api import to_local_path
from fedexp.experiment.tracking.mlflow_store import TIMEOUT_VARIABLE

_UPLOAD_TIMEOUT_SECONDS = 300
_MIN_UPLOAD_BYTES_PER_SECOND = 100_000


def upload_file(client: Any, run_id: str, path: Path) -> None:
    """Stores the file at `path` as an artifact of the run."""
    with _extend_timeout([path]):
        client.log_artifact(run_id, str(path))


def upload_model(
    client: Any,
    run_id: str,
    run_directory: Path,
    step: int,
    save_model: Callable[[Path, Path], Path],
) -> None:
    """Creates the run's logged model of `step`, unless it exists. A failed upload leaves none.

    Args:
        client: An `MlflowClient`.
        run_id: The id of the MLflow run.
        run_directory: The directory with the run's model files.
        step: The round that produced the model.
        save_model: Takes `run_directory` and an empty temporary directory, writes an MLflow model
            in the latter, and returns the model's path.
    """
    run = client.get_run(run_id)
    if any(model.step == step for model in run.outputs.model_outputs):
        return
    with tempfile.TemporaryDirectory(dir=run_directory, prefix=".") as temporary_directory:
        model_directory = save_model(run_directory, Path(temporary_directory))
        model = client.create_logged_model(run.info.experiment_id, "model", run_id)
        try:
            with _extend_timeout(list(model_directory.rglob("*"))):
                client.log_model_artifacts(model.model_id, str(model_directory))
        except Exception:
            if model.artifact_location.startswith("file:"):  # its last file is truncated
                shutil.rmtree(to_local_path(model.artifact_location), ignore_errors=True)
            with suppress(Exception):
                client.delete_logged_model(model.model_id)
            raise
    client.finalize_logged_model(model.model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step)])


@contextmanager
def _extend_timeout(paths: Sequence[Path]) -> Iterator[None]:
    """Raises the HTTP timeout, which is short to detect outages, enough to upload `paths`."""
    timeout = os.environ[TIMEOUT_VARIABLE]
    transfer_seconds = sum(path.stat().st_size for path in paths) // _MIN_UPLOAD_BYTES_PER_SECOND
    os.environ[TIMEOUT_VARIABLE] = str(int(timeout) + _UPLOAD_TIMEOUT_SECONDS + transfer_seconds)
    try:
        yield
    finally:
        os.environ[TIMEOUT_VARIABLE] = timeout
