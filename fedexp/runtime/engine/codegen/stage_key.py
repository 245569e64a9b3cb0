"""The key under which a stage's compiled functions are cached."""

from collections.abc import Hashable, Iterable

from fedexp.compiler.stages import Leaf, Stage
from fedexp.core.ir.program import Operation


def compute_stage_key(stage: Stage) -> Hashable:
    """Returns a key that is equal for stages with the same operations and data flow.

    It does not depend on which stores they read.
    """
    leaf_indices: dict[Leaf, int] = {}

    def describe_leaves(*groups: Iterable[Leaf]) -> Hashable:
        return tuple(
            tuple((leaf_indices.setdefault(x, len(leaf_indices)), x.type, x.varies) for x in group)
            for group in groups
        )

    steps = [
        (_describe_operation(step.op), describe_leaves(*step.operands, step.results))
        for step in stage.work
    ]
    aggregations = [
        (_describe_operation(a.op), describe_leaves(a.sent, a.fixed)) for a in stage.aggregations
    ]
    return *steps, *aggregations, describe_leaves(stage.retained)


def _describe_operation(op: Operation) -> Hashable:
    attributes = {name: value for name, value in op.attributes.items() if name != "store"}
    return (
        op.kind,
        tuple(function.cache_key for function in op.functions),
        repr(attributes),
        *(var.type for var in (*op.operands, op.result)),
    )
