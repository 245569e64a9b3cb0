"""Keras model support that is specific to JAX."""
