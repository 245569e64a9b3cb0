"""The JAX backend, which needs the extra `jax`."""
