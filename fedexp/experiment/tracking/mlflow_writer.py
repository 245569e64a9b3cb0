"""Executes the requests of `Tracker` against an MLflow store."""

import json
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from operator import call
from pathlib import Path
from pkgutil import resolve_name
from typing import IO, Any

import requests
from filelock import BaseFileLock, FileLock, Timeout
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from fedexp.experiment.storage.atomic_files import replace_file
from fedexp.experiment.storage.disk_space import reserve_space
from fedexp.experiment.storage.run_directory import (
    JOB_DIRECTORY_PREFIX,
    read_mlflow_link,
    update_mlflow_link,
)
from fedexp.experiment.tracking.mlflow_names import assign_metric_key, encode_name
from fedexp.experiment.tracking.mlflow_private_api import (
    ARTIFACTS_DIRECTORY,
    DIRECTORY_TAG,
    clear_artifact_repository_cache,
    get_max_value_lengths,
    relocate_store,
)
from fedexp.experiment.tracking.mlflow_store import DATABASE_FILE, to_sqlite_uri
from fedexp.experiment.tracking.mlflow_uploads import upload_file, upload_model

_LOCK_TIMEOUT_SECONDS = 10  # lets the writer process of a killed run finish
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}  # not the GenAI pages
_STATUS_RESERVE_BYTES = 2**19  # for the transactions that end a run on a full disk
_OUTAGE_PATTERN = re.compile(
    r"error code (429|5\d\d)|too many (429|5\d\d)|Max retries|timeout|Connection", re.I
)


@dataclass
class _OpenRun:
    """An MLflow run that has not ended. `stored_*` is what MLflow had when it was opened."""

    client: Any
    id: str
    stored_param_keys: set[str]
    stored_metric_steps: set[tuple[str, int]] = field(default_factory=set)
    pending_metrics: list[Metric] = field(default_factory=list)
    metric_keys: dict[str, str] = field(default_factory=dict)
    is_complete: bool = True


