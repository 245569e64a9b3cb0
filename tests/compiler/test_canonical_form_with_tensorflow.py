"""The canonical form of processes that need strings, stateful operations or the engine."""

import pytest
import tensorflow as tf
from processes import assert_round_trip_states, build_process, create_empty_output, map_to_ones
from support import (
    FederationHarness,
    assert_same,
    build_dense_model,
    define_federated,
    generate_clients,
)

import fedexp as fx
from fedexp.compiler.canonical_form_compiler import zip_client_parameters


def ignore_federated_argument(state, data):
    return_one = define_federated("<string*,<num_clients=int32>>", lambda _: 1)
    count = fx.federated_sum(fx.federated_map(return_one, (data, fx.federated_broadcast(state))))
    return fx.federated_zip({"num_clients": count}), create_empty_output()


def ignore_local_argument(state, data):
    count = fx.federated_sum(map_to_ones(data, fx.federated_broadcast(state)))
    times = fx.federated_sum(fx.federated_eval(lambda: tf.timestamp(), fx.CLIENTS))
    return fx.federated_zip({"num_clients": count}), times


def share_random_draw(state, _):
    draw = fx.federated_eval(lambda: tf.random.normal(()), fx.SERVER)
    return state, fx.federated_zip((fx.federated_sum(fx.federated_broadcast(draw)), draw))


@pytest.mark.parametrize("body", [ignore_federated_argument, ignore_local_argument])
def test_round_trip_with_unused_argument_preserves_states(body, on_each_runtime):
    parameter = "<<num_clients=int32>@SERVER,{string*}@CLIENTS>"
    original = build_process(body, parameter, {"num_clients": 0})
    rounds = [["a"], [], ["b", "c"]], [["d"], []]
    assert_round_trip_states(original, rounds, [(0,), (3,), (2,)])


def test_to_canonical_form_with_shared_random_draw_raises_value_error():
    candidate = build_process(share_random_draw)
    with pytest.raises(ValueError, match="more than once"):
        fx.to_canonical_form(candidate)


def test_round_trip_of_fed_avg_keeps_xla_lowering():
    federation = FederationHarness(build_dense_model(), generate_clients([5, 9, 3]))
    rebuilt = fx.to_canonical_form(zip_client_parameters(federation.process)).to_process()
    state, ids, round_info = federation.build_arguments(rebuilt.initialize(), [0, 1, 2])
    engine = fx.Engine(stores=[federation.store])
    outcome = engine.run(rebuilt.next, (state, fx.Stacked((ids, round_info.value), 3)))
    assert outcome.lowerings == ("xla",)
    assert_same(outcome.value[:2], federation.train([[0, 1, 2]]), 1e-6)
