"""The built-in tasks, written as a plug-in would be."""