class MlflowWriter:
    """Writes to several open runs, each identified by its `run_directory`.

    `Tracker` documents the methods that it calls by name.
    """

    def __init__(self) -> None:
        self._runs: dict[str, _OpenRun] = {}
        self._locks: dict[str, BaseFileLock] = {}
        self._reserves: dict[str, IO[bytes]] = {}
        self._is_sqlite = False

    @property
    def locked_directories(self) -> list[str]:
        return list(self._locks)

    def lock_run(self, run_directory: str) -> str:
        """Locks `run_directory` against other processes. Returns an error or an empty string."""
        lock = FileLock(Path(run_directory, ".lock"), _LOCK_TIMEOUT_SECONDS, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            return f"another process is running {run_directory}."
        except OSError as error:
            return f"{run_directory} cannot be written: {error.strerror}."
        self._locks[run_directory] = lock
        return ""

    def release_run(self, run_directory: str) -> None:
        """Discards the state of the run, and frees its lock and its reserved disk space."""
        self._runs.pop(run_directory, None)
        self._free_reserve(run_directory)
        if lock := self._locks.pop(run_directory, None):
            lock.release()

    def is_outage(self, error: Exception) -> bool:
        """Whether `error` is transient, so that the request should be retried."""
        if self._is_sqlite:
            return "database is locked" in str(error)
        is_transport_error = isinstance(error, requests.ConnectionError | requests.Timeout)
        return is_transport_error or bool(_OUTAGE_PATTERN.search(str(error)))

    def mark_incomplete(self, run_directory: str) -> None:
        """Records that MLflow rejected a request, so that the run is not marked as sent."""
        if run := self._runs.get(run_directory):
            run.is_complete = False

    def connect_to_store(self, _: str, tracking_uri: str, output_directory: str) -> None:
        self._output_directory = Path(output_directory)
        self._is_sqlite = tracking_uri.startswith("sqlite:")
        # Jobs that start together would race to create the tables and the experiment.
        self._creation_lock: AbstractContextManager[Any] = (
            FileLock(self._output_directory / ".mlflow.lock") if self._is_sqlite else nullcontext()
        )
        with self._creation_lock:
            database = self._output_directory / DATABASE_FILE
            if tracking_uri == to_sqlite_uri(database) and not database.exists():
                _create_database(database)
            relocate_store(database)
            self._client = MlflowClient(tracking_uri)

    def get_or_create_experiment(self, _: str, experiment_name: str) -> str:
        """Returns the id of the experiment. Raises `MlflowException` if it was deleted."""
        with self._creation_lock:
            if self._client.get_experiment_by_name(experiment_name) is None:
                artifacts = self._output_directory / ARTIFACTS_DIRECTORY
                location = artifacts.as_uri() if self._is_sqlite else None
                with suppress(MlflowException):  # another job may have created it meanwhile
                    self._client.create_experiment(experiment_name, location, _EXPERIMENT_TAGS)
        experiment = self._client.get_experiment_by_name(experiment_name)
        if experiment is None or experiment.lifecycle_stage == "deleted":
            raise MlflowException(
                f"The experiment '{experiment_name}' was deleted, or cannot be created. "
                "Set another name."
            )
        return str(experiment.experiment_id)

    def open_run(
        self,
        run_directory: str,
        experiment_name: str,
        run_name: str,
        project_directory: str,
        parent_directory: str | None,
    ) -> None:
        client, path = self._client, Path(run_directory)
        experiment_id = self.get_or_create_experiment(run_directory, experiment_name)
        self._reserves[run_directory] = reserve_space(path, _STATUS_RESERVE_BYTES)
        stored_run = self._find_active_run(read_mlflow_link(path)["id"])
        if not stored_run or _is_copy(path, Path(stored_run.data.tags.get(DIRECTORY_TAG, path))):
            tags = {"mlflow.source.name": "fedexp", **_read_git_tags(project_directory)}
            if parent_directory and (parent_id := read_mlflow_link(Path(parent_directory))["id"]):
                tags["mlflow.parentRunId"] = parent_id
            stored_run = client.create_run(experiment_id, run_name=run_name, tags=tags)
        run_id = stored_run.info.run_id
        clear_artifact_repository_cache()
        self._runs[run_directory] = run = _OpenRun(client, run_id, set(stored_run.data.params))
        update_mlflow_link(path, id=run_id, experiment=experiment_id, is_sent=False)
        if stored_run.info.status != "RUNNING":
            client.update_run(run_id, "RUNNING")
        for tag in stored_run.data.tags.keys() & {"failure", "pruned"}:
            client.delete_tag(run_id, tag)
        run.stored_metric_steps = {
            (metric.key, metric.step)
            for key in stored_run.data.metrics
            for metric in client.get_metric_history(run_id, key)
        }

    def log_params_and_tags(
        self, run_directory: str, params: dict[str, str], tags: dict[str, str]
    ) -> None:
        run = self._runs[run_directory]
        max_param_length, max_tag_length = get_max_value_lengths()
        encoded_params = {encode_name(name): value for name, value in params.items()}
        tag_entities = [
            RunTag(encode_name(name), _truncate_text(value, max_tag_length))
            for name, value in tags.items()
        ]
        param_entities = [
            Param(key, _truncate_text(value, max_param_length))
            for key, value in encoded_params.items()
            if key not in run.stored_param_keys
        ]
        self._log_batch(run, [*tag_entities, *param_entities])

    def log_dataset(self, run_directory: str, source: str, **fields: str) -> None:
        run = self._runs[run_directory]
        dataset = Dataset(source_type="local", source=json.dumps({"uri": source}), **fields)
        run.client.log_inputs(
            run.id, [DatasetInput(dataset, [InputTag("mlflow.data.context", "train")])]
        )

    def log_metrics(
        self, run_directory: str, step: int, metrics: dict[str, float], timestamp: int
    ) -> None:
        run = self._runs[run_directory]
        for name, value in metrics.items():
            key = assign_metric_key(name, run.metric_keys)
            if (key, step) not in run.stored_metric_steps:
                run.pending_metrics.append(Metric(key, value, timestamp, step))

    def flush_metrics(self) -> None:
        """Sends each open run's pending metrics. A failure of one run does not block the others."""
        for run in list(self._runs.values()):
            with suppress(Exception):  # they stay pending; `end_run` reports a permanent failure
                if run.pending_metrics:
                    run.client.log_batch(run.id, metrics=run.pending_metrics)
                    run.pending_metrics = []

    def upload_files(self, run_directory: str, file_names: list[str]) -> None:
        run = self._runs[run_directory]
        paths = [path for name in file_names if (path := Path(run_directory, name)).exists()]
        self._try_each_item(partial(upload_file, run.client, run.id), paths)

    def upload_model(
        self, run_directory: str, step: int, saver_name: str, saver_arguments: dict[str, Any]
    ) -> None:
        run = self._runs[run_directory]
        save_model = partial(resolve_name(saver_name), **saver_arguments)
        upload_model(run.client, run.id, Path(run_directory), step, save_model)

    def recheck_jobs(self, sweep_directory: str) -> None:
        for job_directory in Path(sweep_directory).parent.glob(f"{JOB_DIRECTORY_PREFIX}*"):
            link = read_mlflow_link(job_directory)
            if link["is_sent"] and not self._find_active_run(link["id"]):
                update_mlflow_link(job_directory, is_sent=False)

    def end_run(self, run_directory: str, status: str, tags: dict[str, str] | None = None) -> None:
        """Sets `status` even if MLflow rejects the pending metrics."""

        def send_metrics() -> None:
            self._log_batch(run, run.pending_metrics)
            run.pending_metrics = []

        def set_status() -> None:
            self._free_reserve(run_directory)
            run.client.set_terminated(run.id, status)
            self.log_params_and_tags(run_directory, {}, tags or {})

        try:
            if run_directory in self._runs:
                run = self._runs[run_directory]
                self._try_each_item(call, [send_metrics, set_status])
                update_mlflow_link(Path(run_directory), is_sent=run.is_complete)
        except Exception as error:
            if not self.is_outage(error):  # after an outage, the request is retried
                self.release_run(run_directory)
            raise
        self.release_run(run_directory)

    def _log_batch(self, run: _OpenRun, entities: Sequence[Any]) -> None:
        """Sends `entities` together. One invalid entity fails a batch, so it retries key by key."""

        def send_batch(batch: Sequence[Any]) -> None:
            metrics, params, tags = (
                [entity for entity in batch if isinstance(entity, entity_type)]
                for entity_type in (Metric, Param, RunTag)
            )
            run.client.log_batch(run.id, metrics, params, tags)

        try:
            send_batch(entities)
        except Exception as error:
            if self.is_outage(error):
                raise
            entities_by_key: dict[str, list[Any]] = {}
            for entity in entities:
                entities_by_key.setdefault(entity.key, []).append(entity)
            self._try_each_item(send_batch, list(entities_by_key.values()))

    def _try_each_item[Item](self, action: Callable[[Item], None], items: Sequence[Item]) -> None:
        """Calls `action` on all `items`, then raises the first error. An outage raises at once."""
        errors = []
        for item in items:
            try:
                action(item)
            except Exception as error:
                if self.is_outage(error):
                    raise
                errors.append(error)
        if errors:
            raise errors[0]

    def _free_reserve(self, run_directory: str) -> None:
        if reserve := self._reserves.pop(run_directory, None):
            reserve.close()

    def _find_active_run(self, run_id: str) -> Any:
        """Returns the MLflow run, or `None` if it was deleted or belongs to another store."""
        try:
            run = self._client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None


def _create_database(database: Path) -> None:
    """Creates `database` atomically: MLflow cannot open one whose migrations were interrupted."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        temporary_database = Path(temporary_directory, DATABASE_FILE)
        MlflowClient(to_sqlite_uri(temporary_database))
        with replace_file(database) as file:
            file.write(temporary_database.read_bytes())


def _is_copy(run_directory: Path, original_directory: Path) -> bool:
    return original_directory.exists() and not original_directory.samefile(run_directory)


def _truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 3]}..."


def _read_git_tags(project_directory: str) -> dict[str, str]:
    """Returns the tag with the commit of `project_directory`, or none outside a Git repository."""
    with suppress(OSError, subprocess.CalledProcessError):
        commit = subprocess.check_output(
            ["git", "rev-parse", "--verify", "HEAD"],
            cwd=project_directory,
            text=True,
            stderr=subprocess.DEVNULL,
        )
        return {"mlflow.source.git.commit": commit.strip()}
    return {}
