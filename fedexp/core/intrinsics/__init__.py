"""The federated operations that a traced function can call."""
