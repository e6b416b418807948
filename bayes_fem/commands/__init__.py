"""The subcommands: each module has `add_arguments` and `run`, and its docstring is its help."""

from bayes_fem.commands import init, solve

COMMANDS = {"solve": solve, "init": init}
