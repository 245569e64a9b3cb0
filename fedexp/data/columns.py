"""Typed feature columns, not yet scaled or encoded, which are read in chunks of rows."""

import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Literal, NamedTuple, Self

from fedexp.core.types.values import Array
from fedexp.data.io.memory_maps import release_mapped_pages

CHUNK_ELEMENTS = 2**22

ColumnKind = Literal["number", "date", "category", "text", "image", "array"]
ColumnChunk = Mapping[str, Any]


@dataclass(frozen=True)
class Column:
    """The metadata of a feature column.

    In a chunk, text is an Arrow array, and every other kind is a NumPy array. A number, or a date
    in days since 1970, is NaN if missing. A category is an index into `values`, or -1 if missing.
    An image has unsigned integer pixels.

    Attributes:
        name: The column's key in a chunk.
        kind: The type of its values.
        values: The names of the categories.
        parser_spec: The settings with which its cells were parsed. `None` if read as an array.
        bit_depth: The bits per pixel of an image that was read as an array.
    """

    name: str
    kind: ColumnKind
    values: Sequence[str] = ()
    parser_spec: Mapping[str, Any] | None = None
    bit_depth: int = 8


class RepeatedIdentifier(NamedTuple):
    """An identifier column in which a value occurs in several rows.

    Attributes:
        column: The column's name.
        codes: An integer, or -1 if missing, for each training row and then each test row.
        is_person: Whether it identifies the person that a row describes.
    """

    column: str
    codes: Array
    is_person: bool


@dataclass(frozen=True)
class ChunkedColumns:
    """Feature columns that need not fit in memory.

    Attributes:
        columns: The metadata of each column.
        row_count: The number of rows in all chunks together.
        read_chunks: Returns a new iterator over the chunks, in row order.
        repeated_identifiers: Columns that are not features, but restrict how rows are held out.
    """

    columns: Sequence[Column]
    row_count: int
    read_chunks: Callable[[], Iterator[ColumnChunk]]
    repeated_identifiers: Sequence[RepeatedIdentifier] = ()

    @classmethod
    def from_array(cls, x: Array, kind: ColumnKind = "array", name: str = "x") -> Self:
        """Wraps `x` as the single column `name`."""
        return cls.from_arrays({name: x}, kind)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], kind: ColumnKind = "array") -> Self:
        """Wraps equally long `arrays`. Memory-mapped pages are released after each chunk."""
        row_count = len(next(iter(arrays.values())))
        elements_per_row = sum(prod(array.shape[1:]) for array in arrays.values())
        chunk_size = max(1, CHUNK_ELEMENTS // max(1, elements_per_row))

        def read_chunks() -> Iterator[ColumnChunk]:
            for start in range(0, row_count, chunk_size):
                yield {name: array[start : start + chunk_size] for name, array in arrays.items()}
                for array in arrays.values():
                    release_mapped_pages(array)

        return cls([Column(name, kind) for name in arrays], row_count, read_chunks)

    def __len__(self) -> int:
        return self.row_count

    def iterate_chunks(self, max_rows: int | None = None) -> Iterator[tuple[slice, ColumnChunk]]:
        """Yields `(row range, chunk)` pairs, with at most `max_rows` rows in each chunk."""
        offset = 0
        for chunk in self.read_chunks():
            row_count = len(chunk[self.columns[0].name])
            chunk_size = max_rows or max(row_count, 1)
            for start in range(0, row_count, chunk_size):
                stop = min(start + chunk_size, row_count)
                yield (
                    slice(offset + start, offset + stop),
                    {name: column[start:stop] for name, column in chunk.items()},
                )
            offset += row_count


class ColumnName(str):
    """A normalized column name. `header` is its original spelling in the file."""

    header: str


def normalize_column_name(name: str) -> str:
    """Returns `name` case-folded and with `_` for whitespace: `Visit date` is `visit_date`."""
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())
