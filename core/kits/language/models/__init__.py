"""`gpt` and `llama`, and their published formats."""
