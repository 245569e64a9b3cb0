"""Writes small files in TensorFlow Federated's formats."""

import io
import lzma
import sqlite3
from contextlib import closing
from pathlib import Path

import h5py
import tensorflow as tf


def serialize_example(features):
    """Returns a serialised `tf.train.Example` with a list of values for each feature."""
    example = tf.train.Example()
    for name, values in features.items():
        list_field = {bytes: "bytes_list", float: "float_list", int: "int64_list"}[type(values[0])]
        getattr(example.features.feature[name], list_field).value.extend(values)
    return example.SerializeToString()


def write_tff_database(name, rows):
    """Writes `rows` of (split, client, features) to the SQLite file `name`.lzma."""
    with closing(sqlite3.connect(name)) as connection, connection:
        connection.execute(
            "CREATE TABLE examples (split_name, client_id, serialized_example_proto)"
        )
        connection.executemany(
            "INSERT INTO examples VALUES (?,?,?)",
            [(*keys, serialize_example(features)) for *keys, features in rows],
        )
    Path(f"{name}.lzma").write_bytes(lzma.compress(Path(name).read_bytes(), lzma.FORMAT_ALONE))
    Path(name).unlink()


def serialize_hdf5(clients):
    """Returns the bytes of an HDF5 file with a group of features for each of `clients`."""
    with h5py.File(content := io.BytesIO(), "w") as root:
        for client, features in clients.items():
            for name, values in features.items():
                root[f"examples/{client}/{name}"] = values
    return content.getvalue()
