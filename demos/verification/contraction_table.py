"""Fitted and predicted exponents of contraction, with linear elements and varying q and r.

./run mpirun -n 2 python demos/verification/contraction_table.py [DIMENSION ...]
"""

import sys
from functools import partial

from common import POWERS, model, shared_out, show, unit_box

from bayes_fem.studies import contraction_study

CELLS = {1: 256, 2: 32, 3: 16}
# The last is past saturation.
GAMMAS = (1, 1.5, 2, 4)


def cell(example, dimension, gamma):
    problem = model(unit_box(dimension, CELLS[dimension]), *POWERS[example])
    exponent = contraction_study(problem, gamma, n=6, etas=[]).exponent
    return f"{exponent.fitted} ({exponent.predicted:.3f})"


show("| Example | d | " + " | ".join(f"γ = {gamma}" for gamma in GAMMAS) + " |")
show("|---" * (2 + len(GAMMAS)) + "|")
for dimension in map(int, sys.argv[1:] or CELLS):
    for example in (1, 2, 3) if dimension < 3 else (1, 2):
        cells = shared_out(partial(cell, example, dimension), GAMMAS)
        show(f"| {example} | {dimension} | " + " | ".join(cells) + " |")
