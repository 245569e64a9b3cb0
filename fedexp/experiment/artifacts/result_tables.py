"""`clients.csv` and `features.csv`: a run's results for each client, and for each feature."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, starmap
from pathlib import Path
from typing import Any

import numpy as np

from fedexp.core.types.values import Array
from fedexp.experiment.build.experiment import Experiment
from fedexp.experiment.storage.csv_escaping import escape_formula


def write_client_table(
    path: Path,
    experiment: Experiment,
    client_metrics: Mapping[str, Array],
    client_scores: Mapping[str, tuple[Sequence[str], Array]],
) -> None:
    """Writes a row for each client of any split, with its row counts, outputs and scores.

    Args:
        path: The CSV file.
        experiment: Supplies the client ids, the row counts and the corrupt clients.
        client_metrics: Columns over the training clients, by name.
        client_scores: Columns with the client ids that they are over, by name.
    """
    train_ids, is_corrupt = experiment.client_ids, experiment.participation.is_corrupt
    stores = experiment.population.stores if experiment.population else {}
    columns: dict[str, tuple[Sequence[str], Array]] = {
        f"{split}_rows": (store.client_names, store.sizes) for split, store in stores.items()
    }
    if is_corrupt.any():
        columns["is_corrupt"] = train_ids, is_corrupt.astype(int)
    columns |= {name: (train_ids, column) for name, column in client_metrics.items()}
    columns.update(client_scores)
    # Columns share their id lists, which may have millions of entries, so each is indexed once.
    id_lists = {id(client_ids): client_ids for client_ids, _ in columns.values()}
    all_ids = dict.fromkeys(chain(train_ids, *id_lists.values()))
    row_by_id = dict(zip(all_ids, range(len(all_ids)), strict=True))
    row_indices = {key: np.fromiter(map(row_by_id.get, ids), int) for key, ids in id_lists.items()}

    def format_column(client_ids: Sequence[str], column: Array) -> Array:
        distinct_values, inverse = np.unique(column, return_inverse=True)
        distinct_cells = np.array(list(map(_format_cell, distinct_values)), object)
        cells = np.full(len(all_ids), "", object)
        cells[row_indices[id(client_ids)]] = distinct_cells[inverse]
        return cells

    rows = zip(all_ids, *starmap(format_column, columns.values()), strict=True)
    _write_csv(path, ["client", *columns], rows)


def write_feature_table(path: Path, feature_names: Sequence[str], state: Mapping[str, Any]) -> None:
    """Writes a row for each feature, from the `state` of an analytics process."""
    columns = {
        f"{name}/{index}" if np.ndim(values) > 1 else name: column
        for name, values in state.items()
        for index, column in enumerate(np.asarray(values).reshape(len(feature_names), -1).T)
    }
    cells = (map(_format_cell, column) for column in columns.values())
    _write_csv(path, ["feature", *columns], zip(feature_names, *cells, strict=True))


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Escapes the first cell of each row, which comes from the user's data."""
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(
            [escape_formula(name), *cells] for name, *cells in chain([header], rows)
        )


def _format_cell(number: Any) -> str:
    is_nan = number != number
    return "" if is_nan else str(number).removesuffix(".0")
