"""Weights & Biases and MLflow, which follow a run's history from a thread of their own."""
