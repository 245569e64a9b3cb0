"""Static summaries of a process: its types, stages and message sizes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from fedexp.compiler.canonical_form_compiler import (
    CanonicalFormCompilationError,
    to_canonical_form,
    zip_client_parameters,
)
from fedexp.compiler.communication import count_bytes, find_stage_messages
from fedexp.compiler.stages import Step, compile_program
from fedexp.core.ir.program import OperationKind, Program
from fedexp.core.tracing.iterative_process import IterativeProcess


class StageSummary(NamedTuple):
    """One stage's step names and per-client byte counts, which are `None` if data-dependent."""

    server: list[str]
    bytes_down: int | None
    clients: list[str]
    bytes_up: int | None
    aggregations: int


def describe_process_types(process: IterativeProcess) -> dict[str, Any]:
    """Returns both signatures, and the canonical form's types or the reason that it has none."""
    info: dict[str, Any] = {
        "initialize": str(process.initialize.type_signature),
        "next": str(process.next.type_signature),
    }
    try:
        form = to_canonical_form(zip_client_parameters(process))
    except (TypeError, ValueError, CanonicalFormCompilationError) as error:
        return info | {"canonical_form": None, "no_canonical_form": str(error)}
    return info | {"canonical_form": {label: str(t) for label, t in form.type_info().items()}}


def summarize_stages(program: Program) -> list[StageSummary]:
    plan = compile_program(program)
    return [
        StageSummary(
            _get_step_names(stage.prepare),
            None
            if any(s.op.kind is OperationKind.SELECT for s in stage.work)
            else count_bytes(messages.down),
            _get_step_names(stage.work),
            count_bytes(messages.up),
            len(stage.aggregations),
        )
        for stage, messages in zip(plan.stages, find_stage_messages(plan), strict=True)
    ]


def _get_step_names(steps: Iterable[Step]) -> list[str]:
    def format_step(step: Step) -> str:
        functions = ", ".join(function.name for function in step.op.functions)
        if step.op.kind is OperationKind.CALL:
            return functions
        return f"{step.op.kind}({functions})" if functions else str(step.op.kind)

    return list(map(format_step, steps))
