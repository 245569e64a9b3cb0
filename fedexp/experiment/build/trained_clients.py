"""Restricts an evaluation of personal models to the clients whose models have trained."""

from dataclasses import replace

import keras
import numpy as np

from fedexp.core.types.values import Array
from fedexp.experiment.build.evaluations import EvaluationPlan


def restrict_to_trained(
    evaluation: EvaluationPlan, is_trained: Array, client_sizes: Array
) -> EvaluationPlan:
    """Returns `evaluation` without the clients whose private weights are still the initial ones.

    `is_trained` and `client_sizes` have an entry for each training client.
    """
    if (train_indices := evaluation.train_indices) is None:
        return evaluation
    if "tuning_data" in evaluation.columns:  # fine-tuning trains every client that has rows
        is_trained = is_trained | (client_sizes > 0)
    rows = np.flatnonzero((train_indices >= 0) & is_trained[train_indices])
    if len(rows) == len(train_indices):
        return evaluation
    return replace(
        evaluation,
        client_ids=[evaluation.client_ids[row] for row in rows.tolist()],
        columns=keras.tree.map_structure(lambda column: column[rows], evaluation.columns),
        train_indices=train_indices[rows],
    )
