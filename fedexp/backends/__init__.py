"""Implementations of `fedexp.core.backend.Backend`, one for each framework."""

from fedexp.backends import mapreduce

__all__ = ["mapreduce"]
