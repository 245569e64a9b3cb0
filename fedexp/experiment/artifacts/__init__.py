"""The files that a run writes, and prediction from them."""
