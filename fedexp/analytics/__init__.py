"""Federated analytics: processes that summarise the data and train no model."""
