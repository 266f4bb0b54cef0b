"""What uses runs. Only the command line and the Python API import these."""
