"""The built-in models, written as a plug-in would be."""
