import pytest
from keras import ops
from support import define_federated

import fedexp as fx
from fedexp.compiler.process_summary import summarize_stages
from fedexp.compiler.stages import compile_program


def test_stage_with_value_used_twice_sends_it_once():
    def run_round(state, data):
        copies = fx.federated_broadcast(state), fx.federated_broadcast(state)
        client_values = fx.federated_map(lambda d, a, b: d + a + b, (data, *copies))
        return fx.federated_sum(client_values), fx.federated_max(client_values)

    computation = define_federated("<float32[10]@SERVER,{float32}@CLIENTS>", run_round)
    stage = summarize_stages(computation.program)[0]
    assert (stage.bytes_down, stage.bytes_up, stage.aggregations) == (40, 40, 2)
    traffic = fx.Engine().run(computation, ([0] * 10, [1, 2, 3])).traffic
    assert (traffic.down, traffic.up) == ([120], [120])


@pytest.mark.jax
def test_compile_program_schedules_client_step_in_first_stage_that_needs_it():
    def increment_value(x):
        return x + 1

    def broadcast_value(x):
        return ops.broadcast_to(x, [1000])

    def run_round(data):
        incremented, expanded = (
            fx.federated_map(increment_value, data),
            fx.federated_map(broadcast_value, data),
        )
        total = fx.federated_broadcast(fx.federated_sum(incremented))
        shifted = fx.federated_map(lambda x, t: x + t, (incremented, total))
        scaled = fx.federated_map(lambda x, t: x * t, (expanded, total))
        return fx.federated_sum(shifted), fx.federated_sum(scaled)

    stages = compile_program(define_federated("{int32}@CLIENTS", run_round).program).stages
    assert [step.op.functions[0].name for step in stages[0].work] == ["increment_value"]
    assert [str(leaf.type) for leaf in stages[0].retained] == ["int32"]
    assert "broadcast_value" in [step.op.functions[0].name for step in stages[1].work]
