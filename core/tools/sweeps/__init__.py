"""Many runs of one recipe: which to train, by which worker, and which of them together."""
