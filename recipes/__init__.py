"""Shipped recipes and their example plug-ins."""
