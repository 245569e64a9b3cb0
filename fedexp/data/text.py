"""Encodes text as fixed-length windows of token ids, with a vocabulary of the most frequent."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from fedexp.core.types.values import Array

PADDING, UNKNOWN, START, END = range(4)
SPECIAL_TOKENS = ("<padding>", "<unknown>", "<start>", "<end>")


@dataclass(frozen=True)
class TokenizerConfig:
    """The arguments of the transform `tokenize`.

    Attributes:
        unit: What one token is.
        length: The number of tokens in a row.
        vocabulary: The maximum number of distinct tokens, without the special tokens.
    """

    unit: Literal["character", "word"] = "character"
    length: int = 80
    vocabulary: int = 10_000


@dataclass
class TokenEncoder:
    """Encodes a text column, which its methods take as an Arrow array `texts`.

    Attributes:
        column: The column's name.
        unit: "character" or "word".
        length: The number of tokens in an encoded row.
        max_vocabulary_size: The maximum length of `vocabulary`.
        predicts_next: Whether the labels are the next tokens. If so, a text is divided into as
            many rows as it needs. Otherwise it is truncated to one row.
        vocabulary: The tokens by descending frequency. Their ids follow those of `SPECIAL_TOKENS`.
    """

    column: str
    unit: str
    length: int
    max_vocabulary_size: int
    predicts_next: bool
    vocabulary: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._token_counts: Counter[str] = Counter()
        self._text_count = self._truncated_count = self._max_length = 0

    @property
    def output_names(self) -> list[str]:
        return [self.column]

    @property
    def vocabulary_size(self) -> int:
        """The number of token ids, including the special tokens."""
        return len(SPECIAL_TOKENS) + len(self.vocabulary)

    def partial_fit(self, texts: Any, is_training: Array) -> None:
        """Counts the tokens of the `texts` that the mask `is_training` selects."""
        tokens, _ = self._split_tokens(texts.filter(is_training))
        values, counts = (column.to_pylist() for column in tokens.value_counts().flatten())
        distinct_tokens = values if self.unit == "word" else map(chr, values)
        self._token_counts.update(dict(zip(distinct_tokens, counts, strict=True)))

    def finalize_fit(self) -> None:
        """Sets `vocabulary` to the most frequent tokens. Ties are ordered by code point."""
        counts = self._token_counts
        ranking = sorted(counts, key=lambda token: (-counts[token], token))
        self.vocabulary = ranking[: self.max_vocabulary_size]
        counts.clear()

    def count_windows(self, texts: Any) -> Array:
        """Returns the number of rows that `encode_with_next_tokens` gives each of `texts`."""
        _, lengths = self._split_tokens(texts)
        return self._count_windows_by_length(lengths)

    def encode(self, texts: Any) -> Array:
        """Returns one row of token ids for each of `texts`, truncated or padded to `length`.

        Padding is on the left, so that a recurrent model ends on a real token without a mask.
        """
        ids, lengths, text_indices, positions = self._lookup_token_ids(texts)
        self._text_count += len(lengths)
        self._truncated_count += int((lengths > self.length).sum())
        self._max_length = int(lengths.max(initial=self._max_length))
        x, is_included = np.zeros((len(lengths), self.length), np.int32), positions < self.length
        negative_positions = positions - np.minimum(lengths, self.length)[text_indices]
        x[text_indices[is_included], negative_positions[is_included]] = ids[is_included]
        return x

    def describe_truncation(self) -> list[str]:
        """Returns a note on the texts that `encode` has truncated so far, if there are any."""
        note = (
            f"Column '{self.column}': {self._truncated_count:,} of {self._text_count:,} texts are "
            f"truncated to their first {self.length:,} {self.unit}s. To avoid truncation, set "
            f"composition.transforms=[{{tokenize:{{unit:{self.unit},length:{self._max_length}}}}}]."
        )
        return [note] if self._truncated_count else []

    def encode_with_next_tokens(self, texts: Any) -> tuple[Array, Array]:
        """Returns the inputs, which begin with `START`, and the labels, which end with `END`."""
        ids, lengths, text_indices, positions = self._lookup_token_ids(texts)
        padded_lengths = self._count_windows_by_length(lengths) * self.length
        starts = np.cumsum(padded_lengths) - padded_lengths
        x, y = np.zeros((2, padded_lengths.sum()), np.int32)
        x[starts], x[starts[text_indices] + positions + 1] = START, ids
        y[starts + lengths], y[starts[text_indices] + positions] = END, ids
        return x.reshape(-1, self.length), y.reshape(-1, self.length)

    def _count_windows_by_length(self, lengths: Array) -> Array:
        return np.asarray(lengths // self.length + 1)

    def _lookup_token_ids(self, texts: Any) -> tuple[Array, Array, Array, Array]:
        """Returns all token ids, each text's length, and each token's text index and position."""
        import pyarrow as pa
        import pyarrow.compute as pc

        tokens, lengths = self._split_tokens(texts)
        vocabulary = self.vocabulary if self.unit == "word" else list(map(ord, self.vocabulary))
        indices = pc.index_in(tokens, pa.array(vocabulary, tokens.type))
        ids = indices.fill_null(UNKNOWN - len(SPECIAL_TOKENS)).to_numpy() + len(SPECIAL_TOKENS)
        text_indices = np.repeat(np.arange(len(lengths)), lengths)
        positions = np.arange(len(ids)) - (np.cumsum(lengths) - lengths)[text_indices]
        return ids, lengths, text_indices, positions

    def _split_tokens(self, texts: Any) -> tuple[Any, Array]:
        """Returns all words or code points as one Arrow array, and each text's token count."""
        import pyarrow as pa
        import pyarrow.compute as pc

        texts = texts.fill_null("")
        if self.unit == "character":
            code_points = np.frombuffer("".join(texts.to_pylist()).encode("utf-32-le"), np.int32)
            return pa.array(code_points), pc.utf8_length(texts).to_numpy().astype(np.int64)
        words = pc.utf8_split_whitespace(pc.utf8_lower(texts))
        is_word = pc.not_equal(words.flatten(), "")
        text_indices = pc.list_parent_indices(words).filter(is_word).to_numpy()
        return words.flatten().filter(is_word), np.bincount(text_indices, minlength=len(texts))
