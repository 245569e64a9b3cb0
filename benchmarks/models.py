"""Times training per example against Keras's `fit` at the same batch size.

    python benchmarks/models.py [MODEL ...]

Each framework runs in its own process, with its default settings and all the cores. The rows are
random. fedexp's are split among four clients, which all participate.
"""

import subprocess
import sys
import time
from statistics import median

import numpy as np
from limits import report_measurements

BATCH_SIZE = 32
# For each model: a row's shape, the vocabulary size if a row is tokens, and the row count.
DATASETS = {
    "resnet18": ((32, 32, 3), None, 256),
    "lenet": ((28, 28, 1), None, 4096),
    "transformer": ((64,), 2000, 1024),
    "gru": ((64,), 2000, 1024),
    "wide_table": ((5000,), None, 4096),
    "large_embedding": ((20,), 200_000, 32_768),
}
# A model, an override to measure, and the overrides that its baseline also has.
OPTIONS = [
    ("wide_table", "executor.threads=2", ["sampler.clients=1"]),
    ("transformer", "executor.threads=2", ["sampler.clients=1"]),
    ("wide_table", "precision=mixed_bfloat16", []),
]


def build_network(kind):
    from keras import Input, Model, layers

    from fedexp.learning.models import architectures

    shape, vocabulary_size, _ = DATASETS[kind]
    if kind == "resnet18":
        return architectures.build_resnet18(shape, 10, width=64, groups=2)
    if kind == "lenet":
        return architectures.build_lenet(shape, 10)
    x = inputs = Input(shape, dtype="int32" if vocabulary_size else "float32")
    x = layers.Embedding(vocabulary_size, 64)(x) if vocabulary_size else x
    for _ in range(2 * (kind == "transformer")):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(256, "gelu")(x)))
    if vocabulary_size:
        x = layers.GRU(128)(x) if kind == "gru" else layers.GlobalAveragePooling1D()(x)
    else:
        x = layers.Dropout(0.1)(layers.ReLU()(layers.BatchNormalization()(layers.Dense(256)(x))))
    return Model(inputs, layers.Dense(10)(x))


def generate_dataset(kind):
    from fedexp.data.dataset import Dataset, Examples

    (shape, vocabulary_size, row_count), rng = DATASETS[kind], np.random.default_rng(0)
    if vocabulary_size:
        x = rng.integers(0, vocabulary_size, (row_count, *shape)).astype("int32")
    else:
        x = rng.random((row_count, *shape)).astype("float32")
    y = np.arange(row_count, dtype="int32") % 10
    return Dataset(Examples(x, y), Examples(x[:20], y[:20]))


def time_keras_epochs(kind):
    import keras

    model, data = build_network(kind), generate_dataset(kind).train
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.01), loss, metrics=["accuracy"])
    end_times = []
    timer = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: end_times.append(time.perf_counter())
    )
    model.fit(data.x, data.y, BATCH_SIZE, epochs=4, verbose=0, callbacks=[timer])
    return np.diff(end_times)


def time_fedexp_rounds(kind, *extra_overrides):
    from fedexp.experiment.config.hydra_composition import compose_config
    from fedexp.runtime.machine import pin

    overrides = f"""dataset._target_=__main__.generate_dataset
        dataset.kind={kind} partition.clients=4
        model._target_=__main__.build_network model.kind={kind} composition.batch_size={BATCH_SIZE}
        client_optimizer.lr=0.01"""
    config = compose_config([*overrides.split(), *extra_overrides])
    pin(config.threads)
    from fedexp.experiment.build.builder import build_experiment
    from fedexp.experiment.run.training import TrainingSession

    training = TrainingSession(build_experiment(config))
    return [training.run_round(round_)["time/round_s"] for round_ in range(1, 5)][1:]


def time_in_subprocess(*arguments):
    process = subprocess.run([sys.executable, __file__, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    return float(process.stdout)


def measure_all():
    for kind in sys.argv[1:] or DATASETS:
        fedexp_seconds = time_in_subprocess("--fedexp", kind)
        ratio = fedexp_seconds / time_in_subprocess("--keras", kind)
        per_example = f"{fedexp_seconds / DATASETS[kind][2] * 1e6:,.0f} µs per example"
        yield f"`{kind}`, at {per_example}: time relative to `fit`", ratio, 1
    for kind, option, shared_overrides in OPTIONS:
        if kind in (sys.argv[1:] or DATASETS):
            option_seconds, baseline_seconds = (
                time_in_subprocess("--fedexp", kind, *shared_overrides, *extra)
                for extra in ([option], [])
            )
            yield (
                f"`{kind}` with `{' '.join([option, *shared_overrides])}`, relative to the default",
                option_seconds / baseline_seconds,
                None,
            )


if __name__ == "__main__":
    timers = {"--keras": time_keras_epochs, "--fedexp": time_fedexp_rounds}
    if time_steps := timers.get("".join(sys.argv[1:2])):
        print(median(time_steps(*sys.argv[2:])))
    else:
        report_measurements(measure_all())
