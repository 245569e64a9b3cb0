"""The options of the group `model`."""

from pathlib import Path
from typing import Annotated

from annotated_types import Interval

from fedexp.experiment.config.declarations import Key, Option, Traits, index_options
from fedexp.experiment.config.value_types import FractionBelowOne, create_size_list_type

_MAX_WIDTH = 65_536
_WIDTHS = create_size_list_type(_MAX_WIDTH)
_ChannelCount = Annotated[int, Interval(ge=1, le=512)]

MODELS = index_options(
    Option(
        "mlp",
        "Dense layers with ReLU",
        "learning.models.architectures.build_mlp",
        (Key("hidden", _WIDTHS, "Width of each hidden layer", [200, 200]),),
    ),
    Option(
        "linear",
        "Softmax regression, or linear regression for a regression target",
        "learning.models.architectures.build_linear_model",
    ),
    Option(
        "cnn",
        "3×3 convolutions, max pooling and dense layers",
        "learning.models.architectures.build_cnn",
        (
            Key("filters", create_size_list_type(4096), "Filters of each convolution", [32, 64]),
            Key("hidden", _WIDTHS, "Width of each hidden dense layer", [128]),
            Key("dropout", FractionBelowOne, "Dropout rate", 0.0),
        ),
    ),
    Option(
        "lenet",
        "LeNet-5: two 5×5 convolutions, and dense layers of 120 and 84 units",
        "learning.models.architectures.build_lenet",
    ),
    Option(
        "resnet18",
        "ResNet-18 with GroupNorm",
        "learning.models.architectures.build_resnet18",
        (
            Key("width", _ChannelCount, "Number of channels in the first stage", 64),
            Key("groups", _ChannelCount, "Number of groups in each GroupNorm layer", 2),
        ),
    ),
    Option(
        "lstm",
        "An embedding and stacked LSTMs, for text and other sequences",
        "learning.models.architectures.build_lstm",
        (
            Key(
                "embedding",
                Annotated[int, Interval(ge=1, le=_MAX_WIDTH)],
                "Dimension of the token embedding",
                8,
            ),
            Key("hidden", _WIDTHS, "Units of each LSTM layer", [256, 256]),
        ),
        traits=Traits(accepts_tokens=True),
    ),
    Option(
        "keras",
        "A .keras file, which provides the initial weights and, if it was compiled, the loss",
        "learning.models.model_loading.load_model",
        (Key("path", Path, "Path of the .keras file"),),
        traits=Traits(loads_model_file=True, accepts_tokens=True),
    ),
)
