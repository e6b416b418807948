"""What the verification demos share: the three examples, and spreading cases over the ranks."""

from pathlib import Path

import numpy as np
from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.io.meshes import box_mesh
from bayes_fem.plot.figures import save_png

WORLD = MPI.COMM_WORLD

# The power in A, alpha, and the power in the noise. Example 3 has ℓ = 0.5 and β = 0.2.
POWERS = {1: (1, 2, 0), 2: (1, 2, 0.25), 3: (0.875, 1.75, 0.175)}


def q(x):
    return 10 + 8 * np.sin(3 * x[0] + x[1] - x[2])


def r(x):
    return 1 + 0.7 * np.cos(3 * x[0] - 2 * x[1] + x[2])


def model(space, forward_power, alpha, noise_power, q=q, r=r):
    A0 = space.laplacian()
    noise = bf.Gaussian((A0**noise_power + r) ** -2) if noise_power else None
    return bf.InverseProblem(A=A0**forward_power + q, prior=bf.Gaussian(A0**-alpha), noise=noise)


def unit_box(dimension, cells, degree=1):
    """On this rank alone."""
    return bf.Space(box_mesh([cells] * dimension, comm=MPI.COMM_SELF), degree)


def shared_out(work, cases):
    """`work(case)` for all cases, on all ranks. Small problems are best solved one to a rank."""
    cases = list(cases)
    parts = WORLD.allgather([work(case) for case in cases[WORLD.rank :: WORLD.size]])
    return [parts[index % WORLD.size][index // WORLD.size] for index in range(len(cases))]


def show(text):
    if WORLD.rank == 0:
        print(text, flush=True)


def save(figure, name):
    if WORLD.rank == 0:
        save_png(figure, name)
        print("The figure is", Path(name).resolve())
