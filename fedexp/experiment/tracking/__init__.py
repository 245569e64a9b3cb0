"""Logging to MLflow from a child process."""
