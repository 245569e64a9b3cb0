"""The options of the group `dataset`."""

from encodings import search_function
from pathlib import Path
from typing import Annotated, Any, Literal

from annotated_types import Interval

from fedexp.experiment.config.declarations import Key, Option, Traits, index_options
from fedexp.experiment.config.value_types import (
    Constraint,
    FractionBelowOne,
    NonNegative,
    OpenFraction,
    create_size_list_type,
)

_TEST_FRACTION = Key(
    "test_fraction",
    OpenFraction | None,
    "Fraction held out for testing. With null it is 0.2, unless the data has test rows",
    None,
)
_VALIDATION_KEYS = (
    Key("validation_fraction", FractionBelowOne, "Fraction held out for validation", 0.0),
    Key(
        "holdout",
        Literal["rows", "clients"],
        "Whether the held-out fractions are of each client's rows, or of whole clients",
        "rows",
    ),
)
HOLDOUT_KEYS = (_TEST_FRACTION, *_VALIDATION_KEYS)
KNOWN_KEY = Key(
    "known",
    dict[str, Any],
    "Encodings that are declared and not fitted to the rows, as differential privacy requires",
    {},
)
_PATH = Key("path", Path, "Data file, directory or glob")
_PATHS = (_PATH, Key("test_path", Path | None, "File, directory or glob of the test rows", None))
_IMAGE_SIZE = Key(
    "image_size",
    create_size_list_type(1024) | None,
    "[height, width] to which images are resized",
    None,
)
_IS_ENCODING = Constraint(
    lambda name: search_function(name.lower()) is not None, "an encoding that Python supports"
)

_TABLE_KEYS = (
    *_PATHS,
    Key("client", str | None, "Column of client ids, or `file` for one client per file", None),
    Key("label", str | None, "Label column. With null, a text's next token is predicted", None),
    Key("features", list[str] | None, "Feature columns. With null, all other columns", None),
    Key("ignore", list[str], "Columns to exclude from the features", []),
    Key(
        "group",
        str | None,
        "Column, such as a person's id, whose rows with equal values are held out together",
        None,
    ),
    Key("weight", str | None, "Column of sample weights, which scale each row's loss", None),
    Key(
        "types",
        dict[str, Literal["number", "date", "category", "code", "text"]],
        "Column types that override the inferred ones",
        {},
    ),
    Key("decimal", Literal["auto", "point", "comma"], "Decimal separator of numbers", "auto"),
    Key("dates", Literal["auto", "day_first", "month_first"], "Field order of dates", "auto"),
    Key("encoding", Annotated[str, _IS_ENCODING], "Character encoding of text files", "utf-8"),
    Key("sheet", str | None, "Name of the worksheet to read from an Excel file", None),
    _IMAGE_SIZE,
    *HOLDOUT_KEYS,
    KNOWN_KEY,
)
_ARRAY_KEYS = (
    *_PATHS,
    Key("features", list[str], "Feature arrays. Several become model inputs by name", ["x"]),
    Key("weight", str | None, "Array of sample weights, which scale each row's loss", None),
    Key("label", str, "Label array", "y"),
    Key("client", str | None, "Array of client ids. With null, `client` if it exists", None),
    *HOLDOUT_KEYS,
)
_TFF_KEYS = (
    *_PATHS,
    Key("split", str, "Name of the training split", "train"),
    Key("test_split", str | None, "Name of the test split", "test"),
    Key("features", list[str] | None, "Feature fields. With null, all but the label", None),
    Key("label", str | None, "Label field", "label"),
    *HOLDOUT_KEYS,
    KNOWN_KEY,
)
_SYNTHETIC_KEYS = (
    Key("clients", Annotated[int, Interval(ge=1, le=100_000)], "Number of clients", 30),
    Key("alpha", NonNegative, "Standard deviation of the mean of each client's true model", 1.0),
    Key("beta", NonNegative, "Standard deviation of the mean of each client's features", 1.0),
    Key("iid", bool, "Whether all clients share one true model and feature distribution", False),
    _TEST_FRACTION._replace(default=0.1),
    *_VALIDATION_KEYS,
)


def _declare_download_path(file_names: str) -> Key:
    description = f"Path of {file_names}, or of its directory. With null, it is downloaded"
    return Key("path", Path | None, description, None)


