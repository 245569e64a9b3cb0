"""Finds the messages to and from a client: broadcasts and aggregands, adjusted by labels."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fedexp.compiler.stages import Leaf, StagePlan, Step
from fedexp.core.ir.labels import Label, has_label
from fedexp.core.types.definitions import STRING, TensorType


class StageMessages(NamedTuple):
    """The leaves that one client receives (`down`) and sends (`up`) in a stage."""

    down: list[Leaf]
    up: list[Leaf]


def find_stage_messages(plan: StagePlan) -> list[StageMessages]:
    received: dict[Leaf, tuple[Leaf, ...]] = {}  # maps a server-side leaf to its source messages
    messages = []
    for stage in plan.stages:
        for step in stage.work:
            if has_label(step.op, Label.RECEIVED) or not received.keys().isdisjoint(step.inputs):
                received |= dict.fromkeys(
                    step.results, _resolve_messages(_get_varying_inputs(step), received)
                )
        down = [leaf for leaf in stage.broadcast if leaf not in stage.unsent]
        down += [x for s in stage.work if has_label(s.op, Label.ADDRESSED) for x in s.results]
        sent = (x for a in stage.aggregations if not has_label(a.op, Label.UNSENT) for x in a.sent)
        messages.append(StageMessages(down, list(_resolve_messages(sent, received))))
    return messages


def compute_byte_corrections(plan: StagePlan) -> tuple[int, int]:
    """Returns the per-client corrections to an executor's download and upload byte counts."""

    def compute_delta(actual: list[Leaf], counted: Iterable[Leaf]) -> int:
        missing, surplus = set(actual) - set(counted), set(counted) - set(actual)
        return (count_bytes(missing) or 0) - (count_bytes(surplus) or 0)

    pairs = list(zip(find_stage_messages(plan), plan.stages, strict=True))
    down = sum(compute_delta(messages.down, stage.broadcast) for messages, stage in pairs)
    return down, sum(compute_delta(messages.up, stage.sent) for messages, stage in pairs)


def count_bytes(leaves: Iterable[Leaf]) -> int | None:
    """Returns the size of the tensors among `leaves`, or `None` if it depends on the data."""
    tensors = [leaf.type for leaf in leaves if isinstance(leaf.type, TensorType)]
    if any(tensor.size is None or tensor.dtype == STRING for tensor in tensors):
        return None
    return sum((tensor.size or 0) * tensor.dtype.itemsize for tensor in tensors)


def _get_varying_inputs(step: Step) -> list[Leaf]:
    return [leaf for leaf in step.inputs if leaf.varies]


def _resolve_messages(
    leaves: Iterable[Leaf], received: Mapping[Leaf, tuple[Leaf, ...]]
) -> tuple[Leaf, ...]:
    return tuple(dict.fromkeys(x for leaf in leaves for x in received.get(leaf, [leaf])))
