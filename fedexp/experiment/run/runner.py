"""Runs an experiment from its start or its checkpoint to its end, and records it in MLflow."""

import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from shlex import quote

from fedexp.core.errors import UsageError
from fedexp.experiment.artifacts.run_artifacts import (
    RESULT_FILES,
    TrainingSnapshot,
    write_config,
    write_results,
)
from fedexp.experiment.build.experiment import Experiment
from fedexp.experiment.config.run_identity import check_resume_compatibility, compute_identity
from fedexp.experiment.pyfunc import save_pyfunc
from fedexp.experiment.run.checkpoints import CHECKPOINT_FILE, CheckpointManager
from fedexp.experiment.run.executor_notices import generate_executor_notices
from fedexp.experiment.run.run_description import (
    SIMULATION_NOTICE,
    describe_privacy,
    log_run_description,
    summarize_experiment,
)
from fedexp.experiment.run.training import TrainingSession
from fedexp.experiment.storage.disk_space import (
    DiskFullError,
    create_disk_full_error,
    is_disk_full,
    reserve_space,
)
from fedexp.experiment.storage.migrations import migrate_identity
from fedexp.experiment.storage.results import Metrics, RunObserver, RunResult
from fedexp.experiment.storage.run_directory import History, RunRecord, read_mlflow_link
from fedexp.experiment.tracking.tracker import Tracker, TrackingError

_RECORD_RESERVE_BYTES = 2**16


