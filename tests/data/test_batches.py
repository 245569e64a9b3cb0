import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedexp as fx
from fedexp.core.client_store import BatchPlanner
from fedexp.core.prng import derive_keys
from fedexp.data.batches import batches
from fedexp.data.store import Store


def create_indexed_store(**sizes):
    return Store.from_clients({client: {"y": np.arange(size)} for client, size in sizes.items()})


@pytest.mark.parametrize("runtime", [fx.Engine, fx.Reference])
def test_batches_order_differs_by_round_and_epoch_and_repeats_by_seed(runtime):
    store = create_indexed_store(a=3, b=10)
    computation = batches(store, batch_size=4, epochs=2)

    def read_row_order(round_):
        sequence = runtime(stores=[store]).invoke(
            computation, ("b", derive_keys(0, "batches", round_, 1)[0])
        )
        return [batch["y"].tolist() for batch in sequence]

    assert list(map(len, read_row_order(1))) == [4, 4, 2, 4, 4, 2]
    first_epoch, second_epoch = np.concatenate(read_row_order(1)).reshape(2, 10).tolist()
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(10))
    assert first_epoch != second_epoch
    assert read_row_order(1) == read_row_order(1) != read_row_order(2)


@given(
    st.lists(st.tuples(st.integers(0, 12), st.floats(0, 1, width=32)), min_size=1, max_size=5),
    st.integers(1, 5),
    st.integers(1, 3),
)
def test_batch_schedule_in_a_block_with_a_share_is_a_prefix_of_the_full_schedule(
    clients, batch_size, epochs
):
    sizes, shares = zip(*clients, strict=True)
    store = create_indexed_store(**{f"c{index}": size for index, size in enumerate(sizes)})
    settings = {"batch_size": batch_size, "epochs": epochs, "row_keys": True}
    keys = derive_keys(0, "test", np.arange(len(sizes)))
    block = BatchPlanner(store, settings, store.ids, keys, np.float32(shares)).build_schedule()
    for index, share in enumerate(shares):
        single_client = BatchPlanner(
            store, settings, store.ids[[index]], keys[[index]]
        ).build_schedule()
        offsets = block.batch_offsets[
            block.client_offsets[index] : block.client_offsets[index + 1] + 1
        ]
        assert len(offsets) - 1 == np.ceil(
            np.float32(share) * np.float32(single_client.client_offsets[1])
        )
        assert list(offsets - offsets[0]) == list(single_client.batch_offsets[: len(offsets)])
        for actual, expected in (
            (block.rows, single_client.rows),
            (block.keys, single_client.keys),
        ):
            assert list(actual[offsets[0] : offsets[-1]]) == list(
                expected[: offsets[-1] - offsets[0]]
            )


def test_store_fingerprint_depends_on_rows_sizes_and_ids():
    stores = [
        create_indexed_store(a=2, b=1),
        create_indexed_store(a=1, b=2),
        create_indexed_store(a=2, c=1),
        create_indexed_store(a=2, b=1),
    ]
    assert len({store.fingerprint for store in stores}) == 3


def test_batches_with_unknown_client_raises_error_with_its_id():
    store = create_indexed_store(a=1)
    with pytest.raises(fx.ComputationError, match="no client 'z'"):
        fx.Engine(stores=[store]).invoke(batches(store, 1, shuffle=False), "z")
