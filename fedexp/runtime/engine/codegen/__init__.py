"""Generation of the TensorFlow function that processes one block of clients."""
