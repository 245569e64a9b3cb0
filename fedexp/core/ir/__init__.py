"""The flat, typed intermediate representation of a federated program."""
