"""Executors: the engine, and the reference executors that define what it must compute."""
