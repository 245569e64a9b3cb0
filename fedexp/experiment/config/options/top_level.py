"""The keys outside the groups. Their defaults are in `conf/config.yaml`, Hydra's primary config."""

from pathlib import Path
from typing import Annotated, Any, Literal

from annotated_types import Interval

from fedexp.experiment.config.declarations import Key, KeySection
from fedexp.experiment.config.value_types import (
    Constraint,
    Count,
    NonNegative,
    NonNegativeInteger,
    Seed,
)

_NAME_LENGTH = Constraint(lambda name: 0 < len(name.strip()) <= 200, "1 to 200 characters long")

_EVALUATION_KEYS = (
    Key(
        "every",
        Count,
        "Rounds between evaluations. One also runs before the first round and after the last",
    ),
    Key(
        "metrics",
        list[Any],
        "Additional metrics: auc, f1, precision, recall, mae, rmse, r2, or any Keras metric",
    ),
    Key(
        "fine_tune",
        Annotated[int, Interval(ge=0, le=10_000)],
        "Epochs of local training on each client before an additional evaluation",
    ),
)
_CHECKPOINT_KEYS = (
    Key(
        "every",
        NonNegativeInteger | None,
        "Rounds between checkpoints; 0 disables them. With null, they take 0.5% of the run time",
        affects_result=False,
    ),
)

TOP_LEVEL_KEYS: tuple[Key | KeySection, ...] = (
    Key("name", Annotated[str, _NAME_LENGTH], "Name of the MLflow experiment"),
    Key("seed", Seed, "Seed of the data split, partition, initial weights, cohorts and batches"),
    Key("rounds", Count, "Number of rounds"),
    Key(
        "output_dir",
        Path,
        "Directory of the MLflow store and the run directories",
        affects_result=False,
    ),
    Key(
        "precision",
        Literal["float32", "tf32", "mixed_bfloat16"],
        "Compute precision. tf32 needs executor=jax. It and mixed_bfloat16 are faster on hardware "
        "that supports them, and change results",
    ),
    KeySection("evaluation", _EVALUATION_KEYS),
    KeySection("checkpoint", _CHECKPOINT_KEYS),
    Key(
        "client_memory_gb",
        NonNegative,
        "Memory limit for client states, in GB. States beyond it are stored on disk",
        affects_result=False,
    ),
)
