"""Small problem files, written to the current folder and solved there."""

import json

from mpi4py import MPI

from bayes_fem.app.cli import main

WORLD = MPI.COMM_WORLD
SOLVE = ("solve", "p.toml", "--out", "out")
SMALL = {
    "mesh": "cells = [12, 12]",
    "forward": 'q = "1 + x"',
    "noise": "n = 1e6",
    "data": 'truth = "sin(pi*x)*y"',
    "output": "points = [[0.5, 0.5], [0.3, 0.8]]\ncompute = []\nplots = false",
}
WELLS = 'sensors = "wells.csv"'


def write(path, text):
    if WORLD.rank == 0:
        path.write_text(text)
    WORLD.barrier()


def write_csv(path, **columns):
    rows = (",".join(map(str, row)) for row in zip(*columns.values(), strict=True))
    write(path, "\n".join([",".join(columns), *rows]))


def write_problem(folder, **changes):
    tables = {name: keys for name, keys in (SMALL | changes).items() if keys is not None}
    write(folder / "p.toml", "".join(f"[{name}]\n{keys}\n" for name, keys in tables.items()))


def summary_in(folder):
    return json.loads((folder / "out" / "summary.json").read_text())


def solved(folder, **changes):
    write_problem(folder, **changes)
    assert main(SOLVE) == 0
    return summary_in(folder)
