"""TensorFlow Federated's module path `tff.backends.mapreduce`."""

from fedexp.core.intrinsics.aggregations import federated_secure_modular_sum

__all__ = ["federated_secure_modular_sum"]
