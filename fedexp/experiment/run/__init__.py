"""The training loop, checkpoints and progress of one run."""