class ExperimentRunner:
    """One run of `experiment`, which writes its files to `run_directory`.

    The run ends as FINISHED, as FAILED with the reason in a tag, or on Ctrl-C as KILLED.

    Raises:
        UsageError: If `run_directory` holds a run that `experiment` cannot resume.
    """

    def __init__(
        self,
        experiment: Experiment,
        run_directory: Path,
        record: RunRecord,
        tracker: Tracker,
        observer: RunObserver,
    ) -> None:
        self._experiment, self._config = experiment, experiment.config
        self._directory, self._record = run_directory, record
        self._tracker, self._observer = tracker, observer
        self._training = TrainingSession(experiment)
        record.identity = compute_identity(self._config, experiment.fingerprint)
        if stored_record := RunRecord.from_directory(run_directory):
            self._check_resumable(stored_record)
        self._checkpoints = CheckpointManager(run_directory, self._training, record.identity)
        self._history: History = {}
        self._has_skipped_round = self._has_missed_checkpoint = False

    def run_experiment(self, start_time: float, waits_for_tracker: bool) -> RunResult:
        """Runs the rounds that follow the checkpoint, or all of them, and writes the results.

        Args:
            start_time: The `time.perf_counter()` from which the run's duration is measured.
            waits_for_tracker: If false, MLflow may still be writing when this returns.
        """
        directory, record = self._directory, self._record
        saved_round, self._history = self._checkpoints.restore_checkpoint() or (-1, {})
        directory.mkdir(parents=True, exist_ok=True)
        self._tracker.open_run(
            directory, self._config.name, record.name, record.origin, record.parent
        )
        failure: BaseException | None = None
        try:
            with closing(self._experiment.runtime), reserve_space(directory, _RECORD_RESERVE_BYTES):
                self._start_run(saved_round)
                record.status = self._run_rounds(saved_round)
        except BaseException as error:
            record.status = "FAILED" if isinstance(error, Exception) else "KILLED"
            failure = create_disk_full_error(directory, error) if is_disk_full(error) else error
            if failure is error:
                raise
            raise failure from None
        finally:
            self._end_run(waits_for_tracker, failure)
        accountant, seconds = self._experiment.accountant, time.perf_counter() - start_time
        privacy = describe_privacy(accountant) if accountant else {}
        run_id = read_mlflow_link(directory)["id"]
        return RunResult(run_id, directory, self._history, seconds, privacy, record.status)

    def _check_resumable(self, stored_record: RunRecord) -> None:
        identity = self._record.identity
        recorded = migrate_identity(stored_record.identity, stored_record.format, identity)
        check_resume_compatibility(recorded, identity, self._config)
        if self._experiment.accountant and not (self._directory / CHECKPOINT_FILE).exists():
            raise UsageError(
                f"Cannot resume: {self._directory} has no {CHECKPOINT_FILE}, which held this "
                "private run's keys. Training again would spend its epsilon twice. Start a new "
                "run; for a sweep's job, delete that directory first."
            )

    def _start_run(self, saved_round: int) -> None:
        experiment, observer = self._experiment, self._observer
        if saved_round < 0 and experiment.accountant:  # a resume needs the secret keys
            self._checkpoints.save_checkpoint(-1, self._history)
        self._record.status = "RUNNING"
        self._record.write_to_directory(self._directory)
        write_config(self._directory, self._config)
        log_run_description(experiment, self._tracker, self._directory)
        observer.report_start(self._config, summarize_experiment(experiment))
        for note in experiment.population.report.get("notes", ()) if experiment.population else ():
            observer.report_warning(note)
        for notice in generate_executor_notices(experiment):
            observer.report_warning(notice)
        if experiment.accountant and experiment.accountant.simulation_key:
            observer.report_warning(SIMULATION_NOTICE)
        if saved_round >= 0:
            observer.report_warning(f"Resuming after round {saved_round:,}.")
        for step, metrics in self._history.items():  # MLflow may not have received them all
            self._tracker.log_metrics(step, metrics)

    def _run_rounds(self, saved_round: int) -> str:
        """Runs the rounds after `saved_round`, writes the results, and returns the status."""
        last_round, has_model = self._config.rounds, self._experiment.model is not None
        status = "FINISHED"
        checkpoint_error: OSError | None = None
        try:
            if saved_round == last_round and has_model:
                self._run_evaluation(saved_round)  # a checkpoint lacks the clients' scores
            for round_ in range(saved_round + 1, last_round + 1):
                if round_:  # round 0 only evaluates
                    self._run_round(round_)
                is_last = round_ == last_round
                is_due = is_last or round_ % self._config.evaluation["every"] == 0
                should_prune = has_model and is_due and self._run_evaluation(round_)
                if should_prune and not is_last:
                    status, is_last = "PRUNED", True
                if round_ and self._checkpoints.is_due(round_, is_last):
                    checkpoint_error = self._try_save_checkpoint(round_)
                if is_last:
                    break
                if checkpoint_error:
                    self._warn_of_missed_checkpoint(round_, checkpoint_error)
                if not round_:
                    self._experiment.release_memory()
        except BaseException as error:
            if not is_disk_full(error):  # an interrupted or failed run keeps its last whole round
                self._write_results()
            raise
        self._write_results()
        if checkpoint_error:
            self._warn_of_missed_checkpoint(round_, checkpoint_error)
        if has_model and status == "FINISHED":
            is_private = self._experiment.accountant is not None
            self._tracker.upload_model(last_round, save_pyfunc, is_private=is_private)
        return status

    def _run_round(self, round_: int) -> None:
        metrics = self._training.run_round(round_)
        self._log_metrics(round_, metrics)
        self._observer.report_round(round_, metrics)
        self._training.check_progress(round_, metrics)
        if metrics.get("clients/aggregated") == 0 and not self._has_skipped_round:
            self._has_skipped_round = True
            self._observer.report_warning(
                f"Round {round_} was skipped: too few clients returned a usable update. "
                "Later skipped rounds are logged with clients/aggregated=0."
            )

    def _run_evaluation(self, round_: int) -> bool:
        """Evaluates the model after `round_`, and returns whether the observer prunes the run."""
        metrics = self._training.evaluate_model()
        self._log_metrics(round_, metrics)
        self._observer.report_evaluation(round_, metrics)
        return self._observer.should_prune(self._history)

    def _log_metrics(self, step: int, metrics: Metrics) -> None:
        """Adds `metrics` to the history, and sends MLflow those that are new at `step`."""
        logged = self._history.setdefault(step, {})
        new_metrics = {name: value for name, value in metrics.items() if name not in logged}
        self._tracker.log_metrics(step, new_metrics)
        logged.update(metrics)

    def _write_results(self) -> None:
        training = self._training
        snapshot = TrainingSnapshot(
            training.state, training.client_states, training.client_metrics, training.client_scores
        )
        write_results(self._directory, self._experiment, snapshot, self._history)
        self._tracker.log_params_and_tags({}, {"lowering": ",".join(sorted(training.lowerings))})
        self._tracker.upload_files(*RESULT_FILES)

    def _try_save_checkpoint(self, round_: int) -> OSError | None:
        """Returns the error instead of raising it, since disk space may be freed later."""
        try:
            self._checkpoints.save_checkpoint(round_, self._history)
        except OSError as error:
            return error
        return None

    def _warn_of_missed_checkpoint(self, round_: int, error: OSError) -> None:
        if not self._has_missed_checkpoint:
            self._observer.report_warning(
                f"Round {round_} has no checkpoint, so the previous one is kept: {error}"
            )
        self._has_missed_checkpoint = True

    def _end_run(self, waits_for_tracker: bool, failure: BaseException | None) -> None:
        record, tracker, tags = self._record, self._tracker, {}
        record.history = self._history
        # If the history does not fit on the disk, a FAILED record makes a sweep repeat the job.
        # The checkpoint has the history too.
        for candidate in (record, replace(record, status="FAILED", history={})):
            with suppress(OSError):
                candidate.write_to_directory(self._directory)
                break
        if isinstance(failure, Exception):
            tags["failure"] = self._config.redact_secrets(f"{type(failure).__name__}: {failure}")
        if record.status == "PRUNED":
            tags["pruned"] = f"after round {max(self._history)}"
        try:
            tracker.end_run("KILLED" if record.status == "PRUNED" else record.status, tags)
            should_wait = waits_for_tracker or record.status == "KILLED"
            tracking_error = tracker.wait_for_writes() if should_wait else ""
        except TrackingError as error:
            tracking_error = str(error)
        if tracking_error and not isinstance(failure, DiskFullError):
            command = f"fedexp resume {quote(str(self._directory))}"
            self._observer.report_warning(
                f"{tracking_error}\nTo send the missing data, run: {command}"
            )
