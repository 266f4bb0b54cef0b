"""What any module may ask of the host: atomic files, messages to the user, and the Hub."""
