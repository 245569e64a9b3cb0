"""Labels on operations, which mark protected aggregations and the messages that are sent."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from enum import StrEnum, auto

from fedexp.core.ir.program import AGGREGATION_KINDS, Operation, OperationKind


class Label(StrEnum):
    PRIVATE = auto()  # an aggregation of bounded values, to which noise is added
    ROBUST = auto()  # an aggregation that bounds the influence of any one client
    DIAGNOSTIC = auto()  # an aggregation that may only be logged, regardless of its other labels
    UNSENT = auto()  # an aggregation or a broadcast for the simulation only; it counts as 0 bytes
    RECEIVED = auto()  # a map that the server applies to each client's message
    ADDRESSED = auto()  # a map by which the server computes a separate message for each client


_MAP_LABELS = frozenset({Label.RECEIVED, Label.ADDRESSED})
_active_labels: ContextVar[tuple[Label, ...]] = ContextVar("labels", default=())


@contextmanager
def apply_labels(*labels: Label) -> Iterator[None]:
    """Adds `labels` to the operations traced in the `with` block, if they apply to their kind."""
    token = _active_labels.set((*_active_labels.get(), *labels))
    try:
        yield
    finally:
        _active_labels.reset(token)


def has_label(op: Operation, label: Label) -> bool:
    return label in op.attributes.get("labels", ())


def add_active_labels(op: Operation) -> Operation:
    def is_applicable(label: Label) -> bool:
        if label in _MAP_LABELS:
            return op.kind is OperationKind.CALL
        return op.kind in AGGREGATION_KINDS or (
            op.kind is OperationKind.BROADCAST and label is Label.UNSENT
        )

    added = [str(label) for label in _active_labels.get() if is_applicable(label)]
    labels = list(dict.fromkeys([*op.attributes.get("labels", ()), *added]))
    return replace(op, attributes={**op.attributes, "labels": labels}) if added else op
