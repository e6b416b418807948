"""The files of a results folder, and replacing them without risk to earlier results."""
