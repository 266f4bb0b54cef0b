"""One adapter for each way of writing a model, to and from flat, named arrays."""
