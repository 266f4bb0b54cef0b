"""Text, conversations and the models that write them."""
