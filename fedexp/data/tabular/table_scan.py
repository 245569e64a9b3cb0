"""Parses a table's blocks into typed columns on disk, with another pass if a type is revised."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedexp.core.errors import UsageError
from fedexp.core.resource_limits import count_usable_cores
from fedexp.data.columns import normalize_column_name
from fedexp.data.tabular.column_parsers import CategoryParser
from fedexp.data.tabular.column_scanner import ColumnScanner
from fedexp.data.tabular.numbers import NumberParser
from fedexp.data.tabular.row_blocks import RowBlock, find_column, is_unnamed, to_arrow_cells
from fedexp.data.tabular.row_checks import RowValidator
from fedexp.data.tabular.type_inference import ParseOptions, serialize_parser

MAX_PASSES = 4
BlockReader = Callable[[], Iterator[RowBlock]]


@dataclass(frozen=True)
class ColumnRoles:
    """The role of each column, and the options for parsing the cells.

    Attributes:
        features: If None, every column that has no other role and is not in `ignore`.
        has_class_indices: Whether an integer label is a class index.
        has_user_label: Whether the user chose the label column, and not the file format.
    """

    label: str | None = None
    client: str | None = None
    group: str | None = None
    features: Sequence[str] | None = None
    ignore: Sequence[str] = ()
    weight: str | None = None
    has_class_indices: bool = False
    has_user_label: bool = False
    parse_options: ParseOptions = field(default_factory=ParseOptions)

    @property
    def required_columns(self) -> dict[str, str]:
        """The role of each column that every file must have."""
        roles = dict.fromkeys(self.features or (), "feature")
        for role in ("weight", "group", "client", "label"):
            if name := getattr(self, role):
                roles[name] = role
        return roles

    def check_required_columns(self, columns: Collection[str], file: str) -> None:
        """Raises if `columns`, the columns of `file`, lack a required column."""
        for name, role in self.required_columns.items():
            find_column(name, columns, file, "features" if role == "feature" else role)


def scan_table(
    output_directory: Path, splits: Mapping[str, BlockReader], roles: ColumnRoles
) -> None:
    """Parses each split, and writes `SPLIT.arrow` and `table.json` to `output_directory`.

    Args:
        splits: For each split name, a function that yields its blocks. It is called once per pass.
    """
    table_scanner = _TableScanner(roles)
    with ThreadPoolExecutor(min(count_usable_cores(), 8)) as pool:
        for _ in range(MAX_PASSES):
            table_scanner.start_pass()
            row_counts = {
                name: table_scanner.write_split(
                    output_directory / f"{name}.arrow", read_blocks, pool
                )
                for name, read_blocks in splits.items()
            }
            table_scanner.finish_pass()
            if not table_scanner.is_revised:
                break
        else:
            name = next(
                name for name, scanner in table_scanner.scanners.items() if scanner.is_revised
            )
            raise UsageError(f"The column '{name}' mixes several formats. Use one format.")
    columns = {name: _describe_column(scanner) for name, scanner in table_scanner.scanners.items()}
    metadata = {
        "row_counts": row_counts,
        "columns": columns,
        "unused": list(table_scanner.unused_columns),
        "unlabelled_count": table_scanner.unlabelled_count,
        "first_unlabelled_row": table_scanner.first_unlabelled_row,
        "notes": list(table_scanner.notes),
    }
    (output_directory / "table.json").write_text(json.dumps(metadata))


class _TableScanner:
    """The state of a scan: one `ColumnScanner` for each column in use."""

    def __init__(self, roles: ColumnRoles) -> None:
        self._roles = roles
        self.scanners: dict[str, ColumnScanner] = {}
        self.unused_columns: dict[str, None] = {}

    def start_pass(self) -> None:
        self.unlabelled_count, self.first_unlabelled_row = 0, ""
        self._columns_by_file: dict[str, set[str]] = {}
        self._has_new_columns = False
        self._row_validators: list[RowValidator] = []
        self.notes: dict[str, None] = {}
        for scanner in self.scanners.values():
            scanner.start_pass()

    @property
    def is_revised(self) -> bool:
        return self._has_new_columns or any(
            scanner.is_revised for scanner in self.scanners.values()
        )

    def write_split(self, path: Path, read_blocks: BlockReader, pool: ThreadPoolExecutor) -> int:
        """Parses the blocks of one split, writes the labelled rows to `path`, and counts them."""
        writer, row_count = None, 0
        self._row_validators.append(validator := RowValidator())
        for block in read_blocks():
            self.notes |= dict.fromkeys(block.notes)
            self._register_columns(block)
            results = pool.map(
                ColumnScanner.parse_block, self.scanners.values(), [block] * len(self.scanners)
            )
            parsed = dict(zip(self.scanners, results, strict=True))
            if self.is_revised:  # the rest of this pass only looks for further revisions
                continue
            columns = {
                name: to_arrow_cells(values) if isinstance(values, np.ndarray) else values
                for name, (values, _) in parsed.items()
            }
            batch = pa.record_batch(columns)
            is_labelled = self._find_labelled_rows(
                block, {name: is_missing for name, (_, is_missing) in parsed.items()}
            )
            if self._roles.has_user_label:
                validator.add_block(
                    block,
                    {self.scanners[name]: values for name, (values, _) in parsed.items()},
                    is_labelled,
                )
            if not is_labelled.all():
                batch = batch.filter(is_labelled)
            writer = writer or pa.ipc.new_file(path, batch.schema)
            writer.write(batch)
            row_count += len(batch)
        if writer:
            writer.close()
        for scanner in self.scanners.values():
            if isinstance(scanner.parser, CategoryParser):
                scanner.categories.freeze_names()
        return row_count

    def finish_pass(self) -> None:
        """Checks that all files have the same columns, and resolves ambiguous formats."""
        if not self._columns_by_file:
            raise UsageError("The data has no rows.")
        all_columns = {
            path
            for names in self._columns_by_file.values()
            for column in names
            for path in _list_column_paths(column)
        }
        for file, columns in self._columns_by_file.items():
            self._roles.check_required_columns(columns, file)
            for name in self.scanners:
                find_column(name, columns, file)
        for key, configured_names in (
            ("ignore", self._roles.ignore),
            ("types", self._roles.parse_options.types),
        ):
            for name in configured_names:
                find_column(name, all_columns, next(iter(self._columns_by_file)), key)
        marks_by_file: dict[str, set[str]] = {}
        for marks in (scanner.decimal_marks for scanner in self.scanners.values()):
            for file, mark in marks.proven_marks.items() if marks else ():
                marks_by_file.setdefault(file, set()).add(mark)
        for scanner in self.scanners.values():
            scanner.finish_pass(marks_by_file)
        for validator in () if self.is_revised else self._row_validators:
            validator.check_files()

    def _register_columns(self, block: RowBlock) -> None:
        """Creates a scanner for each new column of `block` that is in use."""
        is_first_block = not self._columns_by_file
        file_columns = self._columns_by_file.setdefault(block.file, set())
        if block.cells.keys() <= file_columns:
            return
        file_columns.update(block.cells)

        def resolve_name(name: str) -> str:
            return name if name in block.cells else normalize_column_name(name)

        roles, parse_options = self._roles, self._roles.parse_options
        roles_by_column = {
            resolve_name(name): role for name, role in roles.required_columns.items()
        }
        if is_first_block and roles_by_column.keys().isdisjoint(block.cells):
            roles.check_required_columns(block.cells, block.file)
        types = {
            resolve_name(name): column_type
            for name, column_type in {**(block.types or {}), **parse_options.types}.items()
        }
        ignored = set(map(resolve_name, roles.ignore))
        for name in block.cells:
            if name in self.scanners or name in self.unused_columns:
                continue
            is_usable = ignored.isdisjoint(_list_column_paths(name)) and not is_unnamed(name)
            if name in roles_by_column or (roles.features is None and is_usable):
                role = roles_by_column.get(name, "feature")
                self.scanners[name] = ColumnScanner(name, role, types.get(name), parse_options)
                self._has_new_columns |= not is_first_block
            else:
                self.unused_columns[name] = None

    def _find_labelled_rows(self, block: RowBlock, missing_masks: Mapping[str, Any]) -> Any:
        """Returns a mask of the labelled rows. Raises if one lacks a client, group or weight."""
        is_labelled = np.ones(len(block.row_numbers), bool)
        for scanner in sorted(self.scanners.values(), key=lambda s: s.role != "label"):
            if (
                scanner.role == "feature"
                or not (is_missing := missing_masks[scanner.name] & is_labelled).any()
            ):
                continue
            location = block.describe_row(int(is_missing.argmax()))
            if scanner.role != "label":
                raise UsageError(
                    f"{location} has a missing value in '{scanner.name}', the {scanner.role} "
                    "column. If a string such as NA is a name, set "
                    f"dataset.types={{{scanner.name}:code}}."
                )
            self.unlabelled_count += int(is_missing.sum())
            self.first_unlabelled_row = self.first_unlabelled_row or location
            is_labelled &= ~is_missing
        return is_labelled


def _list_column_paths(name: str) -> list[str]:
    """Returns `name` and its prefixes: `address` and `address.city` for `address.city`."""
    return list(accumulate(name.split("."), "{}.{}".format))


def _describe_column(scanner: ColumnScanner) -> dict[str, Any]:
    """Returns the metadata of the column of `scanner`, as stored in `table.json`."""
    is_category = isinstance(scanner.parser, CategoryParser)
    is_integer = isinstance(scanner.parser, NumberParser) and not scanner.has_fractions
    return {
        "header": getattr(scanner.name, "header", scanner.name),
        "role": scanner.role,
        "kind": scanner.parser.kind,
        "parser_spec": serialize_parser(scanner.get_parser_to_save()),
        "is_declared": bool(scanner.declared_type),
        "missing_count": scanner.missing_count,
        "integer_span": max(0, scanner.max_value - scanner.min_value + 1) if is_integer else 0,
        "text_bytes": scanner.text_bytes,
        "values": scanner.categories.names if is_category else [],
        "is_ordered": is_category and scanner.categories.is_ordered,
    }
