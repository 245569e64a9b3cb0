"""The public datasets, read from small files in their formats."""

import gzip
import hashlib
import io
import lzma
import os
import pickle
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from support import get_client_rows, load_test_population
from tff_files import serialize_hdf5, write_tff_database

from fedexp import UsageError
from fedexp.data.readers import public_datasets
from fedexp.data.text import END, START, UNKNOWN

IMAGES, LABELS = np.arange(12, dtype=np.uint8).reshape(3, 2, 2), np.array([2, 0, 1], np.uint8)
TRAIN_IMAGES = "train-images-idx3-ubyte.gz"
FASHION = "dataset=fashion_mnist partition.clients=1"


def encode_idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


@pytest.fixture(name="fashion_directory")
def write_fashion_files(working_directory):
    (working_directory / "files").mkdir()
    for name in public_datasets.SHA256:
        if "ubyte" in name:
            Path("files", name).write_bytes(
                gzip.compress(encode_idx(IMAGES if "images" in name else LABELS))
            )
    return working_directory / "files"


@pytest.fixture(name="download_server")
def start_download_server(fashion_directory, working_directory, monkeypatch):
    """Serves `fashion_directory` on loopback, in place of the download site."""
    hashes = {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest()
        for path in fashion_directory.iterdir()
    }
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=fashion_directory)
    ) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(
            public_datasets, "KERAS_URL", f"http://127.0.0.1:{http_server.server_port}/"
        )
        monkeypatch.setattr(public_datasets, "SHA256", hashes)
        monkeypatch.setattr(public_datasets, "DEBIAN_DIRECTORY", working_directory / "absent")
        monkeypatch.setenv("FEDEXP_CACHE", str(working_directory / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield
        http_server.shutdown()


def test_fashion_mnist_with_gzipped_and_plain_files_reads_both(fashion_directory):
    (fashion_directory / TRAIN_IMAGES).unlink()
    (fashion_directory / TRAIN_IMAGES).with_suffix("").write_bytes(encode_idx(IMAGES))
    population = load_test_population(f"{FASHION} dataset.path=files")
    for x, y in (store.columns for store in population.stores.values()):
        assert np.array_equal(x, IMAGES[..., None].astype(np.float32) / 255)
        assert list(y) == [2, 0, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(encode_idx(IMAGES))[:-9], "cannot be read"),
        (b"<html>Not found</html>", "cannot be read"),
        (gzip.compress(encode_idx(IMAGES)[:-1]), "does not match its declared shape"),
        (gzip.compress(encode_idx(LABELS)), "not an IDX file"),
        (gzip.compress(encode_idx(IMAGES)[:4] + b"\xff" * 12), "exceeds the limit"),
        (gzip.compress(encode_idx(IMAGES[:2])), "equally long"),
    ],
    ids=range(6),
)
def test_fashion_mnist_with_corrupt_file_raises_naming_the_cause(
    fashion_directory, content, message
):
    (fashion_directory / TRAIN_IMAGES).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        load_test_population(f"{FASHION} dataset.path=files")


def test_download_with_corrupt_cached_file_fetches_it_again(download_server, fashion_directory):
    assert load_test_population(FASHION).train.sizes == 3
    Path("cache/downloads", TRAIN_IMAGES).write_bytes(b"truncated")
    assert load_test_population(FASHION).train.sizes == 3
    (fashion_directory / TRAIN_IMAGES).unlink()
    assert load_test_population(FASHION).train.sizes == 3


def test_download_with_wrong_hash_suggests_dataset_path(download_server, fashion_directory):
    (fashion_directory / TRAIN_IMAGES).write_bytes(b"something else")
    with pytest.raises(UsageError, match=r"dataset\.path=DIRECTORY"):
        load_test_population(FASHION)


def test_mnist_with_local_npz_reads_both_splits(working_directory):
    np.savez("mnist.npz", x_train=IMAGES, y_train=LABELS, x_test=IMAGES[:1], y_test=LABELS[:1])
    population = load_test_population("dataset=mnist dataset.path=. partition.clients=1")
    assert np.allclose(population.train.columns[0][..., 0] * 255, IMAGES)
    assert list(population.stores["test"].columns[1]) == [2]


def write_tar(path, members):
    with tarfile.open(path, f"w:{path.rpartition('.')[2]}") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


