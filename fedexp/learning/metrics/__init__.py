"""Evaluation metrics that aggregate exactly over batches and clients."""
