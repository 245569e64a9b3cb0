"""Assigns every row to a split (train, validation or test) and to a client."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fedexp.core.errors import UsageError
from fedexp.core.prng import create_generator
from fedexp.core.types.values import Array
from fedexp.data.columns import ChunkedColumns
from fedexp.data.dataset import Dataset, Examples
from fedexp.data.grouping import draw_ranks_within_groups
from fedexp.data.partition import Partition, drop_empty_clients, mirror_partition, partition_natural

SPLIT_NAMES = ("train", "validation", "test")
TRAIN, VALIDATION, TEST = range(3)  # a split code is an index into SPLIT_NAMES
DEFAULT_TEST_FRACTION = 0.2

Partitioner = Callable[[Examples], Partition]


@dataclass(frozen=True)
class SplitConfig:
    """How much data is held out.

    Attributes:
        test_fraction: The fraction for testing. `None` means `DEFAULT_TEST_FRACTION`.
        validation_fraction: The fraction for validation.
        holdout: Whether the fractions are of each client's "rows", or of the "clients".
        is_tested: Whether test rows are held out at all. Analytics read every row.
    """

    test_fraction: float | None = None
    validation_fraction: float = 0.0
    holdout: str = "rows"
    is_tested: bool = True


class DataSplit(NamedTuple):
    """The rows of one split, and their clients.

    Attributes:
        rows: Indices into the concatenation of `Dataset.train` and `Dataset.test`.
        partition: The client of each of `rows`.
    """

    rows: Array
    partition: Partition


def split_dataset(
    dataset: Dataset, partitioner: Partitioner, config: SplitConfig, seed: int
) -> dict[str, DataSplit]:
    """Holds out rows of `dataset` as `config` specifies, and partitions each split among clients.

    Returns:
        The splits by name: "train", and "validation" and "test" if they have rows.

    Raises:
        UsageError: If a split would be empty, or a group or an identifier would span splits.
    """
    examples, fractions = dataset.train, _resolve_fractions(dataset, config)
    rng = create_generator(seed, "test split")
    hold_out = _hold_out_clients if config.holdout == "clients" else _hold_out_rows
    rows, partitions = hold_out(examples, partitioner, fractions, rng)
    featureless = replace(examples, x=None)
    unpartitioned = {
        name: featureless.take_rows(indices)
        for name, indices in rows.items()
        if name not in partitions
    }
    if dataset.test is not None:
        rows["test"] = len(examples) + np.arange(len(dataset.test))
        unpartitioned["test"] = dataset.test
    train = featureless.take_rows(rows["train"])
    for name, held_out in unpartitioned.items():
        split_rng = create_generator(seed, f"{name} partition")
        partitions[name] = mirror_partition(train, partitions["train"], held_out, split_rng)
    _check_groups_are_disjoint(dataset, rows)
    _check_identifiers_are_disjoint(examples, rows, config.holdout == "rows" and any(fractions))
    if not config.is_tested and (unlabelled_count := dataset.report.get("unlabelled_rows")):
        raise UsageError(
            f"{unlabelled_count:,} rows have no value in dataset.label, so the analytics would "
            "omit them. Unset dataset.label."
        )
    return {name: DataSplit(rows[name], partitions[name]) for name in SPLIT_NAMES if name in rows}


def expand_rows(split: DataSplit, repeats: Array) -> DataSplit:
    """Returns `split` after the dataset's row `i` has become `repeats[i]` consecutive rows."""
    if repeats.max() == 1:
        return split
    is_in_split = np.zeros(len(repeats), bool)
    is_in_split[split.rows] = True
    rows = np.flatnonzero(np.repeat(is_in_split, repeats))
    owners = np.repeat(split.partition.owners, repeats[split.rows])
    return DataSplit(rows, split.partition._replace(owners=owners))


def cap_rows_per_client(split: DataSplit, max_rows: int, seed: int) -> DataSplit:
    """Returns a random subset of `split` with at most `max_rows` rows for each client."""
    owners = split.partition.owners
    is_selected = draw_ranks_within_groups(owners, create_generator(seed, "cap")) < max_rows
    return DataSplit(split.rows[is_selected], split.partition._replace(owners=owners[is_selected]))


def _hold_out_clients(
    examples: Examples,
    partitioner: Partitioner,
    fractions: Sequence[float],
    rng: np.random.Generator,
) -> tuple[dict[str, Array], dict[str, Partition]]:
    """Assigns whole clients to splits. Returns the rows and the partition of every split."""
    partition = partitioner(examples)
    nonempty_clients = np.flatnonzero(np.bincount(partition.owners))
    codes = np.zeros(len(partition.ids), np.int8)
    single_stratum = np.zeros(len(nonempty_clients), np.int8)
    codes[nonempty_clients] = _draw_split_codes(single_stratum, fractions, rng)
    rows = _group_rows_by_split(codes[partition.owners], fractions)
    return rows, {
        name: drop_empty_clients(partition._replace(owners=partition.owners[indices]))
        for name, indices in rows.items()
    }


