"""A dataset as an experiment uses it: split, encoded, and stored by client."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from fedexp.core.errors import UsageError
from fedexp.core.types.values import Array
from fedexp.data.dataset import Dataset
from fedexp.data.holdout import (
    Partitioner,
    SplitConfig,
    cap_rows_per_client,
    expand_rows,
    split_dataset,
)
from fedexp.data.preprocessing.encoder import Encoder
from fedexp.data.preprocessing.feature_encodings import NumericEncoder
from fedexp.data.preprocessing.known_encodings import KnownEncodings
from fedexp.data.preprocessing.label_encoding import ModelEncoding, convert_labels
from fedexp.data.preprocessing.sample_weights import normalize_weights
from fedexp.data.preprocessing.transform_config import TransformConfig
from fedexp.data.preprocessing.unseen_categories import describe_unseen_values
from fedexp.data.store import Store
from fedexp.data.store_files import open_stores, write_stores

_METADATA_FILE = "population.json"


@dataclass(frozen=True)
class Population:
    """The encoded rows of all clients.

    Attributes:
        stores: The store of each split: "train", and optionally "validation" and "test".
        encoder: The fitted encoder that produced the rows.
        class_count: The number of classes, or `None` if the labels are not classes.
        report: The dataset's report, with the notes of the encoding.
        has_image_labels: Whether an input and the label are both images, as for an autoencoder.
    """

    stores: Mapping[str, Store]
    encoder: Encoder
    class_count: int | None
    report: Mapping[str, Any]
    has_image_labels: bool = False

    @property
    def train(self) -> Store:
        return self.stores["train"]

    @property
    def fingerprint(self) -> str:
        return self.train.fingerprint


def write_population(
    directory: Path,
    dataset: Dataset,
    partitioner: Partitioner,
    split_config: SplitConfig,
    transforms: TransformConfig,
    known: KnownEncodings,
    seed: int,
    encoding: ModelEncoding | None = None,
) -> None:
    """Splits, partitions and encodes `dataset`, and writes the result for `open_population`.

    Args:
        directory: An empty directory for the files.
        dataset: The rows, as a reader returned them.
        partitioner: Assigns the training rows to clients.
        split_config: How much data is held out.
        transforms: The transforms, of which `cap` and `tokenize` apply here.
        known: The encodings that are supplied instead of fitted.
        seed: The seed of the split and of `cap`.
        encoding: What the model requires of the labels and inputs. It does not affect the split,
            so every model gets the same clients.
    """
    encoding = encoding or ModelEncoding()
    dataset = known.reorder_classes(dataset)
    splits = split_dataset(dataset, partitioner, split_config, seed)
    if dataset.report.get("files") and not known.is_raw:  # a `_target_` chooses its weights' scale
        dataset = normalize_weights(dataset, splits, known.is_private)
    is_label_known = bool(dataset.label_name and known.has_column(dataset.label_name))
    dataset = convert_labels(dataset, encoding, is_label_known)
    encoder = _fit_encoder(dataset, splits["train"].rows, transforms, known, encoding)
    repeats = np.concatenate([encoder.count_encoded_rows(examples) for examples in dataset.splits])
    splits = {name: expand_rows(split, repeats) for name, split in splits.items()}
    if transforms.cap:
        splits["train"] = cap_rows_per_client(splits["train"], transforms.cap, seed)
    chunks = chain.from_iterable(map(encoder.encode, dataset.splits))
    write_stores(directory, chunks, int(repeats.sum()), splits)
    notes = describe_unseen_values(encoder.features, [examples.x for examples in dataset.splits])
    notes += encoder.token_encoder.describe_truncation() if encoder.token_encoder else []
    metadata = {
        "encoder": encoder.to_json(),
        "class_count": _count_classes(dataset, encoder, encoding),
        "report": dataset.report | {"notes": [*dataset.report.get("notes", ()), *notes]},
        "has_image_labels": encoder.has_image_feature and dataset.max_label_pixel is not None,
    }
    (directory / _METADATA_FILE).write_text(json.dumps(metadata))


def open_population(directory: Path) -> Population:
    """Opens the files that `write_population` wrote to `directory`, as memory maps."""
    metadata = json.loads((directory / _METADATA_FILE).read_bytes())
    encoder = Encoder.from_json(metadata.pop("encoder"))
    return Population(open_stores(directory), encoder, **metadata)


def _fit_encoder(
    dataset: Dataset,
    training_rows: Array,
    transforms: TransformConfig,
    known: KnownEncodings,
    encoding: ModelEncoding,
) -> Encoder:
    is_training = np.zeros(len(dataset.train), bool)
    is_training[training_rows] = True
    tokenizer_config = transforms.resolve_tokenizer_config(dataset.tokenize)
    encoder = Encoder.fit(dataset, is_training, tokenizer_config, known)
    if transforms.tokenize is not None and not encoder.token_encoder:
        raise UsageError(
            "composition.transforms has tokenize, but the features are not text. For a table, "
            "name one column in dataset.features, and set dataset.types={COLUMN:text}."
        )
    scales_label_pixels = encoding.labels == "pixels" and encoder.has_image_feature
    if scales_label_pixels and (max_pixel := dataset.max_label_pixel):
        encoder = replace(encoder, label_encoder=NumericEncoder("label", deviation=max_pixel))
    return replace(encoder, raw_inputs=list(encoding.raw_inputs))


def _count_classes(dataset: Dataset, encoder: Encoder, encoding: ModelEncoding) -> int | None:
    if encoding.labels != "default":
        return len(dataset.class_names or ()) or None
    if encoder.token_encoder and encoder.token_encoder.predicts_next:
        return encoder.token_encoder.vocabulary_size
    return dataset.class_count
