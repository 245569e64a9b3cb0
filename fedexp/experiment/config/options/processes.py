"""The options of the group `process`."""

from typing import Annotated

from annotated_types import Interval

from fedexp.experiment.config.declarations import Key, Option, Traits, index_options
from fedexp.experiment.config.value_types import (
    Count,
    NonNegative,
    Positive,
    Probability,
    SmallCount,
)

_SERVER_GROUPS = ("server_optimizer", "aggregator", "attack")
_ANALYTICS_TRAITS = Traits(
    is_analytics=True,
    holds_out_rows=False,
    is_single_pass=True,
    full_participation=True,
    unused_groups=(*_SERVER_GROUPS, "client_optimizer", "model"),
)
_RAW_ANALYTICS_TRAITS = _ANALYTICS_TRAITS._replace(uses_raw_rows=True)

PROCESSES = index_options(
    Option(
        "fedavg",
        "Federated averaging; with another server optimizer, FedAvgM or FedAdam",
        "learning.algorithms.fed_avg.build_fed_avg",
    ),
    Option(
        "fedsgd",
        "One step per round, on the gradient over all of a client's rows",
        "learning.algorithms.fed_sgd.build_fed_sgd",
        traits=Traits(is_single_pass=True),
    ),
    Option(
        "fedprox",
        "FedAvg with a proximal term towards the server's weights",
        "learning.algorithms.fed_prox.build_fed_prox",
        (Key("mu", NonNegative, "Coefficient of the proximal term", 0.01),),
        runtime_inputs=("mu",),
    ),
    Option(
        "fednova",
        "Normalises each update by its number of local steps",
        "learning.algorithms.fed_nova.build_fed_nova",
    ),
    Option(
        "scaffold",
        "Control variates that correct client drift",
        "learning.algorithms.scaffold.build_scaffold",
    ),
    Option(
        "feddyn",
        "A dynamic regulariser that aligns local optima with the global one",
        "learning.algorithms.fed_dyn.build_fed_dyn",
        (Key("alpha", Positive, "Coefficient of the dynamic regulariser", 0.01),),
        runtime_inputs=("alpha",),
    ),
    Option(
        "mimelite",
        "Clients step with the server's optimizer state; needs momentum or Adam at the clients",
        "learning.algorithms.mime_lite.build_mime_lite",
    ),
    Option(
        "fedexp",
        "FedExP: the server's step size grows as client updates diverge",
        "learning.algorithms.fed_exp.build_fed_exp",
        (Key("epsilon", Positive, "Constant in the denominator of the server's step size", 1e-3),),
        runtime_inputs=("epsilon",),
    ),
    Option(
        "fedbuff",
        "Asynchronous clients; the server steps after every sampler.clients updates",
        "learning.algorithms.fed_buff.build_fed_buff",
        (
            Key(
                "concurrency",
                Count | None,
                "Number of clients that train concurrently. With null, twice `sampler.clients`",
                None,
            ),
            Key(
                "max_staleness",
                Annotated[int, Interval(ge=1, le=1000)],
                "Maximum age of an update, in rounds. An older one is discarded",
                10,
            ),
        ),
    ),
    Option(
        "fedbn",
        "Personalised: each client has its own BatchNorm layers",
        "learning.algorithms.private_layers.build_fed_bn",
    ),
    Option(
        "fedper",
        "Personalised: each client has its own final layers",
        "learning.algorithms.private_layers.build_fed_per",
        (Key("layers", Count, "Number of final layers with weights that are personal", 1),),
    ),
    Option(
        "ditto",
        "Personalised: each client also trains a model regularised towards the global one",
        "learning.algorithms.ditto.build_ditto",
        (Key("mu", NonNegative, "Coefficient of the regulariser; the paper's lambda", 0.1),),
        runtime_inputs=("mu",),
    ),
    Option(
        "local",
        "Baseline: each client trains independently",
        "learning.algorithms.private_layers.build_local_baseline",
        traits=Traits(full_participation=True, resets_sampler=True, unused_groups=_SERVER_GROUPS),
    ),
    Option(
        "pooled",
        "Baseline: centralised training on all rows",
        "learning.algorithms.pooled.build_pooled_baseline",
        traits=Traits(unused_groups=(*_SERVER_GROUPS, "sampler", "conditions")),
    ),
    Option(
        "statistics",
        "Analytics: each feature's count, missing values, mean, standard deviation and extrema",
        "analytics.statistics.build_statistics_process",
        traits=_RAW_ANALYTICS_TRAITS,
    ),
    Option(
        "histogram",
        "Analytics: a histogram of each feature",
        "analytics.histogram.build_histogram_process",
        (Key("bins", SmallCount, "Number of bins per feature", 10),),
        traits=_RAW_ANALYTICS_TRAITS,
    ),
    Option(
        "quantiles",
        "Analytics: exact quantiles of each feature",
        "analytics.quantiles.build_quantiles_process",
        (Key("levels", list[Probability], "Quantile levels to compute", [0.25, 0.5, 0.75]),),
        traits=_RAW_ANALYTICS_TRAITS,
    ),
    Option(
        "kmeans",
        "Analytics: k-means, with one iteration of Lloyd's algorithm per round",
        "analytics.k_means.build_k_means_process",
        (Key("clusters", SmallCount, "Number of clusters", 8),),
        traits=_ANALYTICS_TRAITS,
    ),
)
