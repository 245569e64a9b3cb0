"""Client states in memory, and on disk beyond `client_memory_gb`."""

import numpy as np
from support import assert_same, train_experiment

import fedexp as fx
from fedexp.experiment.build.client_states import ClientStateStore

SCAFFOLD = "+experiment=quickstart model=linear rounds=3 process=scaffold"


def test_training_with_spilled_states_is_bitwise_identical(working_directory):
    in_memory, _ = train_experiment(f"{SCAFFOLD} client_memory_gb=1")
    spilled, _ = train_experiment(f"{SCAFFOLD} client_memory_gb=2e-5")
    assert len(spilled.client_states._leaves_in_memory) == 3
    assert not in_memory.client_states._spill_offsets
    assert_same(spilled.state, in_memory.state)
    for client in range(20):
        expected = in_memory.client_states.get_state(client)
        assert_same(spilled.client_states.get_state(client), expected)


def test_allocate_result_beyond_budget_maps_unlinked_file(tmp_path):
    states = ClientStateStore(np.zeros(10), fx.TensorType("float64", [10]), 1000, tmp_path)
    assert not isinstance(states.allocate_result([5, 10], "float64"), np.memmap)
    assert isinstance(states.allocate_result([5, 10], "float64"), np.memmap)
    assert not list(tmp_path.iterdir())
