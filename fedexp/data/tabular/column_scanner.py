"""Parses one column block by block, and infers a new parser if a later row does not fit."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from math import inf
from typing import Any

import numpy as np
import pyarrow as pa

from fedexp.core.errors import UsageError
from fedexp.core.types.values import Array
from fedexp.data.tabular.categories import CategoryIndex
from fedexp.data.tabular.column_parsers import (
    ArrayParser,
    CategoryParser,
    ParseResult,
    TextParser,
    is_text,
)
from fedexp.data.tabular.date_orders import DateOrderChecker
from fedexp.data.tabular.dates import DateParser
from fedexp.data.tabular.decimal_marks import DecimalMarkResolver, parse_native_column
from fedexp.data.tabular.image_cells import ImageParser
from fedexp.data.tabular.numbers import NumberParser
from fedexp.data.tabular.row_blocks import RowBlock
from fedexp.data.tabular.type_inference import (
    ColumnParser,
    ParseOptions,
    deserialize_parser,
    infer_parsers,
)

_SAMPLE_SIZE = 500
# Small, so that a few strings cannot make a number column categorical.
_MAX_SAMPLED_INVALID_CELLS = 10


class ColumnScanner:
    """Infers the parser of the column `name`, applies it, and collects the column's statistics.

    Attributes:
        role: `feature`, `label`, `client`, `group` or `weight`.
        declared_type: The column's entry in `dataset.types`, or the type that its format implies.
        alternative_parsers: Other date parsers that fit every cell so far.
        is_revised: Whether the parser changed during this pass, so that another pass is needed.
    """

    def __init__(
        self, name: str, role: str, declared_type: str | None, parse_options: ParseOptions
    ) -> None:
        self.name = name
        self.role = role
        self.declared_type = declared_type
        self._parse_options = parse_options
        self._is_fixed = name in parse_options.parser_specs
        self.parser: ColumnParser = (
            deserialize_parser(parse_options.parser_specs[name])
            if self._is_fixed
            else NumberParser()
        )
        self.alternative_parsers: list[ColumnParser] = []
        self._sample: Any = None
        self._ambiguous_cell = ""
        self.decimal_marks: DecimalMarkResolver | None = None
        self.start_pass()

    def start_pass(self) -> None:
        """Resets the statistics before a pass over the files."""
        self.missing_count, self.is_revised, self.has_fractions = 0, False, False
        self.min_value, self.max_value, self.text_bytes = inf, -inf, 0
        self._categories: CategoryIndex | None = None
        self._date_orders = DateOrderChecker(self.name)

    @property
    def categories(self) -> CategoryIndex:
        if self._categories is None:
            is_id = self.role in ("client", "group")
            max_ambiguous_length = (
                0 if self.declared_type or self._is_fixed else inf if is_id else 2
            )
            self._categories = CategoryIndex(
                self.name, self.parser == CategoryParser(True), max_ambiguous_length
            )
        return self._categories

    def parse_block(self, block: RowBlock) -> tuple[Any, Array]:
        """Returns the column's parsed values in `block`, and a mask of the missing ones."""
        cells = block.cells.get(self.name, pa.nulls(len(block.row_numbers), pa.string()))
        try:
            values = self._parse_cells(cells, block)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise UsageError(
                f"The column '{self.name}' of {block.file} has the type {cells.type}, which "
                f"cannot be parsed: {error}. Exclude it with dataset.ignore=[{self.name}]."
            ) from error
        if isinstance(self.parser, CategoryParser):
            if pa.types.is_dictionary(cells.type) and cells.type.ordered:
                self.categories.set_ordered_values(cells.dictionary.cast(pa.string()).to_pylist())
            values = self.categories.encode_cells(values, block)
            is_missing = values < 0
        elif isinstance(self.parser, NumberParser | DateParser):
            is_missing = np.isnan(values)
            self.has_fractions = self.has_fractions or bool(
                (values != np.trunc(values))[~is_missing].any()
            )
            self.min_value = float(np.fmin.reduce(values, initial=self.min_value))
            self.max_value = float(np.fmax.reduce(values, initial=self.max_value))
        else:
            self.text_bytes += cells.nbytes * isinstance(self.parser, TextParser)
            is_missing = cells.is_null().to_numpy(zero_copy_only=False)
        self.missing_count += int(is_missing.sum())
        return values, is_missing

    def finish_pass(self, marks_by_file: Mapping[str, Collection[str]]) -> None:
        """Resolves ambiguous decimal marks, and raises if the date order is ambiguous.

        Args:
            marks_by_file: The decimal marks that any column has proven in each file.
        """
        if self.alternative_parsers:
            raise UsageError(
                f"{self._ambiguous_cell}, which could have the day or the month first. "
                "Set dataset.dates=day_first or month_first."
            )
        if not self.is_revised:
            self._date_orders.check_files()
        if marks := self.decimal_marks:
            marks.resolve_ambiguous_files(marks_by_file)
            self.is_revised |= marks.needs_another_pass
            marks.needs_another_pass = False

    def get_parser_to_save(self) -> ColumnParser:
        """Returns the parser to store with the model.

        It has a decimal comma if any file does, so that `aggregator=dp` can reject the inference.
        """
        if isinstance(self.parser, NumberParser) and self.decimal_marks:
            return replace(self.parser, decimal="," if self.decimal_marks.has_comma else ".")
        return self.parser

    def _parse_cells(self, cells: Any, block: RowBlock) -> Any:
        if not self._is_fixed and (self._sample is None or not len(self._sample)):
            present_cells = cells.drop_null()
            sample_indices = np.linspace(
                0, len(present_cells) - 1, min(len(present_cells), _SAMPLE_SIZE)
            ).astype(np.int64)
            self._revise_parser(present_cells.take(sample_indices), block)
        values, is_invalid = self._apply_parser(cells, block)
        if is_invalid.any() and not self._is_fixed:
            self._revise_parser(cells.filter(is_invalid)[:_MAX_SAMPLED_INVALID_CELLS], block)
            values, is_invalid = self._apply_parser(cells, block)
        if is_invalid.any():
            raise self._create_invalid_cell_error(cells, block, int(is_invalid.argmax()))
        if isinstance(self.parser, DateParser) and not (
            self._is_fixed or self._parse_options.dates
        ):
            self._date_orders.add_block(self.parser, cells, values, block.file)
        for alternative in list(self.alternative_parsers):
            alternative_values, is_invalid = alternative.parse_cells(cells)
            if is_invalid.any():
                self.alternative_parsers.remove(alternative)
            elif (
                not self._ambiguous_cell
                and (differs := np.abs(alternative_values - values) > 0).any()
            ):
                index = int(differs.argmax())
                self._ambiguous_cell = (
                    f"{block.describe_row(index)} has '{cells[index]}' in '{self.name}'"
                )
        return values

    def _apply_parser(self, cells: Any, block: RowBlock) -> ParseResult:
        parser = self.parser
        if not (isinstance(parser, NumberParser) and is_text(cells)):
            return parser.parse_cells(cells)
        if self.name in block.native_columns:
            return parse_native_column(parser, cells, self._parse_options.decimal)
        if self._parse_options.decimal:
            return replace(parser, decimal=self._parse_options.decimal).parse_cells(cells)
        if self.decimal_marks is None:
            magnitude = self._parse_options.magnitudes.get(self.name)
            self.decimal_marks = DecimalMarkResolver(self.name, parser.decimal, magnitude)
        parsed = self.decimal_marks.parse_cells(parser, cells, block)
        if not (self._is_fixed or parsed.is_invalid.any()):
            self.decimal_marks.check_consistency(cells, parsed.values, block)
        return parsed

    def _revise_parser(self, new_cells: Any, block: RowBlock) -> None:
        """Adds `new_cells` to the sample, and infers the parser again."""
        is_first = self._sample is None
        can_concatenate = not is_first and self._sample.type == new_cells.type
        self._sample = pa.concat_arrays([self._sample, new_cells]) if can_concatenate else new_cells
        if self.role in ("client", "group"):
            self.parser = CategoryParser(self.declared_type == "code")
            return
        parse_options = self._parse_options
        if self.name in block.native_columns:
            parse_options = replace(parse_options, decimal=".")
        parser, *alternative_parsers = infer_parsers(
            self.name, self._sample, self.declared_type, parse_options
        )
        self.alternative_parsers = [] if isinstance(parser, NumberParser) else alternative_parsers
        if self.role == "label" and isinstance(parser, TextParser):
            parser = CategoryParser()
        if parser != self.parser:
            self.parser, self.is_revised, self._categories = parser, not is_first, None
            self.decimal_marks = None

    def _create_invalid_cell_error(self, cells: Any, block: RowBlock, index: int) -> UsageError:
        location, parser = block.describe_row(index), self.parser
        if isinstance(parser, ImageParser):
            return UsageError(f"{location} {parser.describe_invalid_cell(cells[index:][:1])}")
        if isinstance(parser, ArrayParser):
            return UsageError(
                f"{location} has a missing or non-finite value in '{self.name}', or does not have "
                f"the shape {parser.shape} of the other rows."
            )
        cell = cells[index].as_py()
        hint = f", or set dataset.types={{{self.name}:category}}" * is_text(cells)
        return UsageError(
            f"{location} has {str(cell)[:60]!r} in '{self.name}', where the other rows have "
            f"{parser.kind}s{_describe_format(parser)}. Correct or clear the cell{hint}."
        )


def _describe_format(parser: ColumnParser) -> str:
    """Describes the format that `parser` expects, for an error message."""
    if isinstance(parser, NumberParser):
        unit = f" in {parser.unit}" if parser.unit else ""
        return f"{unit} with a decimal comma" if parser.decimal == "," else unit
    if isinstance(parser, DateParser):
        year_note = ", whose years from 40 to 68 need four digits" if "%y" in parser.format else ""
        return f" like {parser.format}{year_note}"
    return ""
