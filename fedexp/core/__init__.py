"""The federated language and the protocols of its backends. It imports no framework."""
