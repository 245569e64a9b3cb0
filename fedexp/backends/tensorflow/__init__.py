"""The TensorFlow backend, which is the default."""
