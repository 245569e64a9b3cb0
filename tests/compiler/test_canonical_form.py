from dataclasses import replace

import pytest
from keras import ops
from processes import (
    PAIR,
    assert_round_trip_states,
    build_process,
    create_empty_output,
    map_to_ones,
)
from support import define_federated, define_local

import fedexp as fx
from fedexp.analytics.examples import canonical_sum, temperature
from fedexp.compiler.process_summary import describe_process_types

pytestmark = pytest.mark.jax

SUM_TYPES = """
initialize ( -> <int32,int32>)
s1 <int32,int32>@SERVER
c1 {int32}@CLIENTS
prepare (<int32,int32> -> <<int32,int32>>)
s2 <<int32,int32>>@SERVER
c2 <<int32,int32>>@CLIENTS
c3 {<int32,<<int32,int32>>>}@CLIENTS
work (<int32,<<int32,int32>>> -> <<<int32>,<int32>>,<>>)
c4 {<<<int32>,<int32>>,<>>}@CLIENTS
c5 {<<int32>,<int32>>}@CLIENTS
c6 {<int32>}@CLIENTS
c7 {<int32>}@CLIENTS
c8 {<>}@CLIENTS
zero ( -> <int32>)
accumulate (<<int32>,<int32>> -> <int32>)
merge (<<int32>,<int32>> -> <int32>)
report (<int32> -> <int32>)
s3 <int32>@SERVER
bitwidth ( -> <int32>)
s4 <int32>@SERVER
s5 <<int32>,<int32>>@SERVER
s6 <<int32,int32>,<<int32>,<int32>>>@SERVER
update (<<int32,int32>,<<int32>,<int32>>> -> <<int32,int32>,<>>)
s7 <<int32,int32>,<>>@SERVER
s8 <int32,int32>@SERVER
s9 <>@SERVER
"""


def sum_securely(values):
    return fx.federated_secure_sum_bitwidth(values, 8)


def count_clients(*inputs):
    return fx.federated_zip(
        (fx.federated_sum(map_to_ones(*inputs)), sum_securely(map_to_ones(*inputs)))
    )


def update_state(state, sums):
    return tuple(fx.federated_map(lambda _, sums: (sums, ()), (state, sums)))


def run_nested_broadcasts(state, data):
    inner = define_federated("<int32,int32>@SERVER", lambda s: (fx.federated_broadcast(s), s))
    return count_clients(data, fx.federated_broadcast(inner(state)[1])), create_empty_output()


def sum_inputs(state, data):
    work = fx.federated_map(lambda d, s: (d + s[0], d), (data, fx.federated_broadcast(state)))
    sums = fx.federated_sum(work[0]), sum_securely(work[1])
    return fx.federated_zip(sums), create_empty_output()


def run_two_rounds(state, data):
    return sum_inputs(sum_inputs(state, data)[0], data)


def test_type_info_of_sum_example_has_26_types_in_order():
    expected = [line.split(" ", 1) for line in SUM_TYPES.strip().splitlines()]
    actual = describe_process_types(canonical_sum())["canonical_form"]
    assert list(actual.items()) == [(f"{label}_type", notation) for label, notation in expected]
    assert len(actual) == 26


