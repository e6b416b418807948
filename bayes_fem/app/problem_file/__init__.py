"""The TOML problem file: its keys, the values that they take, and reading it."""
