"""Scoring weights on held-out data, and the hooks that look at them."""
