"""The public datasets. Each is read from `path`, or else downloaded and verified by its hash."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedexp.core.errors import UsageError
from fedexp.core.types.values import Array
from fedexp.data.columns import ChunkedColumns
from fedexp.data.dataset import Dataset, DatasetSource, Examples
from fedexp.data.io.archives import ARCHIVE_SUFFIXES
from fedexp.data.io.download import fetch_files
from fedexp.data.io.file_discovery import has_suffix, translate_read_errors
from fedexp.data.readers.cifar import read_cifar10_archive
from fedexp.data.readers.idx import read_idx
from fedexp.data.text import TokenizerConfig

KERAS_URL = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
TFF_URL = "https://storage.googleapis.com/tff-datasets-public/"
DEBIAN_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
# TFF publishes no hash of its SQLite files; those of cifar100 and shakespeare are FedJAX's. So
# emnist and stackoverflow download the HDF5 archives, whose hashes TFF's source gives.
SHA256 = {
    "mnist.npz": "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1",
    "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    "cifar-10-python.tar.gz": "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce",
    "cifar100.sqlite.lzma": "23d3916c9caa33395737ee560cc7cb77bbd05fc7b73647ee7be3a7e764172939",
    "fed_emnist.tar.bz2": "fe1ed5a502cea3a952eb105920bff8cffb32836b5173cb18a57a32c3606f3ea0",
    "fed_emnist_digitsonly.tar.bz2": "55333deb8546765427c385710ca5e7301e16f4ed8b60c1dc5ae224b42bd5b14b",
    "shakespeare.sqlite.lzma": "d3d11fceb9e105439ac6f4d52af6efafed5a2a1e1eb24c5bd2dd54ced242f5c4",
    "stackoverflow.tar.bz2": "99eca2f8b8327a09e5fc123979df2d237acbc5e52322f6d86bf523ee47b961a2",
}
_FASHION_MNIST_FILES = [name for name in SHA256 if "ubyte" in name]
_FASHION_MNIST_CLASSES = (
    "T-shirt, trousers, pullover, dress, coat, sandal, shirt, sneaker, bag, ankle boot"
)
_CIFAR10_CLASSES = "aeroplane, car, bird, cat, deer, dog, frog, horse, ship, lorry"

_ImageSplits = Sequence[tuple[Array, Array]]


def read_mnist(path: Path | None = None) -> DatasetSource:
    """Returns the source of MNIST (LeCun, Cortes and Burges; CC BY-SA 3.0)."""

    def read_splits(file: Path) -> _ImageSplits:
        with translate_read_errors(file, KeyError), np.load(file) as arrays:
            return [
                (arrays[f"x_{split}"][..., None], arrays[f"y_{split}"])
                for split in ("train", "test")
            ]

    return _create_image_source(_fetch_verified_files(path, KERAS_URL, "mnist.npz"), read_splits)


def read_fashion_mnist(path: Path | None = None) -> DatasetSource:
    """Returns the source of Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, 2017; MIT)."""

    def read_splits(*files: Path) -> _ImageSplits:
        pairs = zip(files[::2], files[1::2], strict=True)
        return [(read_idx(x, rank=3)[..., None], read_idx(y, rank=1)) for x, y in pairs]

    path = path or (DEBIAN_DIRECTORY if DEBIAN_DIRECTORY.is_dir() else None)
    return _create_image_source(
        _fetch_verified_files(path, KERAS_URL, *_FASHION_MNIST_FILES),
        read_splits,
        _FASHION_MNIST_CLASSES.split(", "),
    )


def read_cifar10(path: Path | None = None) -> DatasetSource:
    """Returns the source of CIFAR-10 (Krizhevsky, 2009)."""
    files = _fetch_verified_files(path, KERAS_URL, "cifar-10-python.tar.gz")
    return _create_image_source(files, read_cifar10_archive, _CIFAR10_CLASSES.split(", "))


def read_cifar100(path: Path | None = None) -> DatasetSource:
    """Returns the source of CIFAR-100 (Krizhevsky, 2009), in 500 clients (Reddi et al., 2021)."""
    file = _fetch_tff_file(path, "cifar100.sqlite.lzma")
    return _read_tff_file(file, features=["image"], test_prefix="test/")


def read_emnist(path: Path | None = None, only_digits: bool = False) -> DatasetSource:
    """Returns the source of EMNIST (Cohen et al., 2017), split by writer (Caldas et al., 2018).

    Background pixels are 1. `only_digits` selects the 10 digit classes instead of all 62.
    """
    name = f"fed_emnist{'_digitsonly' * only_digits}.tar.bz2"
    file = _fetch_tff_file(path, name, "emnist_all.sqlite.lzma")
    if only_digits and file.name.partition(".")[0] in ("fed_emnist", "fed_emnist_train"):
        raise UsageError(
            f"dataset.only_digits is true, but {file.name} has all 62 classes. "
            f"Set dataset.path to emnist_all.sqlite.lzma or {name}."
        )
    # The SQLite file holds both variants, as separate splits.
    variant = "digits_only_" if only_digits else "all_"
    prefix = "" if has_suffix(file, (".h5", ".hdf5", *ARCHIVE_SUFFIXES)) else variant
    return _read_tff_file(
        file, split=f"{prefix}train", test_split=f"{prefix}test", features=["pixels"]
    )


def read_shakespeare(path: Path | None = None) -> DatasetSource:
    """Returns the source of Shakespeare's plays, split by speaker (McMahan et al., 2017)."""
    file = _fetch_tff_file(path, "shakespeare.sqlite.lzma")
    return _read_tff_file(file, features=["snippets"], label=None)


def read_stackoverflow(path: Path | None = None) -> DatasetSource:
    """Returns the source of Stack Overflow posts by user (TensorFlow Federated; CC BY-SA 3.0)."""
    file = _fetch_tff_file(path, "stackoverflow.tar.bz2", "stackoverflow.sqlite.lzma")
    tokenizer_config = TokenizerConfig("word", length=20)
    return _read_tff_file(file, features=["tokens"], label=None, tokenize=tokenizer_config)


def _fetch_verified_files(path: Path | None, url: str, *names: str) -> list[Path]:
    return fetch_files(path, url, {name: SHA256[name] for name in names})


def _create_image_source(
    files: list[Path],
    read_splits: Callable[..., _ImageSplits],
    class_names: list[str] | None = None,
) -> DatasetSource:
    def load_dataset() -> Dataset:
        train, test = (
            Examples(ChunkedColumns.from_array(x, "image"), y.astype(np.int32))
            for x, y in read_splits(*files)
        )
        return Dataset(train, test, class_names, report={"files": list(map(str, files))})

    return DatasetSource(files, load_dataset)


def _fetch_tff_file(path: Path | None, name: str, *alternative_names: str) -> Path:
    return fetch_files(path, TFF_URL, {name: SHA256[name]}, alternative_names)[0]


def _read_tff_file(file: Path, **settings: Any) -> DatasetSource:
    from fedexp.data.readers.tff import read_tff

    return read_tff(
        file, split_hint="Check that dataset.path names this dataset's file.", **settings
    )
