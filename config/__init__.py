"""Recipes as text and as checked values. Nothing here imports JAX."""
