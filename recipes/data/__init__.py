"""Data for the shipped recipes; README.md gives the credits."""