class CodeRunningPickle:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_cifar10_archive_reads_channels_last_and_rejects_pickled_calls(working_directory):
    planes = np.repeat(np.uint8([[255, 0, 51]]), 1024, axis=1)
    batch = pickle.dumps({b"data": planes, b"labels": [7]}, protocol=4)
    write_tar("cifar-10-python.tar.gz", {"c/data_batch_1": batch, "c/test_batch": batch})
    x, y = load_test_population("dataset=cifar10 dataset.path=. partition.clients=1").train.columns
    assert (x.shape, list(y)) == ((1, 32, 32, 3), [7])
    assert np.allclose(x, [1, 0, 0.2])
    write_tar(
        "cifar-10-python.tar.gz",
        {"c/data_batch_1": pickle.dumps(CodeRunningPickle()), "c/test_batch": batch},
    )
    with pytest.raises(UsageError, match=r"mkdir, which is not allowed"):
        load_test_population("dataset=cifar10 dataset.path=.")
    assert not Path("ran").exists()


def test_archive_with_path_traversal_or_excessive_expansion_raises(working_directory):
    write_tar("up.tar.gz", {"../" * 20 + str(working_directory / "escaped"): b"x"})
    with pytest.raises(UsageError, match="outside the destination"):
        load_test_population("dataset=tff dataset.path=up.tar.gz")
    assert not (working_directory / "escaped").exists()
    write_tar("bomb.tar.bz2", {"a_train.h5": bytes(2**26 + 1)})
    with pytest.raises(UsageError, match="1,000 times its size"):
        load_test_population("dataset=tff dataset.path=bomb.tar.bz2")


def test_cifar100_with_shared_client_ids_prefixes_test_clients(working_directory):
    def build_example(label):
        return {"image": [51] * 3072, "label": [label], "coarse_label": [3]}

    rows = [
        ("train", "0", build_example(99)),
        ("train", "1", build_example(0)),
        ("test", "0", build_example(5)),
    ]
    write_tff_database("cifar100.sqlite", rows)
    population = load_test_population("dataset=cifar100 dataset.path=.")
    x, y = get_client_rows(population)["0"]
    assert (x.shape, x.max(), list(y), population.class_count) == (
        (1, 32, 32, 3),
        np.float32(0.2),
        [99],
        100,
    )
    assert list(get_client_rows(population, "test")) == ["test/0"]


def test_shakespeare_with_short_length_yields_next_character_windows(working_directory):
    texts = [("train", b"abab"), ("train", b"b"), ("test", b"az")]
    write_tff_database(
        "shakespeare.sqlite", [(split, "KING's", {"snippets": [t]}) for split, t in texts]
    )
    population = load_test_population(
        "dataset=shakespeare dataset.path=. composition.transforms=[{tokenize:{length:3}}]"
    )
    b, a = 4, 5
    x, y = get_client_rows(population)["KING's"]
    assert x.tolist() == [[START, a, b], [a, b, 0], [START, b, 0]]
    assert y.tolist() == [[a, b, a], [b, END, 0], [b, END, 0]]
    assert population.stores["test"].columns[1].tolist() == [[a, UNKNOWN, END]]
    assert population.class_count == 6


def test_emnist_and_stackoverflow_with_hdf5_archives_read_each_client(working_directory):
    writer = {"pixels": np.ones((2, 28, 28), "float32"), "label": np.int32([3, 61])}
    content = serialize_hdf5({"f0001": writer, "f0002": writer})
    write_tar("fed_emnist.tar.bz2", {"fed_emnist_train.h5": content, "fed_emnist_test.h5": content})
    population = load_test_population("dataset=emnist dataset.path=fed_emnist.tar.bz2")
    assert (str(population.train.row_type), population.class_count) == (
        "<x=float32[28,28,1],y=int32>",
        62,
    )
    assert list(get_client_rows(population)["f0002"][1]) == [3, 61]

    posts = serialize_hdf5({"007": {"tokens": [b"To be or  not to", b"be to"], "score": [1, 2]}})
    members = {f"stackoverflow_{split}.h5": posts for split in ("train", "held_out", "test")}
    write_tar("stackoverflow.tar.bz2", members)
    words = "composition.transforms=[{tokenize:{vocabulary:2}}]"
    population = load_test_population(f"dataset=stackoverflow dataset.path=. {words}")
    assert population.encoder.token_encoder.vocabulary == ["to", "be"]
    assert (
        get_client_rows(population)["007"][1][0].tolist()
        == [4, 5, UNKNOWN, UNKNOWN, 4, END] + [0] * 14
    )


