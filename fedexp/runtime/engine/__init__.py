"""The TensorFlow engine: one function call for each block of clients, on one thread per core.

`execution` imports `codegen`, which imports `planning` and `rewrites`.
"""
