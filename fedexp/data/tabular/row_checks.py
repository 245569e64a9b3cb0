"""Validates the rows of a user's table against each other while the blocks are parsed."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedexp.core.errors import UsageError
from fedexp.core.types.values import Array
from fedexp.data.tabular.column_parsers import CategoryParser, TextParser
from fedexp.data.tabular.column_scanner import ColumnScanner
from fedexp.data.tabular.duplicates import RowHashes, check_files_are_distinct, hash_rows
from fedexp.data.tabular.numbers import NumberParser
from fedexp.data.tabular.row_blocks import RowBlock
from fedexp.data.tabular.summary_rows import (
    FOOTER_NAME,
    FOOTER_ROWS,
    SUMMARY_NAME,
    TOTAL_NAME,
    SummaryRowDetector,
    raise_summary_row_error,
)

_MIN_ROWS_OF_UNLABELLED_CLIENT = 10


class RowValidator:
    """Detects summary rows, duplicate files and clients without labels in one split."""

    def __init__(self) -> None:
        self._detectors: dict[str, SummaryRowDetector] = {}
        self._hashes: dict[str, list[RowHashes]] = {}
        self._summary_indices: dict[str, tuple[int, list[int]]] = {}
        self._unlabelled_counts: Counter[int] = Counter()
        self._labelled_clients: set[int] = set()
        self._client_scanner: ColumnScanner | None = None

    def add_block(
        self, block: RowBlock, values: Mapping[ColumnScanner, Any], is_labelled: Array
    ) -> None:
        """Checks `block`, given each column's parsed `values` and the mask `is_labelled`."""
        self._client_scanner = next(
            (scanner for scanner in values if scanner.role == "client"), None
        )
        if self._client_scanner:
            clients = values[self._client_scanner]
            self._unlabelled_counts.update(clients[~is_labelled].tolist())
            self._labelled_clients.update(np.unique(clients[is_labelled]).tolist())
        cells = {s: column for s, column in values.items() if s.name != block.file_column}
        self._check_summary_rows(block, cells)
        features = [column for scanner, column in cells.items() if scanner.role != "label"]
        labels = [column for scanner, column in cells.items() if scanner.role == "label"]
        hashes = hash_rows(features, labels, len(is_labelled))
        self._hashes.setdefault(block.file, []).append(hashes)

    def check_files(self) -> None:
        """Runs the checks that need all blocks."""
        for detector in self._detectors.values():
            detector.check_first_row()
        check_files_are_distinct(self._hashes)
        for client, row_count in self._unlabelled_counts.items():
            has_no_labels = client >= 0 and client not in self._labelled_clients
            if (
                self._client_scanner
                and has_no_labels
                and row_count >= _MIN_ROWS_OF_UNLABELLED_CLIENT
            ):
                raise UsageError(
                    f"None of the {row_count:,} rows of the client "
                    f"'{self._client_scanner.categories.names[client]}' has a value in "
                    "dataset.label. Add their labels, or remove the client from the data."
                )

    def _check_summary_rows(self, block: RowBlock, values: Mapping[ColumnScanner, Any]) -> None:
        is_named, is_unique = np.zeros((2, len(block.row_numbers)), bool)
        numbers = {s.name: c for s, c in values.items() if isinstance(s.parser, NumberParser)}
        for scanner, column in values.items():
            if len(numbers) > 1 and isinstance(scanner.parser, CategoryParser | TextParser):
                is_unique[_find_footer_names(scanner, column)] = True
            if not isinstance(scanner.parser, CategoryParser):
                continue
            indices = self._get_summary_indices(scanner)
            for index in np.unique(column[np.isin(column, indices)]) if indices else ():
                name, is_match = scanner.categories.first_spellings[index], column == index
                is_client_name = scanner.role == "client" and not scanner.declared_type
                if is_client_name and TOTAL_NAME.fullmatch(name):
                    location = block.describe_row(int(is_match.argmax()))
                    raise_summary_row_error(location, f"has '{name}' in '{scanner.name}'")
                is_named |= is_match
                is_unique |= is_match & (is_match.sum() == 1)
        for scanner, column in values.items() if is_unique.any() else ():
            # A summary row shares no category with other rows; otherwise "Average" is a rating.
            if isinstance(scanner.parser, CategoryParser) and scanner.role != "client":
                is_unique &= (column < 0) | (np.bincount(column + 1)[column + 1] == 1)
        if numbers:
            detector = self._detectors.setdefault(block.file, SummaryRowDetector(list(numbers)))
            detector.add_block(block, np.array(list(numbers.values())), is_named, is_unique)

    def _get_summary_indices(self, scanner: ColumnScanner) -> list[int]:
        """Returns the indices of the categories that match `SUMMARY_NAME`, testing each once."""
        checked_count, indices = self._summary_indices.get(scanner.name, (0, []))
        names = scanner.categories.first_spellings
        indices += (i for i in range(checked_count, len(names)) if SUMMARY_NAME.fullmatch(names[i]))
        self._summary_indices[scanner.name] = len(names), indices
        return indices


def _find_footer_names(scanner: ColumnScanner, column: Any) -> list[int]:
    """Returns the indices of the last rows whose text or unique category is a `FOOTER_NAME`."""
    is_text, indices = isinstance(scanner.parser, TextParser), []
    for index in range(max(0, len(column) - FOOTER_ROWS), len(column)):
        cell = column[index]
        name = cell.as_py() if is_text else cell >= 0 and scanner.categories.first_spellings[cell]
        if name and FOOTER_NAME.fullmatch(name) and (is_text or (column == cell).sum() == 1):
            indices.append(index)
    return indices
