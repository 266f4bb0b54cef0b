"""Reinforcement learning in environments that are written in JAX."""
