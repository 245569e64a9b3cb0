"""Readers for the options of the config group `dataset`."""