EMNIST_LABELS = {
    "all_train": [3, 61, 10],
    "all_test": [36],
    "digits_only_train": [3, 9],
    "digits_only_test": [0],
}


def generate_pixels(label):
    return np.random.default_rng(label).random((28, 28), np.float32)


@pytest.mark.parametrize(
    ("path", "only_digits", "variant", "class_count"),
    [
        ("emnist_all.sqlite.lzma", False, "all", 62),
        (".", True, "digits_only", 10),
        ("tff_cache", False, "all", 62),
        ("tff_cache/emnist_all.sqlite", True, "digits_only", 10),
    ],
)
def test_emnist_sqlite_file_reads_splits_of_variant(
    working_directory, path, only_digits, variant, class_count
):
    rows = [
        (split, "f0000_14", {"pixels": generate_pixels(label).ravel().tolist(), "label": [label]})
        for split, labels in EMNIST_LABELS.items()
        for label in labels
    ]
    write_tff_database("emnist_all.sqlite", rows)
    Path("tff_cache").mkdir()
    content = lzma.decompress(Path("emnist_all.sqlite.lzma").read_bytes())
    Path("tff_cache/emnist_all.sqlite").write_bytes(content)
    population = load_test_population(
        f"dataset=emnist dataset.path={path} dataset.only_digits={only_digits}"
    )
    assert population.class_count == class_count
    for split in ("train", "test"):
        x, y = get_client_rows(population, split)["f0000_14"]
        assert list(y) == EMNIST_LABELS[f"{variant}_{split}"]
        np.testing.assert_array_equal(x[..., 0], [generate_pixels(label) for label in y])


def test_emnist_only_digits_with_62_class_archive_raises(working_directory):
    content = serialize_hdf5(
        {"f0": {"pixels": np.ones((1, 28, 28), "float32"), "label": np.int32([61])}}
    )
    write_tar("fed_emnist.tar.bz2", {"fed_emnist_train.h5": content, "fed_emnist_test.h5": content})
    with pytest.raises(UsageError, match="has all 62 classes"):
        load_test_population(
            "dataset=emnist dataset.path=fed_emnist.tar.bz2 dataset.only_digits=true"
        )


def test_emnist_wrong_path_error_names_dataset_path(working_directory):
    with pytest.raises(UsageError, match=r"fed_emnist\.tar\.bz2 or emnist_all\.sqlite\.lzma"):
        load_test_population("dataset=emnist dataset.path=.")
    write_tff_database("other.sqlite", [("train", "a", {"label": [1]})])
    with pytest.raises(UsageError, match=r"no split 'all_train'.*dataset\.path"):
        load_test_population("dataset=emnist dataset.path=other.sqlite.lzma")


def test_stackoverflow_sqlite_file_reads_tokens_and_skips_heldout(working_directory):
    metadata = {
        "creation_date": [b"2008-08-10 08:28:52.1 UTC"],
        "score": [-1],
        "tags": [b"sql|median"],
        "title": [b""],
        "type": [b"answer"],
    }
    posts = [
        ("train", "007", b"null . null"),
        ("heldout", "010", b"unused unused unused unused"),
        ("train", "007", b"null"),
        ("train", "007", b"."),
        ("test", "007", b". new"),
    ]
    rows = [(split, user, metadata | {"tokens": [text]}) for split, user, text in posts]
    write_tff_database("stackoverflow.sqlite", rows)
    population = load_test_population("dataset=stackoverflow dataset.path=.")
    assert population.encoder.token_encoder.vocabulary == ["null", "."]
    assert list(get_client_rows(population)) == ["007"]
    expected = [[4, 5, 4, END], [4, END, 0, 0], [5, END, 0, 0]]
    assert get_client_rows(population)["007"][1][:, :4].tolist() == expected
    assert get_client_rows(population, "test")["007"][1][:, :3].tolist() == [[5, UNKNOWN, END]]
