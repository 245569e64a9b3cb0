"""Graph rewrites that replace TensorFlow operations with faster or stricter kernels."""
