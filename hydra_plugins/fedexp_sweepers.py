"""The Hydra sweepers of fedexp.

Hydra finds plugins only in this package, and every Hydra program imports it. The module therefore
imports fedexp only when a sweep starts.
"""

from typing import Any

from hydra.plugins.sweeper import Sweeper


class Grid(Sweeper):
    """`hydra/sweeper=grid`: runs each combination of the listed values."""

    def __init__(self, params: Any = None, **settings: Any) -> None:
        self.params, self.settings = params, settings

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.hydra_context, self.config = hydra_context, config

    def sweep(self, arguments: list[str]) -> None:
        from fedexp.experiment.sweeps.sweep import Sweep

        self.run_sweep(Sweep(self.hydra_context, self.config, self.params, arguments))

    def run_sweep(self, sweep: Any) -> None:
        from fedexp.experiment.sweeps.grid import run_grid

        run_grid(sweep, **self.settings)


class Search(Grid):
    """`hydra/sweeper=optuna`: samples the values. `settings` are the arguments of `run_search`."""

    def run_sweep(self, sweep: Any) -> None:
        from fedexp.experiment.sweeps.search import run_search

        run_search(sweep, **self.settings)
