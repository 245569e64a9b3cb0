"""What a grid and a search share: the launcher, the parent MLflow run, and the final table."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from omegaconf import OmegaConf

from fedexp.core.errors import UsageError
from fedexp.core.resource_limits import count_usable_cores
from fedexp.experiment.comparison.summary_table import ComparedRun, ComparisonTable, compare_runs
from fedexp.experiment.config.config_sources import get_experiment_keys, get_project_directory
from fedexp.experiment.config.overrides import get_override_key, to_hydra_overrides, unescape_text
from fedexp.experiment.config.resolved_config import Config
from fedexp.experiment.config.run_identity import compute_short_digest
from fedexp.experiment.config.validation import validate_config
from fedexp.experiment.run.launch import create_run_record
from fedexp.experiment.storage.disk_space import DiskFullError
from fedexp.experiment.sweeps.jobs import JobOutcome, JobRunner, JobSpec, PruningCallback
from fedexp.experiment.sweeps.plan import PlannedJob
from fedexp.experiment.tracking.mlflow_private_api import DIRECTORY_TAG
from fedexp.experiment.tracking.tracker import Tracker
from fedexp.runtime.machine import can_pin, pin


@dataclass
class SweepReport:
    """The jobs of a sweep, and their outcomes in the same order. Only a search has a `best_job`."""

    directory: Path
    jobs: list[PlannedJob] = field(default_factory=list)
    outcomes: list[JobOutcome] = field(default_factory=list)
    table: ComparisonTable | None = None
    best_job: PlannedJob | None = None


finished_reports: list[SweepReport] = []  # the command line reads them from here


class Sweep:
    """Composes and launches the jobs of one multirun.

    Args:
        context: The sweeper's `HydraContext`.
        master_config: The composed config of the multirun, with its `hydra` node.
        params: The value of `hydra.sweeper.params`, or `None`.
        arguments: The overrides of the command line, which take precedence over `params`.

    Attributes:
        overrides: Hydra's parsed override for each key outside `hydra`.
        fixed_overrides: The text of those that have a single value.
        swept_keys: The keys of the others.
        concurrent_job_count: How many jobs share this machine's cores.
    """

    def __init__(
        self, context: Any, master_config: Any, params: Any, arguments: Sequence[str]
    ) -> None:
        self.overrides = _parse_overrides(context.config_loader, params or {}, arguments)
        self.fixed_overrides = [
            str(override.input_line)
            for override in self.overrides
            if not override.is_sweep_override()
        ]
        self.swept_keys = [
            override.key_or_group for override in self.overrides if override.is_sweep_override()
        ]
        self._master_config, launcher_config = master_config, master_config.hydra.launcher
        self._runner = JobRunner(is_in_process="BasicLauncher" in launcher_config._target_)
        self._loader = context.config_loader
        self._launcher = Plugins.instance().instantiate_launcher(
            hydra_context=context, task_function=self._runner, config=master_config
        )
        self.concurrent_job_count, self._max_batch_size = _get_concurrency(launcher_config)

    def compose_job_config(self, overrides: Sequence[str]) -> Config:
        """Returns the validated config of the job with `overrides`."""
        composed = self._loader.load_sweep_config(self._master_config, list(overrides))
        job_keys = [str(key) for key in composed if key != "hydra"]
        job_config = OmegaConf.masked_copy(composed, job_keys)
        OmegaConf.copy_cache(composed, job_config)  # keeps ${now:...} equal for all jobs
        return validate_config(
            job_config, get_project_directory(), overrides, get_experiment_keys(), in_sweep=True
        )

    def check_backends(self, jobs: Sequence[PlannedJob]) -> None:
        """Raises `UsageError` if `jobs` need both backends, and the launcher reuses processes."""
        labels = {job.config.process_settings.backend: job.config["executor"].label for job in jobs}
        if len(labels) > 1 and "submitit" not in self._master_config.hydra.launcher._target_:
            uses = " and ".join(f"{name} (executor={label})" for name, label in labels.items())
            raise UsageError(
                f"The sweep needs the backends {uses}, but a process has only one. Run a sweep for "
                "each, with the same name; `fedexp compare` shows them together."
            )

    @contextmanager
    def open_parent_run(self, config: Config, metrics: Sequence[str] = ()) -> Iterator[SweepReport]:
        """Opens the MLflow run of the sweep. On exit, it logs the comparison of the jobs.

        The same overrides reopen the same run.

        Args:
            config: The config of any job, for the experiment name and the directories.
            metrics: The metrics to compare. If it is empty, the defaults are used.
        """
        values_by_key = {
            override.key_or_group: str(override.input_line).partition("=")[2]
            for override in self.overrides
        }
        digest = compute_short_digest(sorted(values_by_key.items()))
        self._report = report = SweepReport(config.experiment_directory / f"sweep_{digest}")
        tracker, status = Tracker(config.output_dir), "KILLED"
        report.directory.mkdir(parents=True, exist_ok=True)
        name = f"sweep over {', '.join(self.swept_keys)}" if self.swept_keys else "sweep"
        if self._runner.is_in_process and can_pin(*config.process_settings):
            pin(*config.process_settings)  # overlaps with MLflow's start
        tracker.open_run(report.directory, config.name, name, str(config.project_directory), None)
        tracker.log_params_and_tags(
            {unescape_text(key): value for key, value in values_by_key.items()},
            {"sweep": "true", DIRECTORY_TAG: str(report.directory)},
        )
        tracker.recheck_jobs()
        tracker.wait_for_writes()  # the jobs need the store and the parent run to exist
        try:
            yield report
            self._log_comparison(tracker, metrics)
            all_failed = all(outcome.status == "FAILED" for outcome in report.outcomes)
            status = "FAILED" if all_failed else "FINISHED"
        except Exception:
            status = "FAILED"
            raise
        finally:
            tracker.end_run(status)
            message = tracker.wait_for_writes()
            if message and not isinstance(sys.exception(), DiskFullError):
                print(f"{message}\nTo send the missing data, repeat the command.", file=sys.stderr)
        finished_reports.append(report)

    def run_jobs(
        self, jobs: Sequence[PlannedJob], pruners: Sequence[PruningCallback] = ()
    ) -> list[JobOutcome]:
        """Launches `jobs` inside `open_parent_run`, and returns their outcomes.

        Args:
            jobs: The jobs to run.
            pruners: One callback for each job, or none.

        Raises:
            DiskFullError: If a job failed for lack of disk space.
        """
        report, first_number = self._report, len(self._report.jobs)
        if self._runner.is_in_process:
            for job in jobs:  # raises for conflicting settings before any job runs
                pin(*job.config.process_settings)
        self._runner.specs_by_number = {
            first_number + index: self._create_job_spec(job, pruners[index] if pruners else None)
            for index, job in enumerate(jobs)
        }
        if (concurrent_count := min(self.concurrent_job_count, len(jobs))) > 1:
            self._runner.cores_per_job = max(1, count_usable_cores() // concurrent_count)
        batch_size = self._max_batch_size or len(jobs)
        for start in range(0, len(jobs), batch_size):
            batch = [job.overrides for job in jobs[start : start + batch_size]]
            report.outcomes += map(_get_outcome, self._launcher.launch(batch, first_number + start))
            for outcome in report.outcomes:
                if outcome.is_disk_full:
                    raise DiskFullError(outcome.error_message)
        report.jobs += jobs
        return report.outcomes[first_number:]

    def _create_job_spec(self, job: PlannedJob, pruner: PruningCallback | None) -> JobSpec:
        swept_overrides = [
            override for override in job.overrides if get_override_key(override) in self.swept_keys
        ]
        record = create_run_record(job.config, swept_overrides)
        return JobSpec(job.config, replace(record, parent=str(self._report.directory)), pruner)

    def _log_comparison(self, tracker: Tracker, metrics: Sequence[str]) -> None:
        from fedexp.experiment.comparison.output_files import write_comparison

        report = self._report
        runs = [
            ComparedRun(job.config.parameters, outcome.status, outcome.history)
            for job, outcome in zip(report.jobs, report.outcomes, strict=True)
        ]
        report.table = compare_runs(runs, metrics)
        tracker.upload_files(*write_comparison(report.directory, report.table))


def _parse_overrides(config_loader: Any, params: Any, arguments: Sequence[str]) -> list[Any]:
    """Returns the last override of each key outside `hydra`, among `params` and `arguments`."""
    param_overrides = to_hydra_overrides([f"{key}={value}" for key, value in params.items()])
    job_overrides = [
        override
        for override in (*param_overrides, *arguments)
        if not get_override_key(override).startswith("hydra")
    ]
    parsed = OverridesParser.create(config_loader).parse_overrides(job_overrides)
    return list({override.key_or_group: override for override in parsed}.values())


def _get_concurrency(launcher_config: Any) -> tuple[int, int | None]:
    """Returns how many jobs share this machine's cores, and the maximum jobs for each launch."""
    core_count = count_usable_cores()
    if "JoblibLauncher" in launcher_config._target_:
        n_jobs = launcher_config.n_jobs
        return (n_jobs if n_jobs > 0 else max(1, core_count + 1 + n_jobs)), None
    if launcher_config._target_.endswith("submitit_launcher.LocalLauncher"):
        return core_count, core_count  # it starts every job of a launch at once
    return 1, None


def _get_outcome(job_return: Any) -> JobOutcome:
    """Unwraps Hydra's `JobReturn`, which raises if the launcher could not run the job."""
    try:
        outcome: JobOutcome = job_return.return_value
    except Exception as error:
        return JobOutcome("FAILED", {}, error_message=str(error))
    return outcome
