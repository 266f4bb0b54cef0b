"""A model as flat, named arrays: naming, selecting and counting them."""
