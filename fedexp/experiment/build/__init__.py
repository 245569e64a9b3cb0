"""Builders that turn a config into an `Experiment`."""
