"""Documents, token files, conversations and prompts, with their tokenizers."""
