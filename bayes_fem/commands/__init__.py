"""The subcommands: each module has `add_arguments` and `run`, and its docstring is its help."""

from bayes_fem.commands import contraction, design, init, rates, refine, solve

COMMANDS = {
    "solve": solve,
    "design": design,
    "refine": refine,
    "contraction": contraction,
    "rates": rates,
    "init": init,
}
