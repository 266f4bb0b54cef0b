"""What each command does, as plain functions shared by the command line and Python."""
