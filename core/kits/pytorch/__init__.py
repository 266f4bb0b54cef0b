"""PyTorch modules and the models of `transformers`, run as JAX programs."""
