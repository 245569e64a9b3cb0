"""Federated types, their notation, and Python values checked against them."""
