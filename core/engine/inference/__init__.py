"""What uses a stored model: scoring, predicting, and rebuilding its moving average."""
