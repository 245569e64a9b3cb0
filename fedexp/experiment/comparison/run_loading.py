"""Loads the runs of an experiment from MLflow."""

import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fedexp.core.errors import UsageError, suggest_name
from fedexp.experiment.comparison.round_selection import list_criteria
from fedexp.experiment.comparison.summary_table import ComparedRun, select_metrics
from fedexp.experiment.storage.results import UNSCORED_CLIENTS
from fedexp.experiment.storage.run_directory import History
from fedexp.experiment.tracking.mlflow_names import decode_name
from fedexp.experiment.tracking.mlflow_store import get_mlflow_environment, prepare_existing_store

_PLOT_AXIS_METRICS = ("bytes/up", "bytes/down", "time/simulated_s")


def load_runs(
    experiment_name: str,
    output_directory: Path,
    metrics: Sequence[str],
    best: bool,
    is_included: Callable[[dict[str, str]], bool],
) -> list[ComparedRun]:
    """Returns the runs of an experiment, oldest first, with the histories that a comparison needs.

    Args:
        experiment_name: The name of the MLflow experiment.
        output_directory: The directory with the MLflow database.
        metrics: The metrics to compare. If it is empty, `select_metrics` chooses them.
        best: Whether to also load the metrics that may select a round.
        is_included: Takes a run's parameters, and returns whether to load the run.

    Raises:
        UsageError: If the store, the experiment or a metric does not exist, or MLflow fails.
    """
    tracking_uri = prepare_existing_store(output_directory)
    os.environ.update(get_mlflow_environment())
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    try:
        client = MlflowClient(tracking_uri)
        runs = [
            run
            for run in _iterate_runs(client, _get_experiment_id(client, experiment_name))
            if "types.next" in run.data.tags and is_included(_get_params(run))
        ]
        names = select_metrics({key for run in runs for key in run.data.metrics}, metrics)
        criteria = list_criteria(names) if best else ()
        required_names = {*names, *criteria, *_PLOT_AXIS_METRICS, UNSCORED_CLIENTS}
        return [_load_run(client, run, required_names) for run in runs]
    except MlflowException as error:
        raise UsageError(f"MLflow error: {error}") from error


def _get_experiment_id(client: Any, name: str) -> str:
    if (experiment := client.get_experiment_by_name(name)) is None:
        names = [other.name for other in client.search_experiments() if other.name != "Default"]
        raise UsageError(f"There are no runs named '{name}'. {suggest_name(name, names)}")
    return str(experiment.experiment_id)


def _iterate_runs(client: Any, experiment_id: str) -> Iterator[Any]:
    token = None
    while True:
        page = client.search_runs([experiment_id], order_by=["start_time ASC"], page_token=token)
        yield from page
        if not (token := page.token):
            return


def _load_run(client: Any, run: Any, metric_names: set[str]) -> ComparedRun:
    history: History = {}
    for name in metric_names & run.data.metrics.keys():
        for metric in client.get_metric_history(run.info.run_id, name):
            is_infinite = abs(metric.value) == sys.float_info.max  # MLflow clamps infinity
            value = metric.value * math.inf if is_infinite else metric.value
            history.setdefault(metric.step, {})[name] = value
    return ComparedRun(_get_params(run), run.info.status, history)


def _get_params(run: Any) -> dict[str, str]:
    params = {decode_name(key): value for key, value in run.data.params.items()}
    # A resume can change `rounds`. MLflow's parameters are immutable, so it is a tag.
    return params | {"rounds": run.data.tags["rounds"]}
