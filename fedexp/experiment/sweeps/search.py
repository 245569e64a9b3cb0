"""Hyperparameter search with Optuna, scored on validation rows.

The sampler is seeded, and a finished job is never run again. Repeating the command therefore
replays an interrupted search and continues it, without a study on disk.
"""

from dataclasses import dataclass, field
from math import isfinite
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.pruners import MedianPruner, NopPruner
from optuna.trial import TrialState

from fedexp.core.errors import UsageError, suggest_name
from fedexp.experiment.storage.results import is_lower_better
from fedexp.experiment.storage.run_directory import History
from fedexp.experiment.sweeps.jobs import JobOutcome
from fedexp.experiment.sweeps.plan import PlannedJob, plan_jobs
from fedexp.experiment.sweeps.sweep import Sweep

_STARTUP_TRIAL_COUNT = 5


@dataclass
class TrialPruner:
    """The pruning callback of one `trial`. A launcher may pickle it, with a copy of the study."""

    trial: Any
    metric: str
    reported_steps: set[int] = field(default_factory=set)

    def __call__(self, history: History) -> bool:
        self.report_scores(history)
        return bool(self.reported_steps and self.trial.should_prune())

    def report_scores(self, history: History) -> None:
        """Reports `metric` to the trial for each new evaluation in `history`, except step 0."""
        evaluated_steps = {step for step in history if "validation/loss" in history[step]}
        for step in sorted(evaluated_steps - self.reported_steps - {0}):
            if self.metric not in history[step]:
                names = (name for name in history[step] if name.startswith("validation/"))
                raise UsageError(
                    f"hydra.sweeper.metric is {self.metric}, which the run does not log. "
                    f"{suggest_name(self.metric, names)}"
                )
            self.trial.report(history[step][self.metric], step)
            self.reported_steps.add(step)


def run_search(sweep: Sweep, n_trials: int, metric: str, pruning: bool, seed: int) -> None:
    """Searches the swept keys of `sweep` with a tree-structured Parzen estimator.

    Args:
        sweep: The overrides and the launcher.
        n_trials: The total number of trials, including those that an earlier command finished.
        metric: The `validation/` metric to optimise.
        pruning: Whether to stop a trial whose score is worse than the median.
        seed: The seed of Optuna's sampler.

    Raises:
        UsageError: If a setting or the search space is invalid, or there are no validation rows.
    """
    if not metric.startswith("validation/"):
        raise UsageError(
            f"hydra.sweeper.metric is {metric}, but a search must be scored on validation rows, "
            "so that it does not use the test rows. Use a metric such as validation/accuracy."
        )
    space = {
        override.get_key_element(): _to_distribution(override)
        for override in sweep.overrides
        if override.is_sweep_override()
    }
    if not space or "seed" in sweep.swept_keys or not (isinstance(n_trials, int) and n_trials > 0):
        raise UsageError(
            "A search needs hydra.sweeper.n_trials above 0, and a swept key other than the seed, "
            "as in 'client_optimizer.lr=tag(log,interval(0.001,1))'. It has "
            f"n_trials={n_trials}, and sweeps {', '.join(sweep.swept_keys) or 'no key'}."
        )
    combinations = [[*sweep.fixed_overrides, *point] for point in _list_boundary_points(space)]
    boundary_jobs = plan_jobs(combinations, sweep.compose_job_config).jobs
    sweep.check_backends(boundary_jobs)
    if not all(job.config["dataset"].settings.get("validation_fraction") for job in boundary_jobs):
        raise UsageError("A search needs validation rows. Set dataset.validation_fraction=0.1.")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        direction="minimize" if is_lower_better(metric) else "maximize",
        sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=_STARTUP_TRIAL_COUNT),
        pruner=MedianPruner(_STARTUP_TRIAL_COUNT) if pruning else NopPruner(),
    )
    with sweep.open_parent_run(boundary_jobs[0].config, [metric]) as report:
        while (remaining_count := n_trials - len(study.trials)) > 0:
            batch_size = min(remaining_count, sweep.concurrent_job_count)
            pruners = [TrialPruner(study.ask(space), metric) for _ in range(batch_size)]
            jobs = [_plan_trial(sweep, pruner.trial.params) for pruner in pruners]
            for pruner, outcome in zip(pruners, sweep.run_jobs(jobs, pruners), strict=True):
                _finish_trial(study, pruner, outcome)
        if study.get_trials(states=[TrialState.COMPLETE]):
            report.best_job = report.jobs[study.best_trial.number]


def _to_distribution(override: Any) -> Any:
    """Converts Hydra's parsed sweep `override` to an Optuna distribution."""
    if override.is_discrete_sweep():
        return CategoricalDistribution(list(override.sweep_string_iterator()))
    interval = override.value()
    is_integer = isinstance(interval.start, int) and isinstance(interval.end, int)
    distribution_class = IntDistribution if is_integer else FloatDistribution
    try:
        return distribution_class(interval.start, interval.end, log="log" in interval.tags)
    except ValueError as error:
        raise UsageError(f"{override.key_or_group} cannot be searched: {error}") from error


def _list_boundary_points(space: dict[str, Any]) -> list[list[str]]:
    """Returns lists of overrides that together cover each choice and each interval's bounds."""
    values_by_key = {
        key: getattr(distribution, "choices", None) or [distribution.low, distribution.high]
        for key, distribution in space.items()
    }
    return [
        [f"{key}={values[index % len(values)]}" for key, values in values_by_key.items()]
        for index in range(max(map(len, values_by_key.values())))
    ]


def _plan_trial(sweep: Sweep, params: dict[str, Any]) -> PlannedJob:
    sampled_overrides = (
        f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in params.items()
    )
    overrides = [*sweep.fixed_overrides, *sampled_overrides]
    return plan_jobs([overrides], sweep.compose_job_config, allow_unused_keys=True).jobs[0]


def _finish_trial(study: Any, pruner: TrialPruner, outcome: JobOutcome) -> None:
    pruner.report_scores(outcome.history)
    score = outcome.history[max(outcome.history)][pruner.metric] if outcome.history else None
    if outcome.status == "FINISHED" and score is not None and isfinite(score):
        study.tell(pruner.trial, score)
    else:  # the sampler ignores a FAIL state, so it would keep exploring the failing region
        study.tell(pruner.trial, state=TrialState.PRUNED)
