"""Helpers shared by all column parsers, and the parsers of categories, text and arrays."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedexp.core.types.values import Array

_NULL_MARKERS = ("NA", "N/A", "n/a", "N/a", "NaN", "nan", "NAN", "null", "NULL", "<NA>", "?", ".")
_SPREADSHEET_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!")
MISSING_VALUE_STRINGS = (*_NULL_MARKERS, *_SPREADSHEET_ERRORS)
# "na", "None", "NaT" and "-" are missing only in numbers and dates, as they are valid categories.
_MISSING_NUMBER_STRINGS = ("", "na", "None", "NaT", "-", *MISSING_VALUE_STRINGS)


class ParseResult(NamedTuple):
    """The parsed `values` of a column, and a mask of the cells that could not be parsed."""

    values: Any
    is_invalid: Array


def is_text(cells: Any) -> bool:
    return bool(pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type))


def is_list_type(arrow_type: Any) -> bool:
    return isinstance(arrow_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def trim_whitespace(cells: Any) -> Any:
    return pc.utf8_trim_whitespace(cells)


def replace_missing_with_null(cells: Any) -> Any:
    """Replaces each string in `cells` that denotes a missing number or date with null."""
    is_missing = pc.is_in(cells, pa.array(_MISSING_NUMBER_STRINGS, cells.type))
    return pc.if_else(is_missing, None, cells) if is_missing.true_count else cells


@dataclass(frozen=True)
class CategoryParser:
    """Parses cells to strings. Unless `is_exact`, differences such as letter case are ignored."""

    is_exact: bool = False

    kind = "category"

    def parse_cells(self, cells: Any) -> ParseResult:
        if pa.types.is_floating(cells.type):
            cells = pc.if_else(pc.is_nan(cells), None, cells)
        return ParseResult(cells.cast(pa.string()), np.zeros(len(cells), bool))


@dataclass(frozen=True)
class TextParser:
    """Parses cells to NFC-normalised strings."""

    kind = "text"

    def parse_cells(self, cells: Any) -> ParseResult:
        return ParseResult(
            pc.utf8_normalize(cells.cast(pa.string()), "NFC"), np.zeros(len(cells), bool)
        )


@dataclass(frozen=True)
class ArrayParser:
    """Parses nested lists of numbers to arrays of `shape`. A `dtype` of uint8 denotes pixels."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def kind(self) -> str:
        return "image" if self.dtype == "uint8" else "array"

    @classmethod
    def from_sample(cls, sample: Any) -> "ArrayParser":
        """Infers the shape and the dtype from the cells in `sample`."""
        if isinstance(sample.type, pa.FixedShapeTensorType):
            return cls(tuple(sample.type.shape), _infer_storage_dtype(sample.storage.flatten()))
        shape = []
        while is_list_type(sample.type):
            shape.append(len(sample[0]) if len(sample) else 0)
            sample = sample.flatten()
        return cls(tuple(shape), _infer_storage_dtype(sample))

    def parse_cells(self, cells: Any) -> ParseResult:
        is_invalid = cells.is_null().to_numpy(zero_copy_only=False)
        sizes: Any = self.shape
        if isinstance(cells.type, pa.FixedShapeTensorType):
            cells, sizes = cells.storage, [np.prod(self.shape)]
        for size in sizes:
            if not is_list_type(cells.type):
                return ParseResult(None, np.ones_like(is_invalid))
            lengths = pc.list_value_length(cells).fill_null(-1).to_numpy()
            if (is_invalid := is_invalid | _reduce_to_rows(lengths != size, len(is_invalid))).any():
                return ParseResult(None, is_invalid)
            cells = cells.flatten()
        values = cells.cast(self.dtype, safe=self.dtype != "float32").to_numpy(zero_copy_only=False)
        is_invalid = _reduce_to_rows(~np.isfinite(values), len(is_invalid))
        return ParseResult(
            values.reshape(len(is_invalid), *self.shape), is_invalid | (not values.size)
        )


def _reduce_to_rows(flags: Array, row_count: int) -> Array:
    """Reduces the flat element mask `flags` to a mask of `row_count` rows."""
    return np.asarray(flags.reshape(row_count, len(flags) // max(row_count, 1)).any(axis=1))


def _infer_storage_dtype(elements: Any) -> str:
    if pa.types.is_integer(elements.type):
        return "uint8" if elements.type == pa.uint8() else "int32"
    return "float32"
