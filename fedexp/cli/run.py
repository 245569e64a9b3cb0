"""`fedexp run`: composes the config with Hydra, and starts a run or a sweep."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from fedexp.core.errors import UsageError
from fedexp.experiment.config.hydra_composition import initialize_hydra
from fedexp.experiment.config.hydra_private_api import get_hydra_application
from fedexp.experiment.config.overrides import to_hydra_overrides
from fedexp.experiment.config.resolved_config import Config
from fedexp.experiment.config.validation import MissingValueError, validate_config


def main(options: Namespace) -> int:
    project_directory, config_name = Path.cwd(), options.config_name or "config"
    if options.resolve and not options.cfg:
        raise UsageError("--resolve requires --cfg.")
    if sum(map(bool, (options.multirun, options.cfg, options.info))) > 1:
        raise UsageError("Pass only one of --multirun, --cfg and --info.")
    config_path = _parse_directory("--config-path", options.config_path)
    config_dir = _parse_directory("--config-dir", options.config_dir)
    overrides, errors = to_hydra_overrides(options.overrides), list[Exception]()

    def validate_job_config(composed: DictConfig) -> Config:
        return validate_config(composed, project_directory, options.overrides, experiment_keys)

    def run_job(composed: DictConfig) -> None:
        try:
            if HydraConfig.get().mode is RunMode.MULTIRUN:  # fedexp's sweepers never call this
                raise UsageError(
                    "A sweep needs hydra/sweeper=grid, the default, or hydra/sweeper=optuna."
                )
            _run_experiment(validate_job_config(composed), options.overrides)
        except Exception as error:
            errors.append(error)  # Hydra would print its own message if it saw the exception

    with initialize_hydra(project_directory, config_path, config_dir) as experiment_keys:
        application = get_hydra_application()
        if options.cfg:
            composed = application.compose_config(config_name, overrides, RunMode.RUN)
            with suppress(MissingValueError):
                validate_job_config(application.get_sanitized_cfg(composed, "job"))
            application.show_cfg(
                config_name, overrides, options.cfg, options.package, options.resolve
            )
        elif options.info:
            application.show_info(options.info, config_name, overrides)
        elif options.multirun or application.get_mode(config_name, overrides) is RunMode.MULTIRUN:
            application.multirun(config_name, run_job, [*overrides, "hydra.mode=MULTIRUN"])
        else:
            application.run(config_name, run_job, overrides)
    if errors:
        raise errors[0]
    # Importing the module would slow down every command that ran no sweep.
    sweep_module = sys.modules.get("fedexp.experiment.sweeps.sweep")
    if sweep_module and sweep_module.finished_reports:
        return _report_sweep(sweep_module.finished_reports.pop())
    return 0


def _parse_directory(flag: str, value: str | None) -> Path | None:
    if value and not Path(value).is_dir():
        raise UsageError(f"{flag} must name a directory, not {value}.")
    return Path(value).absolute() if value else None


def _run_experiment(config: Config, overrides: Sequence[str]) -> None:
    from fedexp.cli.summary import print_summary
    from fedexp.experiment.run.launch import create_run_record, launch_run
    from fedexp.experiment.run.progress import ProgressObserver

    with ProgressObserver() as progress:
        result = launch_run(config, progress, create_run_record(config, overrides))
    print_summary(config, result)


def _report_sweep(report: Any) -> int:
    """Prints `report`. Returns 1 if a job failed, unless the sweep is a search with a best job."""
    from fedexp.cli.summary import print_sweep

    print_sweep(report)
    has_failed_job = any(outcome.status == "FAILED" for outcome in report.outcomes)
    return int(has_failed_job and not report.best_job)