DATASETS = index_options(
    Option(
        "digits",
        "1,797 handwritten digits of 8×8 pixels; needs no download",
        "data.readers.digits.read_digits",
        (_TEST_FRACTION._replace(default=0.2), *_VALIDATION_KEYS),
    ),
    Option(
        "mnist",
        "70,000 handwritten digits of 28×28 pixels",
        "data.readers.public_datasets.read_mnist",
        (_declare_download_path("mnist.npz"), *_VALIDATION_KEYS),
    ),
    Option(
        "fashion_mnist",
        "70,000 images of clothing, of 28×28 pixels",
        "data.readers.public_datasets.read_fashion_mnist",
        (
            Key(
                "path",
                Path | None,
                "Directory of the four IDX files. With null, Debian's package or a download",
                None,
            ),
            *_VALIDATION_KEYS,
        ),
    ),
    Option(
        "cifar10",
        "60,000 photographs of 32×32 pixels, in 10 classes",
        "data.readers.public_datasets.read_cifar10",
        (_declare_download_path("cifar-10-python.tar.gz"), *_VALIDATION_KEYS),
    ),
    Option(
        "cifar100",
        "60,000 photographs of 32×32 pixels, in 100 classes, among 500 clients",
        "data.readers.public_datasets.read_cifar100",
        (_declare_download_path("cifar100.sqlite.lzma"), *_VALIDATION_KEYS),
    ),
    Option(
        "emnist",
        "Handwritten characters of 28×28 pixels, by 3,400 writers",
        "data.readers.public_datasets.read_emnist",
        (
            _declare_download_path("emnist_all.sqlite.lzma or fed_emnist.tar.bz2"),
            Key("only_digits", bool, "Whether to read only the 10 digits of the 62 classes", False),
            *_VALIDATION_KEYS,
        ),
    ),
    Option(
        "shakespeare",
        "The lines of 715 Shakespeare roles, for next-character prediction",
        "data.readers.public_datasets.read_shakespeare",
        (_declare_download_path("shakespeare.sqlite.lzma"), *_VALIDATION_KEYS, KNOWN_KEY),
    ),
    Option(
        "stackoverflow",
        "Posts by 342,477 users, for next-word prediction",
        "data.readers.public_datasets.read_stackoverflow",
        (
            _declare_download_path("stackoverflow.sqlite.lzma or stackoverflow.tar.bz2"),
            *_VALIDATION_KEYS,
            KNOWN_KEY,
        ),
    ),
    Option(
        "synthetic",
        "Synthetic(alpha, beta) from the FedProx paper: 60 features and 10 classes",
        "data.readers.synthetic.generate_synthetic",
        _SYNTHETIC_KEYS,
    ),
    Option(
        "table",
        "Your CSV, TSV, Excel, Parquet or JSON Lines files",
        "data.readers.table.read_table",
        _TABLE_KEYS,
        traits=Traits(is_tabular=True),
    ),
    Option(
        "arrays",
        "Your .npz file, or a directory of .npy files",
        "data.readers.arrays.read_arrays",
        _ARRAY_KEYS,
    ),
    Option(
        "images",
        "Your images, in directories CLASS/ or CLIENT/CLASS/",
        "data.readers.images.read_images",
        (*_PATHS, _IMAGE_SIZE, *HOLDOUT_KEYS),
    ),
    Option(
        "leaf",
        "JSON files in LEAF's format",
        "data.readers.leaf.read_leaf",
        (*_PATHS, *HOLDOUT_KEYS, KNOWN_KEY),
    ),
    Option(
        "tff",
        "SQLite or HDF5 files in TensorFlow Federated's formats",
        "data.readers.tff.read_tff",
        _TFF_KEYS,
    ),
    Option(
        "plays",
        "Play scripts in Markdown, with one client per speaker",
        "data.readers.plays.read_plays",
        (_PATH, *HOLDOUT_KEYS, KNOWN_KEY),
    ),
    Option(
        "inline",
        "One value per client, written in the config, for a process that trains no model",
        "data.dataset.InlineDataset",
        (Key("clients", list[Any], "The value of each client"),),
    ),
)
