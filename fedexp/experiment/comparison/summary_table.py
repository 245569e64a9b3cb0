"""Groups runs that differ only in their seed, and summarises the metrics of each group."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fedexp.core.errors import UsageError, suggest_name
from fedexp.data.io.file_discovery import get_natural_sort_key
from fedexp.experiment.comparison.round_selection import RoundSelection, select_round
from fedexp.experiment.config.resolved_config import INPUT_PATH_KEYS, RESULT_NEUTRAL_KEYS
from fedexp.experiment.config.run_identity import INPUTS_PARAMETER
from fedexp.experiment.storage.results import EPSILON, MODEL_INDEPENDENT_PREFIXES, UNSCORED_CLIENTS
from fedexp.experiment.storage.run_directory import History, collect_metric_names

_UNGROUPED_KEYS = ("name", "seed", *RESULT_NEUTRAL_KEYS)
_EXTRA_DEFAULT_METRICS = (EPSILON, "attack/success_rate")
_MAX_FALLBACK_METRICS = 4


class ComparedRun(NamedTuple):
    params: dict[str, str]
    status: str
    history: History


class MetricSummary(NamedTuple):
    """The mean over seeds and the sample standard deviation, which needs two seeds."""

    mean: float | None
    deviation: float | None


class ComparisonRow(NamedTuple):
    """The runs that share their settings.

    Attributes:
        settings: The value of each of the table's settings, or an empty string.
        histories: The history of each seed's finished run.
        unfinished_count: The number of seeds without a finished run.
        summaries: One for each of the table's metrics.
        selections: The round of each seed, in the order of `histories`. Empty unless `is_best`.
    """

    settings: list[str]
    histories: list[History]
    unfinished_count: int
    summaries: list[MetricSummary]
    selections: dict[str, RoundSelection]

    @property
    def criterion(self) -> str:
        criteria = (selection.criterion for selection in self.selections.values())
        return ", ".join(dict.fromkeys(criteria))


class ComparisonTable(NamedTuple):
    """The result of `compare_runs`. `settings` and `metrics` are the names of its columns."""

    settings: list[str]
    metrics: list[str]
    rows: list[ComparisonRow]
    is_best: bool = False

    @property
    def notes(self) -> list[str]:
        """Sentences that say how the values were selected, and which clients they cover."""
        selections = [selection for row in self.rows for selection in row.selections.values()]
        criteria = list(dict.fromkeys(selection.criterion for selection in selections))
        notes = []
        if criteria:
            notes.append(f"One round per run, selected by: {'; '.join(criteria)}.")
        if any((selection.metric or "").startswith("eval/") for selection in selections):
            notes.append("Selection by an eval/ metric uses the test rows, so it is optimistic.")
        if criteria and EPSILON in self.metrics:
            notes.append(f"{EPSILON} is for the whole run, since selection uses every round.")
        if UNSCORED_CLIENTS in self.metrics:
            notes.append(f"{UNSCORED_CLIENTS}: test clients left out, since they never trained.")
        return notes

    def to_json(self) -> list[dict[str, Any]]:
        """Returns one JSON object for each row. NaN and infinity become null."""

        def to_json_number(value: float | None) -> float | None:
            return value if value is not None and np.isfinite(value) else None

        def describe_selection(row: ComparisonRow) -> dict[str, Any]:
            rounds = {seed: selection.round for seed, selection in row.selections.items()}
            return {"selected_by": row.criterion or None, "selected_rounds": rounds}

        return [
            {
                "settings": dict(zip(self.settings, row.settings, strict=True)),
                "seeds": len(row.histories),
                "unfinished": row.unfinished_count,
                "metrics": {
                    name: {"mean": to_json_number(mean), "deviation": to_json_number(deviation)}
                    for name, (mean, deviation) in zip(self.metrics, row.summaries, strict=True)
                },
            }
            | (describe_selection(row) if self.is_best else {})
            for row in self.rows
        ]


def compare_runs(
    runs: Sequence[ComparedRun], metrics: Sequence[str] = (), best: bool = False
) -> ComparisonTable:
    """Builds a table with one row for each distinct config among `runs`.

    Args:
        runs: Oldest first. Of several with the same config and seed, the last finished one is used.
        metrics: The metric columns. If it is empty, `select_metrics` chooses them.
        best: Whether a run contributes the values of one selected round, instead of its last ones.
    """
    groups: dict[tuple[tuple[str, str], ...], dict[str, ComparedRun]] = {}
    for run in _unify_paths(runs):
        settings = sorted(item for item in run.params.items() if item[0] not in _UNGROUPED_KEYS)
        runs_by_seed, seed = groups.setdefault(tuple(settings), {}), run.params.get("seed", "")
        if run.status == "FINISHED" or seed not in runs_by_seed:
            runs_by_seed[seed] = run
    columns = _find_distinguishing_keys(list(map(dict, groups)))
    metric_names = select_metrics(collect_metric_names(*(run.history for run in runs)), metrics)
    if UNSCORED_CLIENTS not in metric_names and any(map(_has_unscored_clients, runs)):
        metric_names.append(UNSCORED_CLIENTS)
    rows = [
        _build_row([dict(group).get(key, "") for key in columns], runs_by_seed, metric_names, best)
        for group, runs_by_seed in groups.items()
    ]
    rows.sort(key=lambda row: list(map(_get_sort_key, row.settings)))
    return ComparisonTable([key.removesuffix(".name") for key in columns], metric_names, rows, best)


def select_metrics(logged: set[str], requested: Sequence[str]) -> list[str]:
    """Returns the `requested` metrics or, if there are none, a default choice among `logged`.

    Raises:
        UsageError: If `logged` is not empty and lacks a requested metric.
    """
    for name in requested:
        if logged and name not in logged:
            raise UsageError(f"No run has the metric '{name}'. {suggest_name(name, logged)}")
    if requested:
        return list(requested)
    score = next((score for score in ("accuracy", "loss") if f"eval/{score}" in logged), None)
    if score is None:
        names = (name for name in logged if not name.startswith(MODEL_INDEPENDENT_PREFIXES))
        return sorted(names)[:_MAX_FALLBACK_METRICS]
    defaults = (f"eval/{score}", f"eval/client_worst/{score}", *_EXTRA_DEFAULT_METRICS)
    return [name for name in defaults if name in logged]


def parse_float(text: str) -> float | None:
    """Returns `text` as a float, or `None` if it is not a number."""
    try:
        return float(text)
    except ValueError:
        return None


def _build_row(
    settings: list[str], runs_by_seed: dict[str, ComparedRun], metrics: Sequence[str], best: bool
) -> ComparisonRow:
    histories = {
        seed: run.history for seed, run in runs_by_seed.items() if run.status == "FINISHED"
    }
    selections = {seed: select_round(histories[seed], metrics) for seed in histories if best}
    results = [_get_results(history, selections.get(seed)) for seed, history in histories.items()]
    summaries = [
        _summarize_values([result[name] for result in results if name in result])
        for name in metrics
    ]
    unfinished_count = len(runs_by_seed) - len(histories)
    return ComparisonRow(settings, [*histories.values()], unfinished_count, summaries, selections)


def _unify_paths(runs: Sequence[ComparedRun]) -> list[ComparedRun]:
    """Gives runs whose input files have equal names and content the paths of the latest such run.

    Runs from before and after a project was moved then share a row.
    """

    def get_paths(run: ComparedRun) -> dict[str, str]:
        # `inputs` does not cover the files that a `_target_` reads.
        keys = (key for key in INPUT_PATH_KEYS if f"{key.partition('.')[0]}.name" in run.params)
        paths = {key: run.params.get(key, "") for key in keys}
        return {key: path for key, path in paths.items() if os.path.isabs(path)}

    def get_content_key(run: ComparedRun) -> tuple[str, ...]:
        names = (f"{key}={os.path.basename(path)}" for key, path in get_paths(run).items())
        return run.params[INPUTS_PARAMETER], *names

    latest_paths = {
        get_content_key(run): get_paths(run) for run in runs if INPUTS_PARAMETER in run.params
    }
    return [
        run._replace(params=run.params | latest_paths[get_content_key(run)])
        if INPUTS_PARAMETER in run.params
        else run
        for run in runs
    ]


def _find_distinguishing_keys(groups: Sequence[dict[str, str]]) -> list[str]:
    """Returns the keys whose values differ among `groups`.

    A key that only some options have, always with the same value, is implied by the option. Such
    a key, and `inputs`, is included only if two rows would otherwise look the same.
    """
    keys = sorted(set().union(*groups), key=lambda key: key.removesuffix(".name"))

    def collect_values(key: str) -> set[str | None]:
        prefix, _, suffix = key.rpartition(".")
        selects_option = suffix in ("name", "_target_")
        alternatives = (f"{prefix}.name", f"{prefix}._target_") if selects_option else (key,)
        return {group.get(key) for group in groups if not group.keys().isdisjoint(alternatives)}

    def count_distinct_rows(columns: set[str]) -> int:
        return len({tuple(map(group.get, sorted(columns))) for group in groups})

    columns = {key for key in keys if key != INPUTS_PARAMETER and len(collect_values(key)) > 1}
    for key in sorted(keys, key=lambda key: key == INPUTS_PARAMETER):
        if count_distinct_rows(columns | {key}) > count_distinct_rows(columns):
            columns.add(key)
    return [key for key in keys if key in columns]


def _get_results(history: History, selection: RoundSelection | None) -> dict[str, float]:
    """Returns each metric's value in the selected round or, without `selection`, its last value."""
    last_values = {name: value for step in sorted(history) for name, value in history[step].items()}
    if selection is None:
        return last_values
    selected_values = history.get(selection.round, {})
    # Selection depends on the models of all rounds, so only the last epsilon bounds it.
    return {
        name: value if name == EPSILON else selected_values.get(name, np.nan)
        for name, value in last_values.items()
    }


def _has_unscored_clients(run: ComparedRun) -> bool:
    last_metrics = run.history[max(run.history)] if run.history else {}
    return run.status == "FINISHED" and last_metrics.get(UNSCORED_CLIENTS, 0) > 0


def _summarize_values(values: Sequence[float]) -> MetricSummary:
    with np.errstate(invalid="ignore"):
        deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return MetricSummary(float(np.mean(values)) if values else None, deviation)


def _get_sort_key(value: str) -> tuple[Any, ...]:
    """Orders numbers by value, before other text in natural order."""
    number = parse_float(value)
    return (1, get_natural_sort_key(value)) if number is None else (0, number)
