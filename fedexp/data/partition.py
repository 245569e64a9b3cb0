"""Partitioners, which assign each training row to a client in time linear in the number of rows."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from fedexp.core.errors import UsageError
from fedexp.core.types.values import Array
from fedexp.data.dataset import Examples
from fedexp.data.grouping import group_rows_by_key

_DEFAULT_CLIENT_COUNT = 10


class Partition(NamedTuple):
    """An assignment of rows to clients: row `i` belongs to the client `ids[owners[i]]`.

    Attributes:
        owners: An integer index into `ids` for each row.
        ids: The distinct client ids. A client may have no rows.
        is_natural: Whether the clients are those of `Examples.clients`.
    """

    owners: Array
    ids: Sequence[str]
    is_natural: bool = False


def partition_auto(examples: Examples, rng: Generator, clients: int | None) -> Partition:
    """Returns the natural partition if `examples` has clients, and otherwise an IID partition."""
    if examples.clients is None:
        return partition_iid(examples, rng, clients or _DEFAULT_CLIENT_COUNT)
    if clients:
        raise UsageError(
            f"The dataset has client ids, so partition.clients={clients} would be ignored. "
            "Remove it, or repartition the rows with partition=iid."
        )
    return partition_natural(examples)


def partition_natural(examples: Examples) -> Partition:
    """Assigns each row to its client in `examples.clients`."""
    if examples.clients is None:
        raise UsageError("partition=natural needs a dataset with client ids. Try partition=iid.")
    if examples.client_names is not None:
        partition = Partition(examples.clients, examples.client_names, is_natural=True)
        return drop_empty_clients(partition)
    ids, owners = np.unique(examples.clients, return_inverse=True)
    return Partition(owners, [str(client_id) for client_id in ids], is_natural=True)


def partition_iid(examples: Examples, rng: Generator, clients: int) -> Partition:
    """Assigns rows at random to `clients` clients, whose sizes differ by at most one row."""
    ids = _create_client_ids(clients, examples)
    return Partition(rng.permutation(len(examples)) % clients, ids)


def partition_dirichlet(
    examples: Examples, rng: Generator, clients: int, alpha: float, balanced: bool = False
) -> Partition:
    """Divides each class among `clients` clients by a separate draw from Dirichlet(`alpha`).

    With `balanced`, as in NIID-Bench, a client that has reached the mean size gets no further
    class. No draw is rejected, so with a small `alpha` a client can have no rows.
    """
    ids, owners = _create_client_ids(clients, examples), np.empty(len(examples), np.int64)
    sizes, size_limit = np.zeros(clients, np.int64), len(examples) / clients if balanced else np.inf
    for rows in _group_rows_by_class("dirichlet", examples):
        eligible_clients = np.flatnonzero(sizes < size_limit)
        proportions = rng.dirichlet(np.full(len(eligible_clients), alpha))
        owners[rows] = eligible_clients[_allocate_owners(len(rows), proportions, rng)]
        sizes += np.bincount(owners[rows], minlength=clients)
    return Partition(owners, ids)


def partition_by_labels(examples: Examples, rng: Generator, clients: int, labels: int) -> Partition:
    """Gives each client `labels` classes, each divided equally among its clients (Li et al., 2022).

    The classes are first assigned round-robin, so that every class has a client.
    """
    ids, class_rows = (
        _create_client_ids(clients, examples),
        _group_rows_by_class("labels", examples),
    )
    class_count = len(class_rows)
    if not labels <= class_count <= labels * clients:
        raise UsageError(
            f"The data has {class_count} classes, so for {clients:,} clients partition.labels "
            f"must be from {ceil(class_count / clients)} to {class_count}, but it is {labels}."
        )
    clients_by_class: list[list[int]] = [[] for _ in class_rows]
    for client in range(clients):
        required_classes = range(client, class_count, clients) or [client % class_count]
        random_classes = rng.choice(class_count, labels, replace=False).tolist()
        for label in list(dict.fromkeys([*required_classes, *random_classes]))[:labels]:
            clients_by_class[label].append(client)
    owners = np.empty(len(examples), np.int64)
    for rows, class_clients in zip(class_rows, clients_by_class, strict=True):
        proportions = np.ones(len(class_clients))
        owners[rows] = np.array(class_clients)[_allocate_owners(len(rows), proportions, rng)]
    return Partition(owners, ids)


def partition_by_shards(examples: Examples, rng: Generator, clients: int, shards: int) -> Partition:
    """Sorts the rows by class, and gives each client `shards` slices (McMahan et al., 2017)."""
    ids, shard_count = _create_client_ids(clients, examples), clients * shards
    if shard_count > len(examples):
        raise UsageError(
            f"partition.shards={shards} with {clients:,} clients needs {shard_count:,} shards, "
            f"but the data has {len(examples):,} training rows."
        )
    class_rows = _group_rows_by_class("shards", examples)
    order = np.concatenate([rng.permutation(rows) for rows in class_rows])
    shard_indices = np.arange(len(order)) * shard_count // len(order)
    owners = np.empty(len(order), np.int64)
    owners[order] = rng.permutation(shard_count)[shard_indices] % clients
    return Partition(owners, ids)


def partition_by_quantity(
    examples: Examples, rng: Generator, clients: int, alpha: float
) -> Partition:
    """Gives each client one random row, and divides the rest by a draw from Dirichlet(`alpha`)."""
    ids = _create_client_ids(clients, examples)
    proportions = rng.dirichlet(np.full(clients, alpha))
    remaining_owners = _allocate_owners(len(examples) - clients, proportions, rng)
    return Partition(rng.permutation(np.append(np.arange(clients), remaining_owners)), ids)


def mirror_partition(
    train: Examples, train_partition: Partition, test: Examples, rng: Generator
) -> Partition:
    """Partitions `test` so that each client has the same fraction of each class as in `train`.

    If `train_partition` is natural and `test` has clients, its natural partition is returned.
    """
    if test.clients is not None and train_partition.is_natural:
        return partition_natural(test)
    train_rows, test_rows = (
        group_rows_by_key(split.labels if train.has_classes else np.zeros(len(split), np.int8))
        for split in (train, test)
    )
    owners = np.empty(len(test), np.int64)
    for label, rows in test_rows.items():
        class_owners = train_partition.owners[train_rows.get(label, slice(None))]
        class_clients, row_counts = np.unique(class_owners, return_counts=True)
        owners[rows] = class_clients[_allocate_owners(len(rows), row_counts, rng)]
    return Partition(owners, train_partition.ids)


def drop_empty_clients(partition: Partition) -> Partition:
    """Returns `partition` without the clients that have no rows, with `owners` renumbered."""
    has_rows = np.bincount(partition.owners, minlength=len(partition.ids)) > 0
    ids = [partition.ids[index] for index in np.flatnonzero(has_rows).tolist()]
    new_indices = np.cumsum(has_rows, dtype=np.int32) - 1
    return partition._replace(owners=new_indices[partition.owners], ids=ids)


def _allocate_owners(row_count: int, proportions: Array, rng: Generator) -> Array:
    """Returns `row_count` shuffled indices into `proportions`, by systematic sampling.

    The count of each index is within one of its expected count.
    """
    upper_bounds = np.cumsum(proportions)
    points = (np.arange(row_count) + rng.random()) / row_count * upper_bounds[-1]
    owners = np.searchsorted(upper_bounds, points, side="right").clip(max=len(proportions) - 1)
    return rng.permutation(owners)


def _group_rows_by_class(option: str, examples: Examples) -> list[Array]:
    if not examples.has_classes:
        raise UsageError(
            f"partition={option} needs one class for each row. Try partition=iid or quantity."
        )
    return list(group_rows_by_key(examples.labels).values())


def _create_client_ids(client_count: int, examples: Examples) -> list[str]:
    if client_count > len(examples):
        raise UsageError(
            f"partition.clients is {client_count:,}, but the data has {len(examples):,} "
            "training rows."
        )
    return [str(index) for index in range(client_count)]
