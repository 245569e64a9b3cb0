"""What a run reports: metric names, progress callbacks, and the final result."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `fedexp --help` imports this module, and must not load the option registry
    from fedexp.experiment.config.resolved_config import Config

Metrics = dict[str, float]

EPSILON = "privacy/epsilon"
UNSCORED_CLIENTS = "clients/unscored"
MODEL_INDEPENDENT_PREFIXES = ("baseline/", "bytes/", "clients/", "time/")
_LOWER_IS_BETTER_PATTERN = re.compile(
    "loss|error|mae|mse|mape|msle|entropy|false|hinge|diverg|kld|poisson|cosh|huber|inertia"
)


def is_lower_better(metric_name: str) -> bool:
    """Whether `metric_name` denotes a loss or an error, which is minimised."""
    return bool(_LOWER_IS_BETTER_PATTERN.search(metric_name))


class RunFailedError(RuntimeError):
    """The run started, and could not finish."""


@dataclass(frozen=True)
class RunResult:
    """The return value of `fedexp.run`.

    Attributes:
        run_id: The id of the run in MLflow.
        folder: The run directory, which holds the model and the other output files.
        history: The metrics of each step. Step 0 is the evaluation before training.
        seconds: The wall-clock duration of the run.
        privacy: The unit, delta, accountant and other terms of `privacy/epsilon`. It is empty
            unless the run is differentially private.
        status: FINISHED, or PRUNED if a search stopped the run early.
    """

    run_id: str
    folder: Path
    history: dict[int, Metrics]
    seconds: float
    privacy: dict[str, str]
    status: str = "FINISHED"

    @property
    def metrics(self) -> Metrics:
        """The last logged value of each metric."""
        return {name: value for step in self.history.values() for name, value in step.items()}


class RunObserver:
    """Callbacks for the progress of a run. The base class ignores every event."""

    def report_start(self, config: "Config", summary: str) -> None:
        """Called before the first round, with a one-line `summary` of the experiment."""

    def report_round(self, round_: int, metrics: Metrics) -> None:
        """Called after each round, with its training `metrics`."""

    def report_evaluation(self, round_: int, metrics: Metrics) -> None:
        """Called after each evaluation, with its `metrics`."""

    def should_prune(self, history: dict[int, Metrics]) -> bool:
        """Whether to stop the run early, given its `history` up to the latest evaluation."""
        return False

    def report_warning(self, message: str) -> None:
        """Called with a `message` for the user that does not stop the run."""
