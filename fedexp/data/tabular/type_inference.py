"""Infers a column's parser from a sample of its cells, and serialises parsers."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedexp.data.tabular.column_parsers import (
    ArrayParser,
    CategoryParser,
    TextParser,
    is_list_type,
    is_text,
    replace_missing_with_null,
    trim_whitespace,
)
from fedexp.data.tabular.dates import (
    SERIAL_FORMAT,
    DateParser,
    infer_numeric_date_format,
    list_date_parsers,
)
from fedexp.data.tabular.image_cells import ImageParser, is_encoded_file_type
from fedexp.data.tabular.numbers import NumberParser, list_number_parsers

ColumnParser = NumberParser | DateParser | CategoryParser | TextParser | ArrayParser | ImageParser
# The tags are stored in `preprocessing.json`, so they must not change.
_PARSER_CLASSES: dict[str, Callable[..., ColumnParser]] = {
    "Number": NumberParser,
    "Date": DateParser,
    "Category": CategoryParser,
    "Text": TextParser,
    "Dense": ArrayParser,
    "Picture": ImageParser,
}
_PARSER_TAGS = {parser_class: tag for tag, parser_class in _PARSER_CLASSES.items()}
_NEAR_MISS_PATTERN = r"^([<>≤≥]=? ?[\d.,]+|\d\d?[-/.]\d\d?[-/.][4-6]\d)$"
_DECLARED_PARSERS: dict[str | None, ColumnParser] = {
    "category": CategoryParser(),
    "code": CategoryParser(is_exact=True),
    "text": TextParser(),
}


@dataclass(frozen=True)
class ParseOptions:
    """The user's settings for parsing cells.

    Attributes:
        types: The declared type of each column, from `dataset.types`.
        decimal: The decimal mark, or None to infer it.
        dates: `day_first`, `month_first`, or None to infer the order.
        image_size: The (height, width) to resize images to.
        parser_specs: At prediction time, the serialised parser of each training column.
        magnitudes: At prediction time, the log10 of a typical value of each number column.
    """

    types: Mapping[str, str] = field(default_factory=dict)
    decimal: str | None = None
    dates: str | None = None
    image_size: tuple[int, int] | None = None
    parser_specs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    magnitudes: Mapping[str, float] = field(default_factory=dict)


def serialize_parser(parser: ColumnParser) -> dict[str, Any]:
    """Returns the JSON form of `parser`, which `deserialize_parser` reads."""
    return {"class": _PARSER_TAGS[type(parser)], **asdict(parser)}


def deserialize_parser(parser_spec: Mapping[str, Any]) -> ColumnParser:
    fields = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in parser_spec.items()
        if key != "class"
    }
    return _PARSER_CLASSES[parser_spec["class"]](**fields)


def infer_parsers(
    name: str, sample: Any, declared_type: str | None, parse_options: ParseOptions
) -> list[ColumnParser]:
    """Returns the parser that fits the most cells in `sample` of the column `name`.

    Further entries fit equally well, but give a different value for some cell.
    """
    arrow_type = sample.type
    if is_encoded_file_type(arrow_type):
        return [ImageParser.from_sample(sample, parse_options.image_size)]
    if is_list_type(arrow_type) or isinstance(arrow_type, pa.FixedShapeTensorType):
        return [ArrayParser.from_sample(sample)]
    if declared_type in _DECLARED_PARSERS:
        return [_DECLARED_PARSERS[declared_type]]
    if pa.types.is_timestamp(arrow_type) or pa.types.is_date(arrow_type):
        return [DateParser()]
    if (
        pa.types.is_boolean(arrow_type)
        or pa.types.is_dictionary(arrow_type)
        or pa.types.is_time(arrow_type)
    ):
        return [CategoryParser()]
    parsers: list[ColumnParser] = (
        _infer_string_parsers(sample, declared_type, parse_options)
        if is_text(sample)
        else [NumberParser()]
    )
    if parsers == [NumberParser()] and declared_type != "number":
        date_format = infer_numeric_date_format(
            "date" if declared_type else name, NumberParser().parse_cells(sample).values
        )
        return (
            [DateParser(date_format or SERIAL_FORMAT)] if date_format or declared_type else parsers
        )
    return parsers


def _infer_string_parsers(
    sample: Any, declared_type: str | None, parse_options: ParseOptions
) -> list[ColumnParser]:
    cells = replace_missing_with_null(trim_whitespace(sample)).drop_null()
    if not declared_type and _are_codes(cells):
        return [CategoryParser()]
    date_parsers = (
        []
        if declared_type == "number"
        else list_date_parsers(cells, parse_options.dates, bool(declared_type))
    )
    if pc.all(pc.utf8_is_digit(cells), min_count=0).as_py() and not (date_parsers and len(cells)):
        return [NumberParser(parse_options.decimal or ".")]
    candidates: list[ColumnParser] = [
        *date_parsers,
        *list_number_parsers(cells, parse_options.decimal),
    ]
    results = {parser: parser.parse_cells(cells) for parser in candidates}
    min_invalid_count = min(result.is_invalid.sum() for result in results.values())
    # If some cells are valid, cells like <5 or 1/1/45 are errors and do not imply a category.
    near_miss_count = pc.match_substring_regex(cells, _NEAR_MISS_PATTERN).true_count * (
        min_invalid_count < len(cells)
    )
    if not declared_type and 2 * (min_invalid_count - near_miss_count) >= len(cells):
        distinct_count = len(cells.unique())
        is_mostly_unique = (
            distinct_count > max(50, len(cells) / 2) or distinct_count == len(cells) > 10
        )
        return [TextParser() if is_mostly_unique else CategoryParser()]
    best_parser, *tied_parsers = (
        parser for parser, result in results.items() if result.is_invalid.sum() == min_invalid_count
    )
    values = results[best_parser].values
    return [
        best_parser,
        *(
            parser
            for parser in tied_parsers
            if not np.array_equal(results[parser].values, values, True)
        ),
    ]


def _are_codes(cells: Any) -> bool:
    """Whether `cells` are digit strings of one width, some with a leading zero, like postcodes."""
    widths = pc.utf8_length(cells).unique().to_pylist()
    is_padded = len(widths) == 1 and widths[0] > 2 and pc.any(pc.starts_with(cells, "0")).as_py()
    return bool(is_padded and pc.all(pc.utf8_is_digit(cells)).as_py())
