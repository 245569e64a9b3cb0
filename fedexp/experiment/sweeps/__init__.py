"""Many runs from one command: a grid, or a hyperparameter search."""
