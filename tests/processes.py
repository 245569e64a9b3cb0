"""Helpers that build small iterative processes and check their canonical form."""

from support import assert_same, define_federated

import fedexp as fx

PAIR = "<<int32,int32>@SERVER,{int32}@CLIENTS>"


def build_process(body, parameter=PAIR, initial_state=(0, 0)):
    initialize = fx.federated_computation(lambda: fx.federated_value(initial_state, fx.SERVER))
    return fx.IterativeProcess(initialize, define_federated(parameter, body))


def create_empty_output():
    return fx.federated_value((), fx.SERVER)


def map_to_ones(*inputs):
    return fx.federated_map(lambda _: 1, inputs)


def assert_round_trip_states(process, rounds, expected):
    """Asserts that `process` and its canonical form both produce the `expected` states."""
    for candidate in (process, fx.to_canonical_form(process).to_process()):
        states = [candidate.initialize()]
        for data in rounds:
            states.append(candidate.next(states[-1], data)[0])
        assert_same([tuple(s.values()) if isinstance(s, dict) else s for s in states], expected)
