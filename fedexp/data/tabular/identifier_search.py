"""Finds the identifier columns of a scanned table. Only candidate columns are read."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedexp.core.types.values import Array
from fedexp.data.columns import RepeatedIdentifier
from fedexp.data.tabular.column_parsers import MISSING_VALUE_STRINGS
from fedexp.data.tabular.identifiers import (
    MAX_ROWS_PER_ID,
    MIN_ID_COUNT,
    NameHint,
    clusters_column,
    determines_column,
    get_name_hint,
    has_identifier_format,
    has_key_values,
    has_too_many_values_for_code,
    is_identifier_by_name,
    is_row_counter,
)

_VALUE_SAMPLE_SIZE = 1000
_MAX_ID_BYTES = 64  # mean per row; longer values are free text
_CELLS_PER_READ = 2**22
_MAX_ATTRIBUTE_COLUMNS = 50


class RowContext(NamedTuple):
    """The split, client, group and label of each training row, followed by each test row."""

    split_indices: Array
    clients: Array | None
    groups: Array | None
    labels: Array | None
    has_classes: bool


class _Candidate(NamedTuple):
    """A possible identifier. `ranks` has each row's index into `values`, or -1 if missing."""

    name: str
    hint: NameHint
    ranks: Array
    values: Any


def find_identifiers(
    columns: Mapping[str, Mapping[str, Any]],
    read_columns: Callable[[Sequence[str]], Mapping[str, Any]],
    context: RowContext,
) -> tuple[list[str], list[RepeatedIdentifier]]:
    """Finds the identifiers among the feature columns.

    Args:
        columns: The metadata of each feature column, by name.
        read_columns: Returns the Arrow columns with the given names.
        context: The other roles' values in each row.

    Returns:
        The names of all identifiers, and the identifiers whose values link several rows.
    """
    identifier_names, row_count = [], len(context.split_indices)
    repeated: list[RepeatedIdentifier] = []
    hints = {name: get_name_hint(metadata["header"]) for name, metadata in columns.items()}
    candidates = [n for n in columns if _is_candidate(columns[n], hints[n], row_count)]
    candidates.sort(key=lambda name: -hints[name])

    def read_attributes(candidate: str) -> Iterator[Array]:
        """Yields the ranks of the columns, other than `candidate`, that may describe an entity."""
        attribute_names = [
            name
            for name, metadata in columns.items()
            if name != candidate
            and metadata["kind"] in ("number", "category")
            and metadata["missing_count"] < row_count
        ]
        for name, cells in _read_in_groups(
            attribute_names[:_MAX_ATTRIBUTE_COLUMNS], read_columns, row_count
        ):
            yield _rank_values(cells, columns[name])[0]

    for name, cells in _read_in_groups(candidates, read_columns, row_count):
        ranks, values = _rank_values(cells, columns[name])
        entities = [context.clients, *(identifier.codes for identifier in repeated)]
        candidate = _Candidate(name, hints[name], ranks, values)
        attributes = None if len(columns) == 1 else read_attributes(name)
        if not _is_identifier(candidate, context, entities, attributes):
            continue
        identifier_names.append(name)
        if hints[name] != NameHint.NAME_PART and _links_rows(hints[name], ranks, context):
            repeated.append(RepeatedIdentifier(name, ranks, hints[name] >= NameHint.BARE_ID))
    return identifier_names, repeated


def _is_candidate(metadata: Mapping[str, Any], hint: NameHint, row_count: int) -> bool:
    if metadata["is_declared"] or hint == NameHint.CODE:
        return False
    if metadata["kind"] == "text":
        return bool(metadata["text_bytes"] <= _MAX_ID_BYTES * row_count)
    max_value_count = (
        len(metadata["values"]) if metadata["kind"] == "category" else metadata["integer_span"]
    )
    if metadata["kind"] == "number" and hint in (NameHint.BARE_ID, NameHint.PERSON_ID):
        return True
    min_value_count = max(MIN_ID_COUNT, (row_count - metadata["missing_count"]) / MAX_ROWS_PER_ID)
    return bool(max_value_count >= (min_value_count if hint == NameHint.NONE else 1))


