"""The option registry, and the composition and validation of configs."""
