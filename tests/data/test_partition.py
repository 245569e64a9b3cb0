import numpy as np
import pytest

from fedexp import UsageError
from fedexp.core.prng import create_generator
from fedexp.data import partition
from fedexp.data.dataset import Examples

LABELS = np.random.default_rng(0).integers(0, 10, 5000)
EXAMPLES = Examples(np.zeros((5000, 1)), LABELS)


def count_labels(owners, labels, clients):
    return np.bincount(owners * 10 + labels, minlength=10 * clients).reshape(clients, 10)


def test_partition_iid_gives_equal_sizes_and_depends_on_seed():
    owners = partition.partition_iid(EXAMPLES, create_generator(0, "test"), 7).owners
    assert set(np.bincount(owners)) == {714, 715}
    assert not np.array_equal(
        owners, partition.partition_iid(EXAMPLES, create_generator(1, "test"), 7).owners
    )


@pytest.mark.parametrize("clients", [2, 1000])
@pytest.mark.parametrize("alpha", [1e-30, 0.01, 10_000])
def test_partition_dirichlet_gives_each_row_one_owner(alpha, clients):
    owners, ids, _ = partition.partition_dirichlet(
        EXAMPLES, create_generator(0, "test"), clients, alpha
    )
    assert (len(owners), len(ids)) == (5000, clients)
    assert 0 <= owners.min() <= owners.max() < clients


@pytest.mark.parametrize("alpha", [0.1, 1, 10])
def test_partition_dirichlet_proportions_have_the_theoretical_variance(alpha):
    draws = [
        partition.partition_dirichlet(EXAMPLES, create_generator(seed, "test"), 5, alpha)
        for seed in range(40)
    ]
    proportions = [count_labels(draw.owners, LABELS, 5) / np.bincount(LABELS) for draw in draws]
    assert np.var(proportions) == pytest.approx(0.2 * 0.8 / (5 * alpha + 1), rel=0.15)


@pytest.mark.parametrize("alpha", [1e-30, 0.5])
def test_partition_dirichlet_with_balanced_skips_clients_at_the_mean_size(alpha):
    assignment = partition.partition_dirichlet(
        EXAMPLES, create_generator(0, "test"), 8, alpha, balanced=True
    )
    counts = count_labels(assignment.owners, LABELS, 8)
    is_full = np.cumsum(counts, axis=1)[:, :-1] >= len(LABELS) / 8
    assert is_full.any()
    assert not counts[:, 1:][is_full].any()


def test_mirror_partition_matches_each_clients_class_proportions():
    assignment = partition.partition_dirichlet(EXAMPLES, create_generator(0, "test"), 8, 0.2)
    test = Examples(np.zeros((1000, 1)), LABELS[:1000])
    owners = partition.mirror_partition(
        EXAMPLES, assignment, test, create_generator(0, "other")
    ).owners
    scale = np.bincount(test.y) / np.bincount(LABELS)
    expected = count_labels(assignment.owners, LABELS, 8) * scale
    assert np.abs(count_labels(owners, test.y, 8) - expected).max() < 1


def test_partition_auto_with_client_ids_preserves_them():
    examples = Examples(np.zeros((3, 1)), LABELS[:3], np.array(["7", "007", "7"]))
    owners, ids, _ = partition.partition_auto(examples, create_generator(0, "test"), None)
    assert [ids[owner] for owner in owners] == ["7", "007", "7"]
    with pytest.raises(UsageError, match="would be ignored"):
        partition.partition_auto(examples, create_generator(0, "test"), 2)


def test_partition_iid_with_more_clients_than_rows_raises_usage_error():
    with pytest.raises(UsageError, match="5,000 training rows"):
        partition.partition_iid(EXAMPLES, create_generator(0, "test"), 10**9)


@pytest.mark.parametrize(("clients", "labels"), [(10, 1), (10, 3), (4, 3), (200, 2)])
def test_partition_by_labels_divides_each_class_equally_among_its_clients(clients, labels):
    owners = partition.partition_by_labels(
        EXAMPLES, create_generator(0, "test"), clients, labels
    ).owners
    counts = count_labels(owners, LABELS, clients)
    assert set(np.count_nonzero(counts, axis=1)) == {labels}
    assert all(counts[client, client % 10] for client in range(clients))
    assert all(np.ptp(class_counts[class_counts > 0]) <= 1 for class_counts in counts.T)


def test_partition_by_shards_gives_equal_sizes_and_few_classes():
    balanced = Examples(np.zeros((600, 1)), np.arange(600) % 10)
    owners = partition.partition_by_shards(balanced, create_generator(0, "test"), 20, 2).owners
    counts = count_labels(owners, balanced.y, 20)
    assert set(counts.sum(axis=1)) == {30}
    assert set(np.count_nonzero(counts, axis=1)) <= {1, 2}


@pytest.mark.parametrize(
    ("alpha", "lower_bound", "upper_bound"), [(0.01, 2000, 4991), (10_000, 500, 520)]
)
def test_partition_by_quantity_skews_sizes_and_leaves_no_client_empty(
    alpha, lower_bound, upper_bound
):
    sizes = np.bincount(
        partition.partition_by_quantity(EXAMPLES, create_generator(0, "test"), 10, alpha).owners
    )
    assert (len(sizes), sizes.sum()) == (10, 5000)
    assert sizes.min() >= 1
    assert lower_bound <= sizes.max() <= upper_bound


def test_partition_with_too_few_labels_or_rows_raises_usage_error():
    with pytest.raises(UsageError, match="from 4 to 10, but it is 2"):
        partition.partition_by_labels(EXAMPLES, create_generator(0, "test"), 3, 2)
    with pytest.raises(UsageError, match="6,000 shards"):
        partition.partition_by_shards(EXAMPLES, create_generator(0, "test"), 3000, 2)
