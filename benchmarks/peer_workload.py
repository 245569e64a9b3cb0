"""Runs one of the peers' workloads through the real runner, with tracking on.

python benchmarks/peer_workload.py mlp|cnn|crowd|lstm|resnet|lora [OVERRIDE ...]
"""

import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).with_name("peers")))

import numpy as np
import workloads
from round_timer import RoundTimer

from fedexp.data.dataset import Dataset, Examples
from fedexp.experiment.config.hydra_composition import compose_config
from fedexp.experiment.run.launch import launch_run
from fedexp.experiment.run.progress import ProgressObserver

WORKLOAD = workloads.parse_workload()
MODELS = {
    "mlp": "model=mlp model.hidden=[200,200]",
    "cnn": "model=cnn model.filters=[32,64] model.hidden=[128]",
    "crowd": "model=linear",
    "resnet": "model=resnet18 model.width=64 model.groups=2",
}


def load_dataset():
    clients = workloads.load_clients(WORKLOAD)
    client_indices = np.repeat(np.arange(len(clients)), [len(y) for _, y in clients])
    x, y = map(np.concatenate, zip(*clients, strict=True))
    test = Examples(*workloads.load_test_examples(WORKLOAD))
    return Dataset(Examples(x, y, client_indices), test)


def create_sampler():
    cohorts = workloads.draw_cohorts(WORKLOAD)
    return lambda round_: cohorts[round_ - 1]


def build_model():
    import keras_models

    return keras_models.build_model(WORKLOAD.name)


class TimingObserver(ProgressObserver):
    def __init__(self):
        super().__init__()
        self.timer = RoundTimer(WORKLOAD.rounds)

    def report_round(self, round_, metrics):
        super().report_round(round_, metrics)
        self.timer.record_round()


def main():
    model = MODELS.get(WORKLOAD.name, "model._target_=__main__.build_model")
    with tempfile.TemporaryDirectory() as output_dir, TimingObserver() as observer:
        overrides = f"""
            dataset._target_=__main__.load_dataset sampler._target_=__main__.create_sampler
            {model} composition.batch_size={WORKLOAD.batch_size}
            client_optimizer.lr={WORKLOAD.learning_rate} output_dir={output_dir}
            rounds={WORKLOAD.rounds} evaluation.every={WORKLOAD.rounds}"""
        result = launch_run(compose_config([*overrides.split(), *sys.argv[2:]]), observer)
    observer.timer.print_report("fedexp", WORKLOAD.name, result.metrics["eval/accuracy"])


if __name__ == "__main__":
    main()
