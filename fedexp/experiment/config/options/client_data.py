"""The options of the groups `partition` and `composition`: each client's rows and batches."""

from typing import Any

from fedexp.experiment.config.declarations import Key, Option, Traits, index_options
from fedexp.experiment.config.value_types import Count, Positive, SmallCount

_CLIENTS = Key("clients", Count, "Number of clients", 10)
_ALPHA = Key("alpha", Positive, "Dirichlet concentration; smaller is more heterogeneous", 0.5)
TRANSFORMS_KEY = Key(
    "transforms",
    list[Any],
    "Preprocessing steps, such as [normalize, {crop: 24}, flip]. "
    "The others are tokenize, cap, standardize and reshape",
    [],
)

PARTITIONS = index_options(
    Option(
        "auto",
        "Natural if the data has client ids, and otherwise IID",
        "data.partition.partition_auto",
        (
            Key(
                "clients",
                Count | None,
                "Number of clients if the data has no client ids. With null, 10",
                None,
            ),
        ),
    ),
    Option("natural", "One client per client id in the data", "data.partition.partition_natural"),
    Option("iid", "Random subsets of equal size", "data.partition.partition_iid", (_CLIENTS,)),
    Option(
        "dirichlet",
        "Label skew: each class is split among the clients by a Dirichlet draw",
        "data.partition.partition_dirichlet",
        (
            _CLIENTS,
            _ALPHA,
            Key(
                "balanced",
                bool,
                "Whether a client that has reached the mean client size gets no further class",
                False,
            ),
        ),
    ),
    Option(
        "labels",
        "Label skew: each client has a fixed number of classes",
        "data.partition.partition_by_labels",
        (_CLIENTS, Key("labels", Count, "Number of classes per client", 2)),
    ),
    Option(
        "shards",
        "Label skew: rows are sorted by class and split into shards",
        "data.partition.partition_by_shards",
        (_CLIENTS, Key("shards", Count, "Number of shards per client", 2)),
    ),
    Option(
        "quantity",
        "Quantity skew: random rows, with client sizes from a Dirichlet draw",
        "data.partition.partition_by_quantity",
        (_CLIENTS, _ALPHA),
    ),
)

COMPOSITIONS = index_options(
    Option(
        "batches",
        "A client's rows in batches, including the final partial batch",
        "data.batches.batches",
        (
            Key("batch_size", Count, "Number of rows per batch", 20),
            Key("epochs", SmallCount, "Number of local epochs per round", 1),
            Key("shuffle", bool, "Whether a client's training rows are shuffled", True),
            TRANSFORMS_KEY,
        ),
        traits=Traits(has_fixed_batches=True),
    ),
)
