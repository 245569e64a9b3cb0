"""`fedexp predict`: applies a run's model to raw rows, and prints the predictions as CSV."""

import csv
import sys
from argparse import Namespace
from pathlib import Path

from fedexp.core.backend import get_backend
from fedexp.experiment.artifacts.model_layout import read_model_backend
from fedexp.experiment.storage.csv_escaping import escape_formula
from fedexp.runtime.machine import can_pin, pin


def main(options: Namespace) -> int:
    backend = read_model_backend(Path(options.run))
    if can_pin(1, backend=backend):
        pin(1, backend=backend)
        get_backend()  # without its settings, JAX would use TF32 on a GPU
    from fedexp.experiment.artifacts.prediction import predict

    predictions = predict(options.run, options.path, options.client)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for row in (predictions.columns, *predictions.itertuples(index=False)):
        writer.writerow(escape_formula(cell) if isinstance(cell, str) else cell for cell in row)
    return 0
