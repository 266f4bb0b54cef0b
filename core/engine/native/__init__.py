"""Optional C++ kernels for one CPU device. Each has JAX code beside it, which defines it."""
