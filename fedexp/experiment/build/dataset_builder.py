"""Builds the groups `dataset` and `partition` into an experiment's clients."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedexp.core.errors import UsageError
from fedexp.core.prng import create_generator
from fedexp.data.dataset import Dataset, DatasetSource, Examples, InlineDataset
from fedexp.data.holdout import SplitConfig
from fedexp.data.io.cache import open_cached, open_uncached
from fedexp.data.partition import Partition
from fedexp.data.population import Population, open_population, write_population
from fedexp.data.preprocessing.known_encodings import KnownEncodings
from fedexp.data.preprocessing.label_encoding import ModelEncoding
from fedexp.data.preprocessing.transform_config import TransformConfig, parse_transforms
from fedexp.experiment.config.resolved_config import Component, Config


def get_transforms(config: Config) -> TransformConfig:
    """Returns the parsed `composition.transforms`. A user's composition has none."""
    composition = config["composition"]
    return parse_transforms([] if composition.is_custom else composition.settings["transforms"])


def load_clients(
    config: Config, encoding: ModelEncoding | None = None
) -> Population | InlineDataset:
    """Reads, splits, partitions and encodes the dataset of `config`.

    The result is cached on disk unless the dataset or the partition is a user's `_target_`.

    Args:
        config: A validated config.
        encoding: The encoding that a user's model requires, if it is not the default.
    """
    config.make_targets_importable()
    dataset, partition, transforms = config["dataset"], config["partition"], get_transforms(config)
    process_traits, is_private = config["process"].traits, _is_private(config["aggregator"])
    split_settings = dict(dataset.runner_settings)
    known_values = split_settings.pop("known", None)
    known = KnownEncodings(known_values, process_traits.uses_raw_rows, is_private)
    split_config = SplitConfig(**split_settings, is_tested=process_traits.holds_out_rows)
    source = dataset.build(seed=lambda: config.seed)
    if isinstance(source, InlineDataset):
        if not source.clients:
            raise UsageError("dataset.clients must have at least one value, but it is [].")
        return source
    if not isinstance(source, DatasetSource | Dataset):
        raise UsageError(
            f"dataset._target_={dataset.target} must return a Dataset, but it returned {source!r}."
        )
    files = source.files if isinstance(source, DatasetSource) else ()

    def partition_examples(examples: Examples) -> Partition:
        rng = create_generator(config.seed, "partition")
        result = partition.build(
            seed=lambda: config.seed, examples=lambda: examples, rng=lambda: rng
        )
        return _validate_partition(result, len(examples), partition.target)

    def write_stores(directory: Path) -> None:
        loaded = source.load() if isinstance(source, DatasetSource) else source
        loaded = replace(loaded, report={**loaded.report, "digest": _compute_content_digest(files)})
        write_population(
            directory,
            loaded,
            partition_examples,
            split_config,
            transforms,
            known,
            config.seed,
            encoding,
        )

    if dataset.is_custom or partition.is_custom:
        return open_uncached(write_stores, open_population)
    row_usage = not process_traits.holds_out_rows, process_traits.uses_raw_rows
    row_settings = transforms.cap, transforms.tokenize, *row_usage
    key = dataset.to_dict(), partition.to_dict(), row_settings, is_private, config.seed, encoding
    return open_cached(files, key, write_stores, open_population)


def _is_private(aggregator: Component) -> bool:
    """Whether `aggregator` is or wraps a private one, or a `_target_` that takes `account`."""
    return any(
        nested.traits.is_private or (nested.is_custom and nested.accepts_argument("account"))
        for nested in aggregator.walk_components()
    )


def _compute_content_digest(files: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for path in filter(Path.is_file, files):
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()[:16]


def _validate_partition(partition: object, row_count: int, target: str) -> Partition:
    """Checks the result of the function `target`, and converts it to an array and strings."""
    if not isinstance(partition, Partition):
        raise UsageError(f"{target} must return a Partition, not {partition!r}.")
    owners, ids = np.asarray(partition.owners), list(map(str, partition.ids))
    is_index_vector = owners.shape == (row_count,) and owners.dtype.kind in "iu"
    if not (is_index_vector and 0 <= owners.min() <= owners.max() < len(set(ids)) == len(ids)):
        raise UsageError(
            f"{target} must give each of {row_count:,} rows an index into distinct ids."
        )
    return partition._replace(owners=owners, ids=ids)