def _hold_out_rows(
    examples: Examples,
    partitioner: Partitioner,
    fractions: Sequence[float],
    rng: np.random.Generator,
) -> tuple[dict[str, Array], dict[str, Partition]]:
    """Assigns rows to splits. Returns the rows of every split, and the partition of "train"."""
    rows = _group_rows_by_split(_assign_rows_to_splits(examples, fractions, rng), fractions)
    train = examples if len(rows["train"]) == len(examples) else examples.take_rows(rows["train"])
    return rows, {"train": partitioner(train)}


def _check_groups_are_disjoint(dataset: Dataset, rows: Mapping[str, Array]) -> None:
    if all(examples.groups is not None for examples in dataset.splits):
        groups = np.concatenate([np.asarray(examples.groups) for examples in dataset.splits])
        for name in rows.keys() - {"train"}:
            if shared_count := len(np.intersect1d(groups[rows["train"]], groups[rows[name]])):
                raise UsageError(
                    f"{shared_count:,} of the groups have both training and {name} rows. Set "
                    "dataset.holdout=rows without dataset.test_path, or unset dataset.group."
                )


def _check_identifiers_are_disjoint(
    examples: Examples, rows: Mapping[str, Array], is_split_by_row: bool
) -> None:
    is_grouped = examples.groups is not None
    identifiers = examples.x.repeated_identifiers if isinstance(examples.x, ChunkedColumns) else ()
    for column, codes, is_person in identifiers:
        if is_grouped and not is_person:  # such as a physician, whose patients are the groups
            continue
        is_in_train = np.zeros(codes.max() + 2, bool)
        is_in_train[codes[rows["train"]]] = True
        is_in_train[-1] = False  # the code of a missing value
        is_shared = any(is_in_train[codes[rows[name]]].any() for name in rows.keys() - {"train"})
        # An ungrouped split by row is always rejected, so the error is independent of the seed.
        if is_shared or (is_split_by_row and not is_grouped):
            raise UsageError(
                f"The column '{column}' is an identifier whose values repeat, so rows with the "
                f"same value would be both trained and tested on. Set dataset.group={column}. "
                f"If it is a feature, declare it, as in dataset.types={{{column}:category}}. "
                "If equal values do not link rows, add it to dataset.ignore."
            )


def _resolve_fractions(dataset: Dataset, config: SplitConfig) -> tuple[float, float]:
    """Returns the fractions of `dataset.train` to hold out for validation and for testing."""
    validation_fraction = config.validation_fraction
    if dataset.test is None:
        test_fraction = (config.test_fraction or DEFAULT_TEST_FRACTION) * config.is_tested
    elif config.test_fraction or (config.holdout == "clients" and not validation_fraction):
        key = "test_fraction" if config.test_fraction else "holdout"
        raise UsageError(
            f"The dataset has a separate test split, so dataset.{key} would be ignored. Remove it."
        )
    else:
        test_fraction = 0.0
    if test_fraction + validation_fraction >= 1:
        raise UsageError(
            f"dataset.test_fraction={test_fraction} and dataset.validation_fraction="
            f"{validation_fraction} leave nothing to train on. Their sum must be below 1."
        )
    return validation_fraction, test_fraction


def _assign_rows_to_splits(
    examples: Examples, fractions: Sequence[float], rng: np.random.Generator
) -> Array:
    """Returns each row's split code. Every partitioner thus gets the same test rows."""
    if not any(fractions):
        return np.zeros(len(examples), np.int8)
    has_clients = examples.clients is not None
    strata = partition_natural(examples).owners if has_clients else np.zeros(len(examples), np.int8)
    if examples.groups is None:
        return _draw_split_codes(strata, fractions, rng)
    _, first_rows, row_groups = np.unique(examples.groups, return_index=True, return_inverse=True)
    return np.asarray(_draw_split_codes(strata[first_rows], fractions, rng)[row_groups])


def _draw_split_codes(strata: Array, fractions: Sequence[float], rng: np.random.Generator) -> Array:
    """Returns a split code for each item, where `strata` has each item's stratum.

    A stratum meets `fractions` to within one item, and has at least one training item.
    """
    sizes, ranks = np.bincount(strata), draw_ranks_within_groups(strata, rng)
    codes = np.zeros(len(strata), np.int8)
    for code, fraction in ((VALIDATION, sum(fractions)), (TEST, fractions[1])):
        # Rounding the cumulative count keeps the overall fraction accurate with many small strata.
        cumulative_counts = np.floor(np.cumsum(np.where(sizes > 1, sizes, 0)) * fraction + 0.5)
        counts = np.minimum(np.diff(cumulative_counts, prepend=0), sizes - 1)
        codes[ranks < counts[strata]] = code
    return codes


def _group_rows_by_split(codes: Array, fractions: Sequence[float]) -> dict[str, Array]:
    requested_codes = [code for code, fraction in enumerate((1, *fractions)) if fraction]
    rows = {SPLIT_NAMES[code]: np.flatnonzero(codes == code) for code in requested_codes}
    for name, indices in rows.items():
        if not len(indices):
            raise UsageError(
                f"No rows were held out for {name}: at least one row of each client, and at least "
                f"one client, remain for training. Raise dataset.{name}_fraction, or change "
                "dataset.holdout."
            )
    return rows
