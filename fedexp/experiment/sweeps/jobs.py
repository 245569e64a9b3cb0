"""Runs one job of a sweep, in this process or in one that a Hydra launcher started."""

import gc
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from fedexp.core.errors import ComputationError, TracingError, UsageError
from fedexp.experiment.build.dataset_builder import load_clients
from fedexp.experiment.config.resolved_config import Config
from fedexp.experiment.config.validation import validate_config
from fedexp.experiment.run.launch import launch_run
from fedexp.experiment.run.progress import ProgressObserver
from fedexp.experiment.storage.disk_space import DiskFullError, create_disk_full_error, is_disk_full
from fedexp.experiment.storage.results import RunFailedError
from fedexp.experiment.storage.run_directory import (
    History,
    RunRecord,
    get_job_directory,
    read_mlflow_link,
)
from fedexp.runtime.machine import pin

PruningCallback = Callable[[History], bool]


@dataclass(frozen=True)
class JobSpec:
    """The inputs of one job. `should_prune` is set only in a search."""

    config: Config
    record: RunRecord
    should_prune: PruningCallback | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles `oc.env` interpolations unresolved, since submitit writes the pickle to disk."""
        values, project_directory = self.config.to_yaml_values(), self.config.project_directory
        return _restore_job_spec, (values, project_directory, self.record, self.should_prune)


def _restore_job_spec(
    values: Any, project_directory: Path, record: RunRecord, should_prune: PruningCallback | None
) -> JobSpec:
    config = validate_config(OmegaConf.create(values), project_directory, [], set())
    return JobSpec(config, record, should_prune)


class JobOutcome(NamedTuple):
    """How a job ended.

    Attributes:
        status: FINISHED, PRUNED or FAILED.
        history: The metrics of each step. It is empty if the job failed.
        error_message: The reason for a failure, with secrets redacted.
        was_skipped: Whether an earlier sweep had already completed the job.
        is_disk_full: Whether the job failed for lack of disk space.
    """

    status: str
    history: History
    error_message: str = ""
    was_skipped: bool = False
    is_disk_full: bool = False


class JobProgress(ProgressObserver):
    """Shows a job's progress without its evaluations, and asks `should_prune` when to stop."""

    def __init__(self, should_prune: PruningCallback | None) -> None:
        super().__init__(is_brief=True)
        self._should_prune = should_prune

    def should_prune(self, history: History) -> bool:
        return bool(self._should_prune and self._should_prune(history))


@dataclass
class JobRunner:
    """The task function that Hydra's launcher calls for each job.

    Attributes:
        is_in_process: Whether the launcher runs the jobs in the sweep's own process.
        cores_per_job: Each job's share of the cores, if several jobs run at once.
        specs_by_number: The job for each value of `hydra.job.num`.
        disk_full_outcome: Set by a job that fills the disk. Later jobs return it without running.
    """

    is_in_process: bool = True
    cores_per_job: int | None = None
    specs_by_number: Mapping[int, JobSpec] = field(default_factory=dict)
    disk_full_outcome: JobOutcome | None = None

    def __call__(self, _: Any) -> JobOutcome:
        spec = self.specs_by_number[HydraConfig.get().job.num]
        if self.disk_full_outcome:
            return self.disk_full_outcome
        try:
            outcome = self._run_job(spec)
        except Exception as error:
            outcome = _describe_failure(error, spec.config)
        if outcome.is_disk_full:  # the sweep reports it, once
            self.disk_full_outcome = outcome
            return outcome
        gc.collect()  # traced graphs have reference cycles, and hold much native memory
        print(f"{spec.record.name}: {_format_outcome(outcome)}", file=sys.stderr, flush=True)
        return outcome

    def _run_job(self, spec: JobSpec) -> JobOutcome:
        if spec.config.user_targets:  # their modules may import the backend
            pin(*spec.config.process_settings)
        config, clients = self._limit_workers(spec.config), load_clients(spec.config)
        directory = get_job_directory(config, clients.fingerprint)
        final_statuses = ("FINISHED", "PRUNED") if spec.should_prune else ("FINISHED",)
        record = RunRecord.from_directory(directory)
        if record and record.status in final_statuses and read_mlflow_link(directory)["is_sent"]:
            return JobOutcome(record.status, record.history, was_skipped=True)
        wait_for_writes = not self.is_in_process
        with JobProgress(spec.should_prune) as progress:
            result = launch_run(config, progress, spec.record, directory, clients, wait_for_writes)
        return JobOutcome(result.status, result.history)

    def _limit_workers(self, config: Config) -> Config:
        """Fits `executor.workers` to `cores_per_job`, if the executor has that key unset."""
        executor = config["executor"]
        if not self.cores_per_job or executor.settings.get("workers", 0) is not None:
            return config
        settings = {**executor.settings, "workers": max(1, self.cores_per_job // config.threads)}
        components = {**config.components, "executor": replace(executor, settings=settings)}
        return replace(config, components=components)


def _describe_failure(error: Exception, config: Config) -> JobOutcome:
    if isinstance(error, DiskFullError) or is_disk_full(error):
        # Naming the output directory makes the message suggest the sweep's command, not `resume`.
        error = create_disk_full_error(config.output_dir, error)
    is_expected = isinstance(error, UsageError | TracingError | RunFailedError | ComputationError)
    message = str(error) if is_expected else "".join(traceback.format_exception(error)).strip()
    return JobOutcome(
        "FAILED",
        {},
        error_message=config.redact_secrets(message),
        is_disk_full=isinstance(error, DiskFullError),
    )


def _format_outcome(outcome: JobOutcome) -> str:
    if outcome.status == "FAILED":
        return f"failed: {outcome.error_message}"
    last_round = max(outcome.history)
    metrics = outcome.history[last_round]
    prefix = "validation" if "validation/loss" in metrics else "eval"
    names = (f"{prefix}/loss", f"{prefix}/accuracy")
    scores = "  ".join(f"{name} {metrics[name]:.4g}" for name in names if name in metrics)
    status = "finished" if outcome.status == "FINISHED" else f"pruned after round {last_round}"
    return f"{status}{' earlier' if outcome.was_skipped else ''}  {scores}".strip()
