"""The built-in kinds of data."""
