"""Keras models as pure functions, and the algorithms that train and evaluate them."""
