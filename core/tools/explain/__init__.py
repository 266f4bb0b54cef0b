"""Replaying a step of a stored run, to find out what went wrong in it."""