EXPECTED_COUNTS, SCALAR_STATE = [(0, 0), (3, 3), (2, 2)], "<int32@SERVER,{int32}@CLIENTS>"
ROUND_DATA = [1, 2, 3], [4, 5]
VARIANTS = {
    "sum example": (canonical_sum, ROUND_DATA, EXPECTED_COUNTS),
    "no prepare": (
        lambda: build_process(
            lambda s, d: update_state(s, count_clients(d, fx.federated_broadcast(s)))
        ),
        ROUND_DATA,
        EXPECTED_COUNTS,
    ),
    "no broadcast or client output": (
        lambda: build_process(lambda s, d: update_state(s, count_clients(d))),
        ROUND_DATA,
        EXPECTED_COUNTS,
    ),
    "no update": (
        lambda: build_process(
            lambda s, d: (count_clients(d, fx.federated_broadcast(s)), create_empty_output())
        ),
        ROUND_DATA,
        EXPECTED_COUNTS,
    ),
    "minimal": (
        lambda: fx.IterativeProcess(
            fx.federated_computation(lambda: fx.federated_eval(lambda: (0, 0), fx.SERVER)),
            define_federated(PAIR, lambda _, d: (count_clients(d), create_empty_output())),
        ),
        ROUND_DATA,
        EXPECTED_COUNTS,
    ),
    "nested broadcasts": (
        lambda: build_process(run_nested_broadcasts),
        ROUND_DATA,
        EXPECTED_COUNTS,
    ),
    "no aggregate": (
        lambda: build_process(
            lambda _, d: (sum_securely(map_to_ones(d)), create_empty_output()), SCALAR_STATE, 0
        ),
        ROUND_DATA,
        [0, 3, 2],
    ),
    "no secure sum": (
        lambda: build_process(
            lambda _, d: (fx.federated_sum(map_to_ones(d)), create_empty_output()), SCALAR_STATE, 0
        ),
        ROUND_DATA,
        [0, 3, 2],
    ),
    "uses its inputs": (lambda: build_process(sum_inputs), ROUND_DATA, [(0, 0), (6, 6), (21, 9)]),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_round_trip_through_canonical_form_preserves_states(name, on_each_runtime):
    create_process, rounds, expected = VARIANTS[name]
    assert_round_trip_states(create_process(), rounds, expected)


def test_round_trip_without_server_state_preserves_results(on_each_runtime):
    stateless = build_process(lambda s, d: (s, count_clients(d)), "<<>@SERVER,{int32}@CLIENTS>", ())
    rebuilt = fx.to_canonical_form(stateless).to_process()
    assert rebuilt.next(rebuilt.initialize(), [1, 2, 3]) == ((), (3, 3), [(), (), ()])
    assert rebuilt.next((), [1, 2]) == ((), (2, 2), [(), ()])


def test_round_trip_of_temperature_example_preserves_results(on_each_runtime):
    for candidate in (temperature(), fx.to_canonical_form(temperature()).to_process()):
        state, output, readings = candidate.next(candidate.initialize(), [[28], [30, 33, 29]])
        assert (output["share_over_threshold"], readings) == (0.5, [1, 3])
        state, output, readings = candidate.next(state, [[33], [34], [35], [36]])
        assert (output["share_over_threshold"], readings) == (0.75, [1, 1, 1, 1])
        assert state["num_rounds"] == 2


def test_canonical_form_with_repeated_aggregations_has_one_slot_for_each():
    def run_round(state, data):
        total, second_total, maximum = (
            fx.federated_sum(data),
            fx.federated_sum(data),
            fx.federated_max(data),
        )
        return fx.federated_zip((total, total)), fx.federated_zip((second_total, maximum))

    types = describe_process_types(build_process(run_round))["canonical_form"]
    assert types["c6_type"] == "{<int32,int32,int32>}@CLIENTS"
    assert (types["s2_type"], types["bitwidth_type"]) == ("<>@SERVER", "( -> <>)")
    assert types["c7_type"] == types["c8_type"] == "{<>}@CLIENTS"


def select_keys(state, data):
    keys = fx.federated_map(lambda key: key[None], data)
    selected = fx.federated_select(keys, state[0], state, lambda _, key: key)
    return count_clients(fx.sequence_sum(selected)), create_empty_output()


def broadcast_secure_sum(_, data):
    return count_clients(fx.federated_broadcast(sum_securely(data))), create_empty_output()


def return_aggregate_to_clients(state, data):
    return state, create_empty_output(), fx.federated_broadcast(fx.federated_sum(data))


@pytest.mark.parametrize(
    ("create_process", "error", "message"),
    [
        (lambda: canonical_sum().next, TypeError, "IterativeProcess"),
        (
            lambda: fx.IterativeProcess(
                fx.local_computation(lambda: 0), define_local("int32", ops.abs)
            ),
            TypeError,
            "at the server",
        ),
        (lambda: build_process(lambda s: s, "<int32,int32>@SERVER"), TypeError, "must take"),
        (
            lambda: build_process(lambda x: (x[0], x[0]), PAIR[:-1] + ",{bool}@CLIENTS>"),
            TypeError,
            "must take",
        ),
        (lambda: build_process(lambda s, _: s), TypeError, "two or three"),
        (lambda: build_process(lambda s, d: (s, s, d, d)), TypeError, "two or three"),
        (lambda: build_process(lambda s, d: (s, d)), fx.CanonicalFormCompilationError, "SERVER"),
        (
            lambda: build_process(lambda s, _: (s, s, s)),
            fx.CanonicalFormCompilationError,
            "CLIENTS",
        ),
        (
            lambda: build_process(lambda s, d: (s, d), "<<int32,int32>@SERVER,int32@SERVER>"),
            fx.CanonicalFormCompilationError,
            "CLIENTS",
        ),
        (lambda: build_process(run_two_rounds), ValueError, "broadcast dependent on aggregate"),
        (
            lambda: build_process(broadcast_secure_sum),
            ValueError,
            "broadcast dependent on aggregate",
        ),
        (lambda: build_process(return_aggregate_to_clients), ValueError, "dependent on aggregate"),
        (lambda: build_process(select_keys), ValueError, "federated_select"),
        (
            lambda: build_process(lambda s, d: (s, fx.federated_secure_sum(d, 9))),
            ValueError,
            "does not support",
        ),
        (
            lambda: build_process(lambda s, _: (s, fx.federated_value(1, fx.SERVER))),
            ValueError,
            "nothing",
        ),
    ],
)
def test_to_canonical_form_with_unsupported_process_raises(create_process, error, message):
    candidate = create_process()
    with pytest.raises(error, match=message):
        fx.to_canonical_form(candidate)


def test_process_with_two_round_trips_runs_and_reports_no_canonical_form(on_each_runtime):
    process = build_process(run_two_rounds)
    assert process.next((0, 0), [1, 2, 3])[0] == (24, 6)
    info = describe_process_types(process)
    assert info["canonical_form"] is None
    assert "second trip" in info["no_canonical_form"]


@pytest.mark.parametrize(
    "change",
    [
        {"report": lambda x: x},
        {"initialize": canonical_sum().initialize},
        {"initialize": fx.local_computation(lambda: 1.0)},
        {"zero": fx.local_computation(lambda: (1.0,))},
        {"prepare": define_local("<int32,int32>", lambda _: True)},
        {"work": define_local("<int32,<<int32,int32>>>", lambda _: (1, 2, 3))},
        {"bitwidth": fx.local_computation(lambda: (8, 8))},
        {"update": define_local("<<int32,int32>,<<int32>,<int32>>>", lambda _: (1.0, ()))},
    ],
    ids=lambda change: next(iter(change)),
)
def test_canonical_form_with_mismatched_part_raises_type_error(change):
    with pytest.raises(TypeError):
        replace(fx.to_canonical_form(canonical_sum()), **change)
