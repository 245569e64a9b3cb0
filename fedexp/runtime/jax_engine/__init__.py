"""The JAX engine, which compiles a whole federated program to one XLA program."""
