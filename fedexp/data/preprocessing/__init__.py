"""Encoders that are fitted on training rows, and transforms that apply to each batch."""
