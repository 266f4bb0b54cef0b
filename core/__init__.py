"""Everything that trains, stores and uses a model. docs/code-map.md is the guide."""
