"""Encodes raw rows as a model's inputs and labels. It is fitted on training rows, and saved."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fedexp.core.types.values import Array
from fedexp.data.columns import ChunkedColumns, Column, ColumnChunk
from fedexp.data.dataset import Dataset, Examples, flatten_columns
from fedexp.data.preprocessing.encoder_json import (
    FeatureEncoder,
    deserialize_feature,
    deserialize_fields,
    serialize_feature,
    serialize_fields,
)
from fedexp.data.preprocessing.feature_encodings import ArrayEncoder, NumericEncoder, OneHotEncoder
from fedexp.data.preprocessing.known_encodings import KnownEncodings
from fedexp.data.text import TokenEncoder, TokenizerConfig

_ENCODED_CHUNK_ELEMENTS = 2**21  # one-hot rows are far wider than raw ones
_MIN_CHUNK_ROWS = 1024


@dataclass(frozen=True)
class Encoder:
    """The encoding of all features and of the label.

    Attributes:
        features: The encoder of each feature column.
        parser_specs: How each column's cells were parsed, so that new files are parsed alike.
            It is empty if the features were read as arrays.
        class_names: The name of each class, if the classes have names.
        label_encoder: The scaling of the label, if it is scaled.
        fitted_columns: The columns whose encoding was fitted on rows, and not in `dataset.known`.
        raw_inputs: The columns that are not scaled, because the model scales them.
    """

    features: Sequence[FeatureEncoder]
    parser_specs: Mapping[str, Any]
    class_names: Sequence[str] | None
    label_encoder: NumericEncoder | None
    fitted_columns: Sequence[str]
    raw_inputs: Sequence[str] = field(default_factory=list)

    @classmethod
    def fit(
        cls,
        dataset: Dataset,
        is_training: Array,
        tokenizer_config: TokenizerConfig,
        known: KnownEncodings,
    ) -> Self:
        """Fits the encodings that `known` lacks, on the rows `dataset.train[is_training]`."""
        table, labels = to_chunked_columns(dataset.train), dataset.train.labels
        features = [
            _create_feature_encoder(column, tokenizer_config, labels.size > 0, known.is_raw)
            for column in table.columns
        ]
        unfitted = [
            feature
            for feature in features
            if not isinstance(feature, ArrayEncoder) and not known.configure_encoder(feature)
        ]
        for rows, chunk in table.iterate_chunks() if unfitted else ():
            for feature in unfitted:
                feature.partial_fit(chunk[feature.column], is_training[rows])
        label_name = dataset.label_name
        label_encoder = NumericEncoder(label_name or "label") if dataset.scales_label else None
        if label_encoder and not known.configure_encoder(label_encoder, is_label=True):
            label_encoder.partial_fit(labels, is_training)
            unfitted.append(label_encoder)
        for feature in unfitted:
            feature.finalize_fit()
        fitted_columns = [feature.column for feature in unfitted]
        if label_name and dataset.class_names and not known.has_column(label_name):
            fitted_columns.append(label_name)
        known.check_all_used()
        specs = {column.name: column.parser_spec for column in table.columns if column.parser_spec}
        return cls(features, specs, dataset.class_names, label_encoder, fitted_columns)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        """Restores an encoder from the result of `to_json`, also from that of an older release."""
        label_fields = saved["label"]
        return cls(
            features=[deserialize_feature(tag, fields) for tag, fields in saved["features"]],
            parser_specs=saved["readings"],
            class_names=saved["class_names"],
            label_encoder=label_fields and deserialize_fields(NumericEncoder, label_fields),
            fitted_columns=saved["fitted"],
            raw_inputs=saved.get("raw_inputs", []),
        )

    def to_json(self) -> dict[str, Any]:
        """Returns the member `encoder` of `preprocessing.json`, as a copy that may be modified."""
        return {
            "features": list(map(serialize_feature, self.features)),
            "readings": deepcopy(self.parser_specs),
            "class_names": copy(self.class_names),
            "label": self.label_encoder and serialize_fields(self.label_encoder),
            "fitted": list(self.fitted_columns),
            "raw_inputs": list(self.raw_inputs),
        }

    @property
    def token_encoder(self) -> TokenEncoder | None:
        """The encoder of the text, if the input is text."""
        return self.features[0] if isinstance(self.features[0], TokenEncoder) else None

    @property
    def has_image_feature(self) -> bool:
        return any(map(_is_image_encoder, self.features))

    def get_feature_names(self, width: int) -> list[str]:
        """Returns a name for each of the `width` elements of an encoded row."""
        names = [name for feature in self.features for name in feature.output_names]
        return names if len(names) == width else [f"x/{index}" for index in range(width)]

    def get_pixel_dtype(self, column: str) -> Any:
        """Returns the dtype of the raw pixels of the image column `column`."""
        bit_depths = [
            feature.bit_depth
            for feature in self.features
            if isinstance(feature, ArrayEncoder) and feature.column == column
        ]
        bit_depths.append(self.parser_specs.get(column, {}).get("bit_depth", 8))
        return np.uint16 if 16 in bit_depths else np.uint8

    def count_encoded_rows(self, examples: Examples) -> Array:
        """Returns the number of rows that `encode` produces from each row of `examples`."""
        token_encoder = self.token_encoder
        if not (token_encoder and token_encoder.predicts_next):
            return np.ones(len(examples), np.int8)
        texts = (chunk[token_encoder.column] for chunk in examples.x.read_chunks())
        return np.concatenate(list(map(token_encoder.count_windows, texts)))

    def encode(self, examples: Examples, by_value: bool = False) -> Iterator[dict[str, Array]]:
        """Yields the encoded columns `x`, `y` and `weight` of `examples`, in chunks of rows.

        With `by_value`, numeric categories match by their value, so that 7 matches "007".
        """
        table = to_chunked_columns(examples)
        categories = {column.name: list(column.values) for column in table.columns}
        width = len(self.features) + (self.token_encoder.length if self.token_encoder else 0)
        for feature in self.features:
            if isinstance(feature, OneHotEncoder):
                feature.bind_input_values(categories[feature.column], by_value)
                width += len(feature.values)
        targets = flatten_columns({"y": examples.y} if examples.labels.size else {})
        if examples.weights is not None:
            targets["weight"] = np.asarray(examples.weights, np.float32)
        max_rows = max(_MIN_CHUNK_ROWS, _ENCODED_CHUNK_ELEMENTS // width)
        for rows, chunk in table.iterate_chunks(max_rows):
            encoded = self._encode_inputs(chunk, rows.stop - rows.start)
            encoded |= {name: column[rows] for name, column in targets.items()}
            if self.label_encoder and "y" in encoded:
                scaled = (encoded["y"] - self.label_encoder.mean) / self.label_encoder.deviation
                encoded["y"] = scaled.astype(np.float32)
            yield encoded

    def _encode_inputs(self, chunk: ColumnChunk, row_count: int) -> dict[str, Array]:
        if self.token_encoder and self.token_encoder.predicts_next:
            x, y = self.token_encoder.encode_with_next_tokens(chunk[self.token_encoder.column])
            return {"x": x, "y": y}
        encoded = {
            feature.column: self._encode_feature(feature, chunk[feature.column])
            for feature in self.features
        }
        if not self.parser_specs:  # each array is a separate input of the model
            return encoded
        blocks = list(encoded.values())
        if len(blocks) == 1 and not isinstance(self.features[0], OneHotEncoder):
            return {"x": blocks[0]}
        # Concatenating the transposes copies contiguous memory, which is faster.
        transposed = [block.reshape(row_count, block[0].size).T for block in blocks]
        dtype = np.float64 if any(block.dtype == np.float64 for block in blocks) else np.float32
        return {"x": np.concatenate(transposed, dtype=dtype).T}

    def _encode_feature(self, feature: FeatureEncoder, values: Any) -> Array:
        is_raw = feature.column in self.raw_inputs
        if _is_image_encoder(feature):
            divisor = 1 if is_raw else np.iinfo(self.get_pixel_dtype(feature.column)).max
            return np.asarray(values / np.float32(divisor))
        encoded = feature.encode(values)
        if is_raw and isinstance(feature, NumericEncoder):
            encoded[:, 0] = np.where(np.isnan(values), feature.mean, values)
        return encoded


def to_chunked_columns(examples: Examples) -> ChunkedColumns:
    """Returns `examples.x` as `ChunkedColumns`, also if it consists of arrays."""
    if isinstance(examples.x, ChunkedColumns):
        return examples.x
    return ChunkedColumns.from_arrays(flatten_columns({"x": examples.x}))


def _is_image_encoder(feature: FeatureEncoder) -> bool:
    return isinstance(feature, ArrayEncoder) and feature.is_image


def _create_feature_encoder(
    column: Column, config: TokenizerConfig, has_labels: bool, keeps_precision: bool
) -> FeatureEncoder:
    match column.kind:
        case "number" | "date":
            return NumericEncoder(column.name, is_date=column.kind == "date")
        case "category":
            is_exact = bool(column.parser_spec and column.parser_spec["is_exact"])
            encoder = OneHotEncoder(column.name, is_exact)
            encoder.bind_input_values(list(column.values))
            return encoder
        case "text":
            return TokenEncoder(
                column.name, config.unit, config.length, config.vocabulary, not has_labels
            )
    return ArrayEncoder(column.name, column.kind == "image", column.bit_depth, keeps_precision)
