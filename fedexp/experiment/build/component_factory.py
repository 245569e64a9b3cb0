"""Builds the groups of a config on demand, and records which of them were built."""

from collections.abc import Callable, Sequence
from typing import Any

from fedexp.core.errors import UsageError
from fedexp.core.tracing.computation import Computation
from fedexp.core.types.values import Array
from fedexp.data.preprocessing.transform_config import TransformStep
from fedexp.data.store import Store
from fedexp.experiment.config.resolved_config import Config, to_providers
from fedexp.learning.optimizers import Optimizer
from fedexp.learning.schedules import apply_schedule


class ComponentFactory:
    """Builds the groups of `config`.

    Attributes:
        initial_weights: If set, the values of all weights of the group `model`.
        built_groups: The name of each group built so far.
    """

    def __init__(self, config: Config, initial_weights: Sequence[Array] | None = None) -> None:
        self.config, self.initial_weights = config, initial_weights
        self.built_groups: set[str] = set()

    def build_component(
        self, group: str, expected_type: Any, **providers: Callable[[], Any]
    ) -> Any:
        """Calls the target of `group` with its settings.

        Args:
            group: A config group, such as "aggregator".
            expected_type: The class of the result, or a tuple of classes.
            providers: A function for each optional argument besides `seed`. It is called only if
                the target has a parameter of that name.

        Raises:
            UsageError: If the result is not an instance of `expected_type`.
        """
        self.built_groups.add(group)
        component = self.config[group]
        instance = component.build(seed=lambda: self.config.seed, **providers)
        if not isinstance(instance, expected_type):
            main_type = expected_type[0] if isinstance(expected_type, tuple) else expected_type
            raise UsageError(
                f"{component.target} must return a {main_type.__name__}, but it returned "
                f"{instance!r}."
            )
        return instance

    def build_optimizer(self, group: str) -> Optimizer:
        """Builds the optimizer of `group`, with its learning-rate schedule."""
        optimizer = self.build_component(group, Optimizer)
        return apply_schedule(optimizer, self.config.rounds, **self.config[group].runner_settings)

    def build_reader(
        self,
        store: Store,
        steps: Sequence[TransformStep],
        *,
        training: bool,
        is_partial: bool = False,
    ) -> Computation:
        """Builds the group `composition`: the computation that reads a client's rows in `store`.

        Args:
            store: The rows to read.
            steps: The fitted transforms.
            training: False for held-out rows.
            is_partial: Whether a straggler reads only a share of its batches.
        """
        providers = to_providers(
            {"store": store, "training": training, "steps": steps, "is_partial": is_partial}
        )
        reader: Computation = self.build_component("composition", Computation, **providers)
        return reader
