"""Opens a scanned table as a dataset, and selects its feature columns."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedexp.core.errors import UsageError
from fedexp.core.types.values import Array
from fedexp.data.columns import ChunkedColumns, Column, ColumnChunk, RepeatedIdentifier
from fedexp.data.dataset import Dataset, DatasetSource, Examples
from fedexp.data.io.cache import check_disk_space, open_cached
from fedexp.data.io.file_discovery import get_natural_sort_key
from fedexp.data.tabular.identifier_search import RowContext, find_identifiers
from fedexp.data.tabular.label_codes import check_label_codes
from fedexp.data.tabular.row_blocks import find_column
from fedexp.data.tabular.table_scan import BlockReader, ColumnRoles, scan_table
from fedexp.data.tabular.value_indexing import are_class_indices, encode_labels, sort_categories
from fedexp.data.text import TokenizerConfig

_EXCLUSIVE_KINDS = ("image", "text")
_IDENTIFIER_REASON = "it is an identifier (to use it, give its type in dataset.types)"


def create_table_source(
    files: Sequence[Path],
    splits: Mapping[str, BlockReader],
    roles: ColumnRoles,
    settings: Any,
    tokenize: TokenizerConfig | None = None,
    notes: Sequence[str] = (),
) -> DatasetSource:
    """Returns a source that scans a table on first use and caches the result.

    Args:
        files: The input files. A change to any of them invalidates the cache entry.
        splits: The block reader of `train`, and optionally of `test`.
        roles: The role of each column.
        settings: Everything else that the blocks depend on, for the cache key.
        tokenize: The dataset's default tokenizer settings.
        notes: Messages for the data report.
    """

    def build_cache_entry(directory: Path) -> None:
        check_disk_space(directory, sum(file.stat().st_size for file in files), "Reading the data")
        scan_table(directory, splits, roles)

    def load_dataset() -> Dataset:
        table = open_cached(files, (roles, settings), build_cache_entry, ScannedTable)
        dataset = table.to_dataset(roles, files, tokenize or TokenizerConfig())
        dataset.report["notes"] += notes
        return dataset

    return DatasetSource(files, load_dataset)


class ScannedTable:
    """The typed columns that `scan_table` wrote to `directory`."""

    def __init__(self, directory: Path) -> None:
        self._metadata = json.loads((directory / "table.json").read_bytes())
        self._columns: dict[str, Any] = self._metadata["columns"]
        self._row_counts: dict[str, int] = self._metadata["row_counts"]
        for split, row_count in self._row_counts.items():
            if not row_count:
                qualifier = " that have a label" * bool(self._metadata["unlabelled_count"])
                raise UsageError(f"The data has no {split} rows{qualifier}.")
        self._handles = {
            split: pa.OSFile(str(directory / f"{split}.arrow")) for split in self._row_counts
        }
        self._readers = {split: pa.ipc.open_file(handle) for split, handle in self._handles.items()}

    def get_features(self, split: str, names: Sequence[str]) -> ChunkedColumns:
        """Returns the columns `names` of `split`, which are read lazily."""
        column_metadata = [self._columns[name] for name in names]
        columns = [
            Column(name, metadata["kind"], metadata["values"], metadata["parser_spec"])
            for name, metadata in zip(names, column_metadata, strict=True)
        ]
        return ChunkedColumns(
            columns, self._row_counts[split], lambda: self._read_chunks(split, names)
        )

    def to_dataset(
        self, roles: ColumnRoles, files: Sequence[Path], tokenize: TokenizerConfig
    ) -> Dataset:
        """Selects the features, indexes the labels and clients, and returns the dataset."""
        columns_by_role = {
            role: find_column(name, self._columns, "The data")
            for role in ("label", "client", "group", "weight")
            if (name := getattr(roles, role))
        }
        role_values = {
            split: self._read_role_columns(split, columns_by_role) for split in self._readers
        }
        identifiers, repeated = self._find_identifiers(roles, columns_by_role, role_values)
        features, exclusion_reasons = self._select_features(roles, identifiers)
        if [*features, *columns_by_role.values()].count(columns_by_role.get("label", "")) > 1:
            raise UsageError(
                f"'{columns_by_role['label']}' is the label, so it can have no other role."
            )
        kinds = {self._columns[name]["kind"] for name in features}
        if (
            "weight" in columns_by_role
            and self._columns[columns_by_role["weight"]]["kind"] != "number"
        ):
            raise UsageError(
                f"dataset.weight must name a number column, "
                f"but '{columns_by_role['weight']}' is not one."
            )
        labels = [np.empty((row_count, 0)) for row_count in self._row_counts.values()]
        class_names: list[str] | None = None
        if "label" in columns_by_role:
            raw_labels = [columns["label"] for columns in role_values.values()]
            has_class_indices = roles.has_class_indices or (
                not kinds.isdisjoint(_EXCLUSIVE_KINDS)
                and are_class_indices(np.concatenate(raw_labels))
            )
            labels, class_names = encode_labels(
                raw_labels, self._columns[columns_by_role["label"]], has_class_indices
            )
        client_names, client_ranks = (
            sort_categories(self._columns[columns_by_role["client"]])
            if "client" in columns_by_role
            else (None, None)
        )
        examples = [
            Examples(
                replace(self.get_features(split, features), repeated_identifiers=repeated),
                y,
                None if client_ranks is None else client_ranks[columns["client"]],
                columns.get("group"),
                client_names,
                columns.get("weight"),
            )
            for (split, columns), y in zip(role_values.items(), labels, strict=True)
        ]
        has_client_classes = roles.has_user_label and class_names and client_names
        if has_client_classes and not self._columns[columns_by_role["label"]]["is_declared"]:
            client_indices = np.concatenate([np.asarray(split.clients) for split in examples])
            check_label_codes(
                columns_by_role["label"],
                np.concatenate(labels),
                class_names or (),
                client_indices,
                client_names or (),
            )
        is_regression = "label" in columns_by_role and class_names is None and labels[0].ndim == 1
        report = self._build_report(files, features, exclusion_reasons)
        test = examples[1] if len(examples) > 1 else None
        label_name = columns_by_role.get("label") if roles.has_user_label else None
        scales_label = is_regression and not roles.has_class_indices
        return Dataset(examples[0], test, class_names, scales_label, tokenize, report, label_name)

    def _read_chunks(self, split: str, names: Sequence[str]) -> Iterator[ColumnChunk]:
        file = self._readers[split]
        for batch in map(file.get_batch, range(file.num_record_batches)):
            cells = dict(zip(batch.schema.names, batch.columns, strict=True))
            if len(batch):
                yield {name: _to_numpy(cells[name]) for name in names}

    def _read_role_columns(
        self, split: str, columns_by_role: Mapping[str, str]
    ) -> dict[str, Array]:
        """Reads each role's column of `split`. Chunks are copied, as a view retains its batch."""
        chunks = [
            {name: cells.copy() for name, cells in chunk.items()}
            for chunk in self._read_chunks(split, list(columns_by_role.values()))
        ]
        return {
            role: np.concatenate([chunk[name] for chunk in chunks])
            for role, name in columns_by_role.items()
        }

    def _read_columns(self, names: Sequence[str]) -> dict[str, Any]:
        """Returns the Arrow columns `names`, with the training rows before the test rows."""
        tables = []
        for split, handle in self._handles.items():
            indices = list(map(self._readers[split].schema.get_field_index, names))
            options = pa.ipc.IpcReadOptions(included_fields=indices)
            tables.append(pa.ipc.open_file(handle, options=options).read_all())
        table = pa.concat_tables(tables)
        return {name: table[name] for name in names}

    def _find_identifiers(
        self,
        roles: ColumnRoles,
        columns_by_role: Mapping[str, str],
        role_values: Mapping[str, Mapping[str, Array]],
    ) -> tuple[list[str], list[RepeatedIdentifier]]:
        if roles.features is not None or not roles.has_user_label:
            return [], []
        values_by_role = {
            role: np.concatenate([values[role] for values in role_values.values()])
            for role in columns_by_role
        }
        label_kind = (
            self._columns[columns_by_role["label"]]["kind"] if "label" in columns_by_role else None
        )
        context = RowContext(
            np.repeat(np.arange(len(role_values), dtype=np.int8), list(self._row_counts.values())),
            values_by_role.get("client"),
            values_by_role.get("group"),
            values_by_role["label"] if label_kind in ("category", "number") else None,
            has_classes=label_kind == "category",
        )
        columns = {
            name: metadata
            for name, metadata in self._columns.items()
            if metadata["role"] == "feature"
        }
        return find_identifiers(columns, self._read_columns, context)

    def _select_features(
        self, roles: ColumnRoles, identifiers: Sequence[str]
    ) -> tuple[list[str], dict[str, str]]:
        """Returns the feature names, and the reason for each excluded column.

        Unless `roles.features` lists them, the features are sorted by name.
        """
        columns, exclusion_reasons = self._columns, {}
        if roles.features is not None:
            names = [find_column(name, columns, "The data") for name in roles.features]
        else:
            names = sorted(
                (n for n in columns if columns[n]["role"] == "feature"), key=get_natural_sort_key
            )
            row_count = sum(self._row_counts.values()) + self._metadata["unlabelled_count"]
            exclusion_reasons = {
                name: "it is empty" for name in names if columns[name]["missing_count"] == row_count
            }
            exclusion_reasons |= dict.fromkeys(identifiers, _IDENTIFIER_REASON)
            names = [name for name in names if name not in exclusion_reasons]
            exclusive_features = [n for n in names if columns[n]["kind"] == "image"] or [
                n for n in names if columns[n]["kind"] == "text" and columns[n]["is_declared"]
            ]
            for name in names:
                if exclusive_features and name not in exclusive_features:
                    exclusion_reasons[name] = f"'{exclusive_features[0]}' is the feature"
                elif not exclusive_features and columns[name]["kind"] == "text" and len(names) > 1:
                    exclusion_reasons[name] = "most of its values differ, as in ids or free text"
            names = [name for name in names if name not in exclusion_reasons]
        if not names:
            raise UsageError("No feature column remains. List the features in dataset.features.")
        for name in (n for n in names if columns[n]["kind"] in _EXCLUSIVE_KINDS and len(names) > 1):
            hint = f", or set dataset.types={{{name}:category}}" * (columns[name]["kind"] == "text")
            raise UsageError(
                f"'{name}' has the type {columns[name]['kind']}, so it must be the only feature. "
                f"Select the features in dataset.features{hint}."
            )
        return names, exclusion_reasons

    def _build_report(
        self, files: Sequence[Path], features: Sequence[str], exclusion_reasons: Mapping[str, str]
    ) -> dict[str, Any]:
        feature_set = set(features)
        other_columns = [name for name in self._columns if name not in feature_set]
        columns = [
            {
                "name": name,
                "header": self._columns[name]["header"],
                "role": "left out" if name in exclusion_reasons else self._columns[name]["role"],
                "type": self._columns[name]["kind"],
                "gaps": self._columns[name]["missing_count"],
            }
            for name in (*other_columns, *features)
        ]
        notes = [
            f"The column '{name}' is excluded: {reason}."
            for name, reason in exclusion_reasons.items()
        ]
        unlabelled_count = self._metadata["unlabelled_count"]
        first_unlabelled_row = self._metadata["first_unlabelled_row"]
        if unlabelled_count:
            notes.append(
                f"Rows without a label are excluded: {unlabelled_count:,}. "
                f"The first: {first_unlabelled_row}."
            )
        return {
            "files": list(map(str, files)),
            "columns": columns,
            "unused": self._metadata["unused"],
            "notes": [*self._metadata["notes"], *notes],
            "unlabelled_rows": unlabelled_count,
        }


def _to_numpy(cells: Any) -> Any:
    if isinstance(cells.type, pa.FixedShapeTensorType):
        return cells.storage.flatten().to_numpy().reshape(-1, *cells.type.shape)
    return cells if pa.types.is_string(cells.type) else cells.to_numpy()
