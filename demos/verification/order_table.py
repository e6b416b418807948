"""Observed orders of the posterior mean in L² and H¹, against a manufactured solution.

./run mpirun -n 2 python demos/verification/order_table.py [DIMENSION ...]
"""

import sys
from functools import partial

from common import POWERS, model, shared_out, show, unit_box

from bayes_fem.studies import refinement_study

# Along a side, for each dimension and degree.
CELLS = {
    (1, 1): (64, 128),
    (1, 2): (32, 64),
    (2, 1): (32, 64),
    (2, 2): (16, 32),
    (3, 1): (12, 24),
    (3, 2): (6, 12),
}


def cell(example, dimension, degree):
    study = refinement_study(
        [unit_box(dimension, cells, degree) for cells in CELLS[dimension, degree]],
        lambda space: model(space, *POWERS[example]),
        n=1e7,
        reference="manufactured",
        etas=[],
        trace_rtol=None,
    )
    return f"{study.l2.order:.2f} | {study.h1.order:.2f}"


show("| Example | d | p = 1: L² | H¹ | p = 2: L² | H¹ |\n|---|---|---|---|---|---|")
for dimension in map(int, sys.argv[1:] or (1, 2, 3)):
    for example in POWERS:
        cells = shared_out(partial(cell, example, dimension), (1, 2))
        show(f"| {example} | {dimension} | " + " | ".join(cells) + " |")
