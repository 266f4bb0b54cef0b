"""From a recipe to objects: the only layer that reads the whole recipe."""
