"""The host's loop around the compiled step, and its parts."""
