"""Selects the one round from which `--best` takes a run's metrics."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fedexp.experiment.storage.results import (
    MODEL_INDEPENDENT_PREFIXES,
    UNSCORED_CLIENTS,
    is_lower_better,
)
from fedexp.experiment.storage.run_directory import History, collect_metric_names

_NON_CRITERION_PREFIXES = ("privacy/", "attack/", "aggregator/", *MODEL_INDEPENDENT_PREFIXES)
_FALLBACK_CRITERIA = ("eval/accuracy", "eval/loss")


class RoundSelection(NamedTuple):
    """A round, and the metric that selected it.

    If the run has no usable criterion, `metric` is `None` and `round` is the last round.
    """

    round: int
    metric: str | None

    @property
    def criterion(self) -> str:
        if self.metric is None:
            return "last round"
        return f"{'min' if is_lower_better(self.metric) else 'max'} {self.metric}"


def list_criteria(metrics: Sequence[str]) -> list[str]:
    """Returns the metrics that may select a round for a table of `metrics`, preferred first."""
    criteria = [name for name in metrics if not name.startswith(_NON_CRITERION_PREFIXES)]
    criteria += _FALLBACK_CRITERIA
    validation_criteria = [
        f"validation/{name.partition('/')[2]}"
        for name in criteria
        if name.startswith(("eval/", "train/", "validation/"))
    ]
    return list(dict.fromkeys([*validation_criteria, *criteria]))


def select_round(history: History, metrics: Sequence[str]) -> RoundSelection:
    """Returns the earliest round with the best value of the first criterion in `history`.

    A round is eligible only if it has a value for each of `metrics` that the run logged.
    """
    logged_names = collect_metric_names(history)
    criterion = next((name for name in list_criteria(metrics) if name in logged_names), None)
    last_round = max(history, default=0)
    if criterion is None:
        return RoundSelection(last_round, None)
    required_names = {criterion, *logged_names.intersection(metrics)}
    # Scores over different sets of clients are not comparable.
    unscored_count = history[last_round].get(UNSCORED_CLIENTS)
    scores = {
        round_: values[criterion]
        for round_, values in sorted(history.items())
        if round_ > 0  # step 0 scores the untrained model
        and required_names <= values.keys()
        and not math.isnan(values[criterion])
        and values.get(UNSCORED_CLIENTS) == unscored_count
    }
    if not scores:
        return RoundSelection(last_round, None)
    select_best = min if is_lower_better(criterion) else max
    return RoundSelection(select_best(scores, key=scores.__getitem__), criterion)
