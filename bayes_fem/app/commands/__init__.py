"""The subcommands: each module has `add_arguments` and `run`, and its docstring is its help."""

COMMANDS = ("solve", "design", "refine", "contraction", "rates", "init")
