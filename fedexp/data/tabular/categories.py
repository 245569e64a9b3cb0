"""Assigns an index to each value of a categorical column, in order of first occurrence."""

import re
import unicodedata
from collections import Counter
from typing import Any

import numpy as np

from fedexp.core.errors import UsageError
from fedexp.core.types.values import Array
from fedexp.data.preprocessing.feature_encodings import normalize_category
from fedexp.data.tabular.column_parsers import MISSING_VALUE_STRINGS
from fedexp.data.tabular.row_blocks import RowBlock

MAX_DISTINCT_VALUES = 5_000_000
# pandas writes the code 1 as 1.0 if the column has a missing value.
_ZERO_FRACTION = re.compile(r"(?<=\d)\.0$")


class CategoryIndex:
    """The distinct values of the column `name`, each with an index.

    Args:
        name: The column's name, for error messages.
        is_exact: If false, spellings with the same `normalize_category` key are one value.
        max_ambiguous_length: Differing spellings of a key up to this length raise an error, because
            they may be distinct values, like the genotypes `Aa` and `AA`.
    """

    def __init__(self, name: str, is_exact: bool, max_ambiguous_length: float) -> None:
        self._name = name
        self._is_exact = is_exact
        self._max_ambiguous_length = max_ambiguous_length
        self._index_by_cell: dict[str, int] = {}
        self._index_by_key: dict[str, int] = {}
        self.first_spellings: list[str] = []
        self._cell_counts: Counter[str] = Counter()
        self._frozen_names: list[str] = []
        self.is_ordered = False

    def set_ordered_values(self, names: list[str]) -> None:
        """Registers `names` in the order that the file declares, and enables exact matching."""
        self._is_exact = self.is_ordered = True
        for name in names:
            self._index_by_cell[name] = self._register_cell(name)

    def encode_cells(self, cells: Any, block: RowBlock) -> Array:
        """Returns the index of each of `cells`, or -1 if it is missing. Registers new values."""
        encoded, index_by_cell = cells.dictionary_encode(), self._index_by_cell
        distinct_cells = encoded.dictionary.to_pylist()
        codes = encoded.indices.fill_null(-1).to_numpy()
        for cell in distinct_cells:
            if cell not in index_by_cell:
                try:
                    index_by_cell[cell] = self._register_cell(cell)
                except UsageError as error:
                    raise UsageError(
                        f"{block.describe_row(cells.index(cell).as_py())} {error}"
                    ) from None
        if len(index_by_cell) > len(self.first_spellings):
            counts = np.bincount(codes + 1, minlength=len(distinct_cells) + 1)[1:].tolist()
            self._cell_counts.update(dict(zip(distinct_cells, counts, strict=True)))
        return np.asarray(
            np.array([*map(index_by_cell.__getitem__, distinct_cells), -1], np.int32)[codes]
        )

    @property
    def names(self) -> list[str]:
        """The most frequent spelling of each value."""
        names = list(self.first_spellings)
        for cell, _ in reversed(self._cell_counts.most_common()):
            if (index := self._index_by_cell[cell]) >= 0:
                names[index] = self._strip_cell(cell)
        return [*self._frozen_names, *names[len(self._frozen_names) :]]

    def freeze_names(self) -> None:
        """Fixes the current `names`, so that later rows, such as test rows, cannot change them."""
        self._frozen_names = self.names

    def _register_cell(self, cell: str) -> int:
        key = spelling = self._strip_cell(cell)
        if not self._is_exact:
            key = "" if spelling in MISSING_VALUE_STRINGS else normalize_category(spelling)
        if not key:
            return -1
        index = self._index_by_key.setdefault(key, len(self.first_spellings))
        if index == len(self.first_spellings):
            self.first_spellings.append(spelling)
        if index >= MAX_DISTINCT_VALUES:
            raise UsageError(
                f"exceeds the limit of {MAX_DISTINCT_VALUES:,} distinct values in '{self._name}'."
            )
        if (
            spelling != self.first_spellings[index]
            and len(key) <= self._max_ambiguous_length
            and key != "no"
        ):
            raise UsageError(
                f"has '{spelling}' in '{self._name}', where an earlier row has "
                f"'{self.first_spellings[index]}'. If they are one value, set dataset.types="
                f"{{{self._name}:category}}. If not, set dataset.types={{{self._name}:code}}."
            )
        return index

    def _strip_cell(self, cell: str) -> str:
        """Trims `cell`. With exact matching, a blank cell is kept: it may be a character label."""
        stripped = unicodedata.normalize("NFC", cell.strip(" \t\r\n\0\xa0"))
        return stripped or cell if self._is_exact else _ZERO_FRACTION.sub("", stripped)
