"""Keras models as pure functions, and the task that each model's loss defines."""