def _read_in_groups(
    names: Sequence[str], read_columns: Callable[[Sequence[str]], Mapping[str, Any]], row_count: int
) -> Iterator[tuple[str, Any]]:
    """Yields (name, cells) for `names`, reading about `_CELLS_PER_READ` cells at a time."""
    group_size = max(1, _CELLS_PER_READ // row_count)
    for start in range(0, len(names), group_size):
        yield from read_columns(names[start : start + group_size]).items()


def _rank_values(cells: Any, metadata: Mapping[str, Any]) -> tuple[Array, Any]:
    """Returns each row's index into the sorted distinct values (-1 if missing), and the values."""
    if metadata["kind"] == "category":
        cells = pa.array(metadata["values"]).take(pc.if_else(pc.less(cells, 0), None, cells))
    elif metadata["kind"] == "number":
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    else:
        cells = pc.utf8_trim_whitespace(cells)
        cells = pc.if_else(pc.is_in(cells, pa.array(["", *MISSING_VALUE_STRINGS])), None, cells)
    values = cells.unique().drop_null().sort()
    return pc.index_in(cells, values).fill_null(-1).to_numpy(), values


def _is_identifier(
    candidate: _Candidate,
    context: RowContext,
    entities: Sequence[Array | None],
    attributes: Iterator[Array] | None,
) -> bool:
    """Whether `candidate` is an identifier.

    Args:
        entities: Each row's client, and its value in each identifier found so far.
        attributes: The ranks of the other features, or None if there are no others.
    """
    name, hint, ranks, values = candidate
    is_present = ranks >= 0
    value_count, row_count = len(values), int(is_present.sum())
    is_number = pa.types.is_floating(values.type)
    sample = [] if is_number else values[:: value_count // _VALUE_SAMPLE_SIZE + 1].to_pylist()
    has_digits = all(any(map(str.isdigit, value)) for value in sample)
    if is_identifier_by_name(hint, value_count, row_count, has_digits):
        return True
    if attributes is None or value_count < max(MIN_ID_COUNT, row_count / MAX_ROWS_PER_ID):
        return False
    if hint == NameHint.COUNTER and not _links_rows(hint, ranks, context):
        return True
    has_format = not is_number and has_identifier_format(sample)
    if has_format and has_too_many_values_for_code(value_count, row_count):
        return True
    if value_count == row_count:
        return is_number and is_row_counter(values.to_numpy())
    if context.groups is not None:
        # A measurement may be constant for each group, but would not be unique to each group.
        is_alias = _is_one_to_one(ranks[is_present], context.groups[is_present])
        return is_alias and (not is_number or is_row_counter(values.to_numpy()))
    if any(value.count(" ") > 2 for value in sample):
        return False
    for entity in (codes[is_present] for codes in entities if codes is not None and is_number):
        # A measurement of a known entity, such as a patient's income, is not another identifier.
        if _is_function_of(ranks[is_present], entity):
            return _is_one_to_one(ranks[is_present], entity) and is_row_counter(values.to_numpy())
    labels = None if context.labels is None else context.labels[is_present]
    if labels is not None and determines_column(ranks[is_present], labels, context.has_classes):
        return True
    is_key = has_format or (is_number and has_key_values(values.to_numpy()))
    has_key_name = hint == NameHint.COUNTER or name.endswith("id")
    return (is_key or has_key_name) and _identifies_entities(ranks, context, attributes)


def _identifies_entities(ranks: Array, context: RowContext, attributes: Iterator[Array]) -> bool:
    """Whether each value's rows are stored together and have the properties of one entity."""
    is_present = ranks >= 0
    keys, is_nested = ranks[is_present].astype(np.int64), False
    if context.clients is not None and np.ptp(clients := context.clients[is_present]):
        is_nested = _is_function_of(clients, keys)
        if is_nested and determines_column(keys, clients, True):
            return True
        if not is_nested:  # each client may number its own entities from 1
            keys += clients.astype(np.int64) * (int(keys.max()) + 1)
    key_count = len(np.unique(keys))
    is_contiguous = np.count_nonzero(np.diff(keys)) + 1 == key_count
    if key_count == len(keys) or not (is_nested or is_contiguous):
        return False
    if context.labels is not None and clusters_column(
        keys, context.labels[is_present], context.has_classes
    ):
        return True
    return any(determines_column(keys, column[is_present], False) for column in attributes)


def _links_rows(hint: NameHint, ranks: Array, context: RowContext) -> bool:
    """Whether `ranks` link rows: false if unique, a restarting counter or a client alias."""
    is_present = ranks >= 0
    ranks, splits = ranks[is_present], context.split_indices[is_present]
    if len(ranks) == ranks.max() + 1:
        return False
    # A person with one training row and one test row still leaks, so the split is not a scope.
    scopes = [splits] if hint < NameHint.PERSON else []
    if context.clients is not None:
        clients = context.clients[is_present]
        if _is_one_to_one(ranks, clients):
            return False
        scopes += [clients, *(2 * clients + split_indices for split_indices in scopes)]
    return not any(_restarts_in_each_scope(ranks, scope) for scope in scopes)


def _restarts_in_each_scope(ranks: Array, scopes: Array) -> bool:
    """Whether `ranks` count from 0, without repeats, within each value of `scopes`."""
    order = np.lexsort((ranks, scopes))
    is_first = np.diff(scopes[order], prepend=-1) != 0
    return bool(np.where(is_first, ranks[order] == 0, np.diff(ranks[order], prepend=0) == 1).all())


def _is_one_to_one(left: Array, right: Array) -> bool:
    return _is_function_of(left, right) and _is_function_of(right, left)


def _is_function_of(values: Array, keys: Array) -> bool:
    """Whether rows with equal `keys` have equal `values`. A key of -1 is missing."""
    values, keys = values[keys >= 0], keys[keys >= 0]
    value_by_key = np.zeros(keys.max(initial=0) + 1, values.dtype)
    value_by_key[keys] = values
    return len(keys) > 0 and bool((value_by_key[keys] == values).all())
