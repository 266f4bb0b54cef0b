"""Starting, resuming, forking and opening a run. launch.py has the sequence."""
