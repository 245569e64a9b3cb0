"""The summary of a population that `fedexp data` prints."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fedexp.core.types.values import Array
from fedexp.data.population import Population
from fedexp.data.preprocessing.encoder_json import FeatureEncoder
from fedexp.data.preprocessing.feature_encodings import NumericEncoder, OneHotEncoder
from fedexp.data.text import PADDING, SPECIAL_TOKENS, TokenEncoder

MAX_CLIENTS, MAX_LABEL_GROUPS = 60, 20
_MAX_LISTED_VALUES = 6
_CHUNK_ELEMENTS = 2**22


def create_data_report(population: Population) -> dict[str, Any]:
    """Returns the JSON report of `population`.

    `clients` has at most `MAX_CLIENTS` entries, evenly spaced by rank from the largest client to
    the smallest. `sizes` has pairs of a row count and the number of clients with that many rows.
    """
    train, encoder = population.train, population.encoder
    details = {feature.column: _describe_feature(feature) for feature in encoder.features}
    columns = [
        column | {"detail": details.get(column["name"], "")}
        for column in population.report.get("columns", ())
    ]
    group_names, count_labels = _group_labels(population)
    by_size = np.argsort(-train.sizes, kind="stable")
    listed = by_size[np.linspace(0, len(by_size) - 1, min(len(by_size), MAX_CLIENTS)).astype(int)]
    clients = [
        {
            "id": client.decode(),
            "rows": int(size),
            "labels": count_labels(slice(start, start + size)),
        }
        for client, start, size in zip(
            train.ids[listed], *train.locate_rows(train.ids[listed]), strict=True
        )
    ]
    return {
        "files": population.report.get("files", []),
        "columns": columns,
        "unused": population.report.get("unused", []),
        "notes": population.report.get("notes", []),
        "row": str(train.row_type),
        "classes": population.class_count,
        "class_names": encoder.class_names,
        "majority": _compute_majority_accuracy(population),
        "uses": {
            split: {"rows": int(store.sizes.sum()), "clients": int(np.count_nonzero(store.sizes))}
            for split, store in population.stores.items()
        },
        "sizes": np.transpose(np.unique(train.sizes, return_counts=True))[::-1].tolist(),
        "label_groups": group_names,
        "clients": clients,
        "fingerprint": train.fingerprint,
    }


def format_value_list(values: Any) -> str:
    """Joins the first `_MAX_LISTED_VALUES` of `values`, and says how many are omitted."""
    omitted_count = len(values) - _MAX_LISTED_VALUES
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(values[:_MAX_LISTED_VALUES]) + suffix


def _describe_feature(feature: FeatureEncoder) -> str:
    match feature:
        case NumericEncoder(keeps_missing=True):
            return ""
        case NumericEncoder(is_date=True):
            return (
                f"around {np.datetime64(round(feature.mean), 'D')} ± {feature.deviation:.0f} days"
            )
        case NumericEncoder():
            return f"{feature.mean:.4g} ± {feature.deviation:.4g}"
        case OneHotEncoder():
            return format_value_list(feature.values)
        case TokenEncoder():
            return f"{len(feature.vocabulary):,} {feature.unit}s, in windows of {feature.length}"
    return ""


def _count_classes(population: Population, y: Any) -> Array:
    counts = np.zeros(population.class_count or 0, np.int64)
    for start in range(0, y.size, _CHUNK_ELEMENTS):  # bincount copies its input to int64
        chunk = y.ravel()[start:][:_CHUNK_ELEMENTS]
        counts += np.bincount(chunk[chunk >= 0], minlength=len(counts))  # negative: unlabelled
    if population.encoder.token_encoder and y.ndim > 1:
        counts[PADDING] = 0
    return counts


def _compute_majority_accuracy(population: Population) -> float | None:
    """Returns the test accuracy of the class that is most frequent in training."""
    if not (population.class_count and "test" in population.stores):
        return None
    train_counts, test_counts = (
        _count_classes(population, population.stores[split].labels) for split in ("train", "test")
    )
    return float(test_counts[train_counts.argmax()] / test_counts.sum())


def _group_labels(population: Population) -> tuple[list[str], Callable[[slice], list[int]]]:
    """Returns the names of the label groups, and a function that counts them in a slice of rows.

    The groups are the most frequent classes and the rest, or the quartiles of a regression target.
    """
    y, encoder = population.train.labels, population.encoder
    if y is None:
        return ["no label"], lambda rows: [int(rows.stop - rows.start)]
    if not population.class_count:
        targets = y.reshape(len(y), -1)[:, 0]
        edges = np.quantile(targets[:: len(y) // 10**5 + 1], [0.25, 0.5, 0.75])

        def count_quartiles(rows: slice) -> list[int]:
            return list(np.bincount(edges.searchsorted(targets[rows]), minlength=4).tolist())

        ranks = ("lowest", "second", "third", "highest")
        return [f"{rank} quarter" for rank in ranks], count_quartiles
    class_names = encoder.class_names or list(map(str, range(population.class_count)))
    if encoder.token_encoder and encoder.token_encoder.predicts_next:
        class_names = [*SPECIAL_TOKENS, *map(repr, encoder.token_encoder.vocabulary)]
    if len(class_names) <= MAX_LABEL_GROUPS:
        return list(class_names), lambda rows: _count_classes(population, y[rows]).tolist()
    frequent = np.argsort(-_count_classes(population, y), kind="stable")[: MAX_LABEL_GROUPS - 1]

    def count_frequent_classes(rows: slice) -> list[int]:
        counts = _count_classes(population, y[rows])
        return [*counts[frequent].tolist(), int(counts.sum() - counts[frequent].sum())]

    return [*(class_names[index] for index in frequent), "others"], count_frequent_classes
