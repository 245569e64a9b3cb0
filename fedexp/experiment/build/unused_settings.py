"""Rejects settings that the run would ignore, where only the built process shows that."""

from collections.abc import Collection
from typing import Protocol, runtime_checkable

from fedexp.core.errors import UsageError
from fedexp.core.tracing.computation import Computation
from fedexp.core.tracing.iterative_process import IterativeProcess
from fedexp.core.types.definitions import StructType, get_member_type
from fedexp.experiment.config.resolved_config import Config


@runtime_checkable
class _SupportsLowerings(Protocol):
    def find_lowering_incompatibility(self, computation: Computation, lowering: str) -> str | None:
        """Returns the reason why `lowering` cannot run `computation`, if there is one."""


def check_unused_settings(
    config: Config, used_groups: Collection[str], process: IterativeProcess
) -> None:
    """Raises `UsageError` if `config` sets a key that has no effect on `process`."""
    process_name, has_model = config["process"].label, "model" in used_groups
    for group, component in config.components.items():
        if group not in used_groups and not component.is_default:
            raise UsageError(f"{group} is set, but {process_name} would not use it.")
    interval, *other_settings = config.evaluation.values()
    if not has_model and (interval > 1 or any(other_settings)):
        raise UsageError(f"evaluation is set, but {process_name} has no model to evaluate.")
    if not has_model and config.precision != "float32":
        raise UsageError(f"precision is set, but {process_name} has no model.")
    if config.precision == "tf32" and not config["executor"].accepts_argument("precision"):
        raise UsageError(f"precision=tf32 needs executor=jax, not {config['executor'].label}.")
    aggregators = config["aggregator"].walk_components()
    encoders = [aggregator.label for aggregator in aggregators if aggregator.traits.encodes_updates]
    if len(encoders) > 1:
        raise UsageError(
            f"{encoders[1]} would only see what the server has decoded from {encoders[0]}."
        )
    state_type = get_member_type(process.state_type)
    if has_model and not (isinstance(state_type, StructType) and "weights" in state_type.names):
        raise UsageError(f"{process_name} takes a model, so its state needs a member 'weights'.")


def check_lowering(config: Config, runtime: object, process: IterativeProcess) -> None:
    """Raises `UsageError` if `executor.lowering` forces a lowering that cannot run `process`."""
    lowering = config["executor"].settings.get("lowering", "auto")
    if lowering == "auto" or not isinstance(runtime, _SupportsLowerings):
        return
    if reason := runtime.find_lowering_incompatibility(process.next, lowering):
        raise UsageError(f"executor.lowering={lowering} cannot run this process: {reason}.")
