"""Starts a run: the tracker, then the backend's process settings, then the experiment."""

import time
from collections.abc import Sequence
from pathlib import Path

from fedexp.data.dataset import InlineDataset
from fedexp.data.population import Population
from fedexp.experiment.config.overrides import unescape_text
from fedexp.experiment.config.resolved_config import RESULT_NEUTRAL_KEYS, Config
from fedexp.experiment.storage.results import RunObserver, RunResult
from fedexp.experiment.storage.run_directory import RunRecord, generate_run_directory_path
from fedexp.experiment.tracking.tracker import Tracker
from fedexp.runtime.machine import pin

_MAX_NAME_LENGTH = 120
# An override of one of these is already in the run's name, or does not distinguish runs.
_UNNAMED_KEYS = ("experiment", "name", "seed", "process", "dataset", *RESULT_NEUTRAL_KEYS)


def launch_run(
    config: Config,
    observer: RunObserver,
    record: RunRecord | None = None,
    run_directory: Path | None = None,
    source: Population | InlineDataset | None = None,
    waits_for_tracker: bool = True,
) -> RunResult:
    """Builds and runs the experiment of `config`.

    Args:
        config: A validated config.
        observer: Receives the run's progress.
        record: The run's name and origin. By default they are derived from `config`.
        run_directory: Where the run's files go. If it has a checkpoint, the run resumes from it.
        source: The result of `load_clients(config)`, if the caller already has it.
        waits_for_tracker: If false, MLflow may still be writing when this returns.
    """
    start_time = time.perf_counter()
    tracker = Tracker(config.output_dir)  # its process imports MLflow while this imports Keras
    pin(*config.process_settings)
    from fedexp.experiment.build.builder import build_experiment
    from fedexp.experiment.run.runner import ExperimentRunner

    record = record or create_run_record(config)
    experiment = build_experiment(config, source)
    run_directory = run_directory or generate_run_directory_path(config)
    runner = ExperimentRunner(experiment, run_directory, record, tracker, observer)
    return runner.run_experiment(start_time, waits_for_tracker)


def create_run_record(config: Config, overrides: Sequence[str] = ()) -> RunRecord:
    """Returns a record whose name has the algorithm, the dataset, `overrides` and the seed."""
    pairs = (override.lstrip("+").partition("=") for override in overrides)
    named_overrides = [
        f"{key.removesuffix('.name')}={value}"
        for key, _, value in pairs
        if key not in _UNNAMED_KEYS and not key.startswith(("hydra", "dataset.path"))
    ]
    labels = [config["process"].label, config["dataset"].label]
    name = unescape_text(" ".join([*labels, *named_overrides]))
    return RunRecord(f"{name[:_MAX_NAME_LENGTH]} seed={config.seed}", str(config.project_directory))
