"""One module for each file format: its header, and how its variables are read."""
