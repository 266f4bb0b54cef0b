"""Trains, stores and restores any model. It knows no domain, and imports no kit and no tool."""
