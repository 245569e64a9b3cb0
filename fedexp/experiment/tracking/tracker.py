"""Logs to MLflow through a child process, so that no round waits for MLflow or shares its GIL."""

import atexit
import json
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from fedexp.core.errors import UsageError
from fedexp.experiment.storage.results import RunFailedError
from fedexp.experiment.tracking.mlflow_store import (
    TIMEOUT_VARIABLE,
    get_mlflow_environment,
    get_tracking_uri,
)

_WRITER_EXITED_MESSAGE = "The process that writes to MLflow has stopped."


class TrackingError(RunFailedError):
    """The writer process is no longer running."""


class Tracker:
    """Sends the data of one run to the writer process.

    The constructor starts connecting to the store, while the caller imports the backend. Only
    `open_run` and `wait_for_writes` block.
    """

    def __init__(self, output_directory: Path) -> None:
        try:
            output_directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"output_dir cannot be created: {error}.") from error
        if _get_writer_process().poll() is not None:
            _get_writer_process.cache_clear()
        self._process, self._run_directory = _get_writer_process(), ""
        self._send_request(
            "connect_to_store",
            tracking_uri=get_tracking_uri(output_directory),
            output_directory=str(output_directory),
        )

    def open_run(
        self,
        run_directory: Path,
        experiment_name: str,
        run_name: str,
        project_directory: str,
        parent_directory: str | None,
    ) -> None:
        """Creates the MLflow run of `run_directory`, or reopens the one that it is linked to.

        Args:
            run_directory: An existing directory. It stays locked until `end_run`.
            experiment_name: The MLflow experiment, which is created if necessary.
            run_name: The name of a new MLflow run.
            project_directory: The directory whose Git commit is logged.
            parent_directory: The directory of the run's sweep, if it belongs to one.

        Raises:
            UsageError: If `run_directory` is locked, or the store or experiment is unusable.
        """
        self._run_directory = str(run_directory)
        if message := self._send_blocking_request("prepare_run", experiment_name=experiment_name):
            raise UsageError(f"The run cannot start: {message}")
        self._send_request(
            "open_run",
            experiment_name=experiment_name,
            run_name=run_name,
            project_directory=project_directory,
            parent_directory=parent_directory,
        )

    def log_params_and_tags(self, params: Mapping[str, str], tags: Mapping[str, str]) -> None:
        """Sets `tags`, and the `params` that the run does not have. Long values are truncated."""
        self._send_request("log_params_and_tags", params=params, tags=tags)

    def log_dataset(self, **fields: str) -> None:
        """Logs the training data. `fields` are those of `mlflow.entities.Dataset`."""
        self._send_request("log_dataset", **fields)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Logs `metrics`, except those that a reopened run already has for `step`."""
        timestamp = int(time.time() * 1000)
        self._send_request("log_metrics", step=step, metrics=metrics, timestamp=timestamp)

    def upload_files(self, *file_names: str) -> None:
        """Stores those of `file_names` that exist in the run directory as artifacts."""
        self._send_request("upload_files", file_names=file_names)

    def upload_model(self, step: int, save_model: Callable[..., Path], **arguments: Any) -> None:
        """Creates the run's logged model of `step`, unless it exists.

        Args:
            step: The round that produced the model.
            save_model: A module-level function, which the writer process imports and calls as
                `save_model(run_directory, temporary_directory, **arguments)`. It returns the
                directory of the MLflow model that it wrote.
            **arguments: JSON values.
        """
        name = f"{save_model.__module__}:{save_model.__qualname__}"
        self._send_request("upload_model", step=step, saver_name=name, saver_arguments=arguments)

    def recheck_jobs(self) -> None:
        """Marks as unsent each job of this experiment that MLflow no longer has."""
        self._send_request("recheck_jobs")

    def end_run(self, status: str, tags: Mapping[str, str] | None = None) -> None:
        """Sets the run's final MLflow `status` and `tags`, and unlocks its directory."""
        self._send_request("end_run", status=status, tags=tags)

    def wait_for_writes(self) -> str:
        """Blocks until every request is stored, or an outage exceeds `FEDEXP_MLFLOW_PATIENCE`.

        Returns:
            The first error since the previous call, or an empty string.
        """
        return self._send_blocking_request("wait_for_writes")

    def _send_request(self, action: str, **arguments: Any) -> None:
        assert self._process.stdin
        try:
            line = json.dumps([action, self._run_directory, arguments])
            print(line, file=self._process.stdin, flush=True)
        except OSError as error:
            raise TrackingError(_WRITER_EXITED_MESSAGE) from error

    def _send_blocking_request(self, action: str, **arguments: Any) -> str:
        assert self._process.stdout
        self._send_request(action, **arguments)
        for line in self._process.stdout:
            # An interrupted call may have left its response unread.
            request_key, error_message = json.loads(line)
            if request_key == [action, self._run_directory]:
                return str(error_message)
        raise TrackingError(_WRITER_EXITED_MESSAGE)


@cache
def _get_writer_process() -> subprocess.Popen[str]:
    """Starts the writer process in a new session, so that it survives Ctrl-C and can record it."""
    import_root = str(Path(__file__).parents[3])
    # With the default threshold, garbage collection would add 20% to MLflow's import time.
    code = f"import gc, sys; gc.set_threshold(100_000); sys.path.append({import_root!r})"
    code += f"; from {__package__}.mlflow_queue import main; main()"
    http_defaults = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", TIMEOUT_VARIABLE: "20"}
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", code],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=http_defaults | get_mlflow_environment(),
        text=True,
        start_new_session=True,
    )
    atexit.register(_close_writer_input, process)
    return process


def _close_writer_input(process: subprocess.Popen[str]) -> None:
    assert process.stdin
    with suppress(OSError):
        process.stdin.close()
