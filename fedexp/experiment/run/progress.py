"""Shows a run's progress on standard error."""

from typing import Self

from rich import progress
from rich.console import Console

from fedexp.experiment.config.resolved_config import Config
from fedexp.experiment.storage.results import Metrics, RunObserver


class ProgressObserver(RunObserver):
    """Shows a progress bar on a terminal and, unless `is_brief`, a line for each evaluation."""

    def __init__(self, is_brief: bool = False) -> None:
        self._is_brief = is_brief
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("left  {task.fields[latest]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )
        self._round_width = 0

    def __enter__(self) -> Self:
        if not self._is_brief:
            self._console.print("Starting the backend and reading the data", style="dim")
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def report_start(self, config: Config, summary: str) -> None:
        if not self._is_brief:
            self._console.print(f"{config.name}: {summary}", style="bold")
        self._round_width = len(str(config.rounds))
        self._task_id = self._bar.add_task("round", total=config.rounds, latest="")
        self._bar.start()

    def report_round(self, round_: int, metrics: Metrics) -> None:
        self._bar.update(self._task_id, completed=round_, latest=_format_metrics(metrics, "train/"))

    def report_evaluation(self, round_: int, metrics: Metrics) -> None:
        if not self._is_brief:
            self._console.print(
                f"round {round_:{self._round_width}}  {_format_metrics(metrics, 'eval/')}"
            )

    def report_warning(self, message: str) -> None:
        self._console.print(message, style="yellow")


def _format_metrics(metrics: Metrics, prefix: str) -> str:
    names = (f"{prefix}loss", f"{prefix}accuracy")
    return "  ".join(f"{name} {metrics[name]:.4f}" for name in names if name in metrics)
