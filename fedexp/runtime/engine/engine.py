"""The engine, which compiles a program once and runs its stages in order."""

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import tensorflow as tf

from fedexp.backends.tensorflow.tensor_conversion import translate_errors
from fedexp.compiler.stages import StagePlan, Step, compile_program
from fedexp.core.backend import require_tensorflow
from fedexp.core.client_store import BatchPlanner, ClientStore, allocate_aligned
from fedexp.core.ir.local_evaluation import evaluate_operation
from fedexp.core.ir.program import OperationKind, Program
from fedexp.core.tracing.computation import Computation
from fedexp.core.types.definitions import flatten_type
from fedexp.core.types.values import Leaves, count_clients, flatten_value, unflatten_value
from fedexp.runtime.async_executor import EngineExecutor
from fedexp.runtime.engine.codegen.batch_gathering import ClientBatches
from fedexp.runtime.engine.codegen.transfer_size import count_transfer_bytes
from fedexp.runtime.engine.execution.bound_stores import BoundStores
from fedexp.runtime.engine.execution.client_columns import convert_argument, convert_result
from fedexp.runtime.engine.execution.server_calls import call_on_server
from fedexp.runtime.engine.execution.stage_runner import LeafValues, StageRunner
from fedexp.runtime.engine.execution.worker_pool import WorkerPool
from fedexp.runtime.engine.planning.lowering import Lowering
from fedexp.runtime.outcome import Allocate, Outcome
from fedexp.runtime.protocol import Executor
from fedexp.runtime.topology import Hierarchy, Traffic, build_hierarchy, get_height


class Engine:
    """Runs computations with TensorFlow, on a pool of threads.

    Results are bitwise identical for any number of workers.

    Args:
        stores: The client stores that computations may read.
        workers: The number of threads, which is capped at the usable cores. The default is one
            per core, except that a low-cost stage runs on the calling thread.
        lowering: "graph", "xla" or "vectorized", for each stage that allows it; other stages use
            "graph". With "auto" it is selected from the program and the clients' sizes.
        fanout: If set, clients report to a tree of aggregators with at most this many children.
        default_num_clients: The number of clients if no argument has a value for each client.
        devices: If set, one worker runs on each of these logical devices.
    """

    def __init__(
        self,
        *,
        stores: Sequence[ClientStore] = (),
        workers: int | None = None,
        lowering: str = "auto",
        fanout: int | None = None,
        default_num_clients: int = 0,
        devices: Sequence[str] = (),
    ) -> None:
        require_tensorflow("The TensorFlow engine")
        build_hierarchy(0, fanout)  # validates `fanout`
        self._pool = WorkerPool(workers, devices)
        self._stores = BoundStores(stores)
        self._lowering = None if lowering == "auto" else Lowering(lowering)
        self._fanout, self._default_num_clients = fanout, default_num_clients
        self._compiled: WeakKeyDictionary[Program, tuple[StagePlan, list[StageRunner]]] = (
            WeakKeyDictionary()
        )

    def invoke(self, computation: Computation, argument: Any) -> Any:
        """Returns the result of `computation` for `argument`."""
        return self.run(computation, argument).value

    def executor(self, num_clients: int) -> Executor:
        """Returns an asynchronous executor that runs each call on this engine.

        Args:
            num_clients: The number of clients of every client-placed value.
        """
        run_computation = partial(self._run_computation, client_count=num_clients)
        return EngineExecutor(run_computation, num_clients)

    def run(
        self, computation: Computation, argument: Any = None, allocate: Allocate | None = None
    ) -> Outcome:
        """Runs `computation`, and returns its result, its traffic and each stage's lowering.

        Args:
            computation: The computation to run.
            argument: Its argument, or `None` if it has no parameter.
            allocate: A function from a shape and a dtype to an empty array. If set, client-placed
                results of static shape are returned as `Stacked`, in arrays from this function.
        """
        return self._run_computation(computation, argument, self._default_num_clients, allocate)

    def find_lowering_incompatibility(self, computation: Computation, lowering: str) -> str | None:
        """Returns why no stage of `computation` can use `lowering`, or `None` if one can."""
        _, runners = self._compile_program(computation.program)
        analyses = [runner.analysis for runner in runners if runner.has_client_work]
        analyses = [analysis for analysis in analyses if analysis.reads] or analyses
        reasons = [analysis.incompatibilities[Lowering(lowering)] for analysis in analyses]
        return reasons[0] if reasons and all(reasons) else None

    def close(self) -> None:
        """Shuts down the worker threads."""
        self._pool.close()

    def _run_computation(
        self,
        computation: Computation,
        argument: Any,
        client_count: int,
        allocate: Allocate | None = None,
    ) -> Outcome:
        """`client_count` applies unless `argument` has a value for each client."""
        plan, runners = self._compile_program(computation.program)
        signature, traffic, lowerings = computation.type_signature, Traffic(), []
        values: LeafValues = {}
        if parameter := signature.parameter:
            client_count = count_clients(argument, parameter, client_count)
            members = flatten_value(argument, parameter), flatten_type(parameter), plan.parameters
            for value, type_, leaves in zip(*members, strict=True):
                values.update(zip(leaves, convert_argument(value, type_), strict=True))
        tree, keep_stacked = build_hierarchy(client_count, self._fanout), allocate is not None
        allocate = allocate or allocate_aligned
        with translate_errors():
            for runner in runners:
                for step in runner.stage.prepare:
                    results = self._run_server_step(step, values)
                    values.update(zip(step.results, results, strict=True))
                byte_count = count_transfer_bytes(values[leaf] for leaf in runner.stage.broadcast)
                _record_broadcast(tree, int(byte_count), traffic)
                if runner.has_client_work:
                    lowerings.append(
                        runner.run_cohort(values, client_count, tree, self._pool, traffic, allocate)
                    )
            outputs = (
                convert_result(values, leaves, type_, client_count, keep_stacked)
                for leaves, type_ in zip(plan.results, flatten_type(signature.result), strict=True)
            )
            result = unflatten_value(outputs, signature.result)
        return Outcome(result, traffic, tuple(map(str, lowerings)))

    def _compile_program(self, program: Program) -> tuple[StagePlan, list[StageRunner]]:
        if program not in self._compiled:
            plan = compile_program(program)
            self._compiled[program] = plan, self._create_runners(program, plan)
        return self._compiled[program]

    def _create_runners(self, program: Program, plan: StagePlan) -> list[StageRunner]:
        return [StageRunner(stage, self._stores, self._lowering) for stage in plan.stages]

    def _run_server_step(self, step: Step, values: LeafValues) -> Leaves:
        op, operands = step.op, [[values[leaf] for leaf in leaves] for leaves in step.operands]
        if op.kind is OperationKind.CALL:
            return call_on_server(op.functions[0], [values[leaf] for leaf in step.inputs])
        if op.kind is not OperationKind.READ_BATCHES:
            return evaluate_operation(op, operands)
        operand_columns = (tf.reshape(operand[0], [1]).numpy() for operand in operands)
        planner = BatchPlanner(self._stores.get_store(op), op.attributes, *operand_columns)
        columns, schedule = self._stores.get_columns(op), planner.build_schedule()
        return [ClientBatches.from_schedule(op, columns, schedule, 0).to_handle()]


def _record_broadcast(node: Hierarchy, byte_count: int, traffic: Traffic) -> None:
    """Adds `byte_count` to `traffic` for every link below `node`."""
    traffic.add_bytes(get_height(node), down=byte_count * len(node))
    for child in node if isinstance(node, list) else ():
        _record_broadcast(child, byte_count, traffic)
