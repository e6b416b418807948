"""The report of a run, and its messages on the terminal."""
