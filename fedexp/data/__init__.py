"""Datasets, their partition among clients, and the client store that programs read."""
