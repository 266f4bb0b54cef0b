"""A stored model in forms that run without trainer."""
