"""What a model, a task and a kind of data must offer, whether built in or a plug-in."""
