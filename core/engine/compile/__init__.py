"""How steps become programs for one kind of device, and what those programs would take."""
