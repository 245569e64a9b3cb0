"""Interprets programs, so that its child sees only values, local computations and intrinsics."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from fedexp.core.intrinsics.signatures import INTRINSICS
from fedexp.core.ir.program import AGGREGATION_KINDS, Operation, OperationKind, Program
from fedexp.core.tracing.computation import (
    Computation,
    FederatedComputation,
    LocalComputation,
    trace_federated_computation,
)
from fedexp.core.tracing.tracer import Value, replay_operation
from fedexp.core.types.definitions import (
    CLIENTS,
    SERVER,
    FederatedType,
    FunctionType,
    StructType,
    Type,
    get_member_type,
    get_placement,
    varies_by_client,
)
from fedexp.core.types.values import from_host_leaves
from fedexp.runtime.protocol import BaseExecutor, ExecutorValue


class ResolvingExecutor:
    """Interprets calls of federated computations, and delegates everything else to `child`."""

    def __init__(self, child: BaseExecutor) -> None:
        self.child = child
        self.create_value, self.create_struct = child.create_value, child.create_struct
        self.create_selection, self.close = child.create_selection, child.close

    async def create_call(
        self, function: ExecutorValue, argument: ExecutorValue | None = None
    ) -> ExecutorValue:
        if not isinstance(getattr(function, "content", None), FederatedComputation):
            return await self.child.create_call(function, argument)
        self.child.check_call(function, argument)
        program: Program = function.content.program
        arguments = await self._flatten_struct(argument) if argument else []
        values = {
            var: await self._convert_to_declared_type(value, var.type)
            for var, value in zip(program.parameters, arguments, strict=True)
        }
        for op in program.operations:
            values[op.result] = await self._run_operation(op, [values[var] for var in op.operands])
        return await self._unflatten_struct(
            program.type.result, (values[var] for var in program.results)
        )

    async def _run_operation(self, op: Operation, operands: list[ExecutorValue]) -> ExecutorValue:
        functions = [await self.create_value(LocalComputation(f)) for f in op.functions]
        result, placement = op.result.type, get_placement(op.result.type)
        suffix = f"at_{placement.uri}" if placement else ""
        match op.kind:
            case OperationKind.PLACE:
                return await self._call_intrinsic(f"federated_value_{suffix}", operands, result)
            case OperationKind.SELECT:
                uri = "federated_secure_select" if op.attributes["secure"] else "federated_select"
                return await self._call_intrinsic(uri, operands + functions, result)
            case kind if kind is OperationKind.BROADCAST or kind in AGGREGATION_KINDS:
                return await self._call_intrinsic(f"federated_{kind}", operands + functions, result)
            case _ if placement is None:
                return await self._run_unplaced(op, operands, functions)
            case OperationKind.STRUCT:
                members = [await self.create_struct(operands)]
                return await self._call_intrinsic(f"federated_zip_{suffix}", members, result)
            case OperationKind.CALL if not operands:
                return await self._call_intrinsic(f"federated_eval_{suffix}", functions, result)
        # Any other placed operation is mapped over the members as an unplaced operation.
        argument = operands[0]
        if len(operands) > 1:
            zipped = FederatedType(StructType([var.member for var in op.operands]), placement)
            members = [await self.create_struct(operands)]
            argument = await self._call_intrinsic(f"federated_zip_{suffix}", members, zipped)
        uri = (
            "map"
            if varies_by_client(result)
            else "apply"
            if placement is SERVER
            else "map_all_equal"
        )
        function = await self.create_value(
            _to_member_computation(op, get_member_type(argument.type_signature))
        )
        return await self._call_intrinsic(f"federated_{uri}", [function, argument], result)

    async def _run_unplaced(
        self, op: Operation, operands: list[ExecutorValue], functions: list[ExecutorValue]
    ) -> ExecutorValue:
        result = op.result.type
        match op.kind:
            case OperationKind.CONSTANT:
                return await self.create_value(
                    from_host_leaves(op.attributes["leaves"], result), result
                )
            case OperationKind.STRUCT:
                return await self.create_struct(operands)
            case OperationKind.MEMBER:
                return await self.create_selection(operands[0], op.attributes["index"])
            case OperationKind.CALL:
                return await self.create_call(functions[0], *operands)
            case OperationKind.SEQUENCE_REDUCE:
                arguments = [*operands[:2], *functions, await self.create_struct(operands[2:])]
                return await self._call_intrinsic(
                    f"{op.kind}_in_context", arguments, result, **op.attributes
                )
        return await self._call_intrinsic(op.kind, functions + operands, result, **op.attributes)

    async def _call_intrinsic(
        self, uri: str, operands: Sequence[ExecutorValue], result: Type, **attributes: Any
    ) -> ExecutorValue:
        argument = operands[0] if len(operands) == 1 else await self.create_struct(operands)
        parameter = argument.type_signature
        if uri != "federated_map_all_equal":
            parameter = _to_varying_type(parameter)
        intrinsic = INTRINSICS[uri].bind_type(FunctionType(parameter, result), **attributes)
        return await self.child.create_call(await self.create_value(intrinsic), argument)

    async def _flatten_struct(self, value: ExecutorValue) -> list[ExecutorValue]:
        if not isinstance(struct := value.type_signature, StructType):
            return [value]
        members = [await self.create_selection(value, index) for index in range(len(struct))]
        return [part for member in members for part in await self._flatten_struct(member)]

    async def _unflatten_struct(
        self, type_: Type, values: Iterator[ExecutorValue]
    ) -> ExecutorValue:
        if not isinstance(type_, StructType):
            return await self._convert_to_declared_type(next(values), type_)
        struct = await self.create_struct(
            [await self._unflatten_struct(member, values) for member in type_]
        )
        return replace(struct, type_signature=type_)

    async def _convert_to_declared_type(
        self, value: ExecutorValue, declared: Type
    ) -> ExecutorValue:
        """Converts `value` to the `declared` type, copying an all-equal value to each client."""
        if value.type_signature is declared:
            return value
        if varies_by_client(declared) and not varies_by_client(value.type_signature):
            identity = await self.create_value(
                trace_federated_computation("identity", lambda x: x, declared.member)
            )
            return await self._call_intrinsic("federated_map", [identity, value], declared)
        return await self.create_value(await value.compute(), declared)


def _to_varying_type(type_: Type) -> Type:
    """Replaces `T@CLIENTS` in `type_` with `{T}@CLIENTS`, as intrinsic signatures require."""
    if isinstance(type_, StructType):
        return type_.with_members(map(_to_varying_type, type_))
    return (
        FederatedType(get_member_type(type_), CLIENTS) if get_placement(type_) is CLIENTS else type_
    )


def _to_member_computation(op: Operation, parameter: Type) -> Computation:
    def replay_unplaced(argument: Value) -> Value:
        return replay_operation(
            op, list(argument) if len(op.operands) > 1 else [argument], op.result.member
        )

    return trace_federated_computation(op.kind, replay_unplaced, parameter)
