"""Runs the engine's blocks on the workers of a Dask cluster."""
