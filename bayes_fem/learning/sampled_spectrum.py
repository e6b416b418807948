"""Traces of any number of functions of A0, after one set-up."""

import itertools
import math

import numpy as np

from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import blocks, paired
from bayes_fem.model.operators import Action, Operator
from bayes_fem.model.spaces import Discretisation
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.traces import FIRST_PROBES, Probes

# The shifts are this far apart in the logarithm. With so many steps for each, the rules err far
# less than the probes do, for functions as steep as log(1 + μ⁻⁸).
_SHIFT_SPACING, _STEPS_PER_SHIFT = 2.0, 6
# Each probe has some fifty basis vectors, so a whole block of them would take too much memory.
_PARTS_OF_A_BLOCK = 4


class SampledSpectrum:
    """For each random probe z, a Gauss rule for ⟨z, f(A0) z⟩, by the rational Lanczos method.

    Attributes:
        eigenvalues: The nodes, of shape (probes, nodes).
    """

    def __init__(self, space: Discretisation, options: SolverOptions, seed: int) -> None:
        self.seed, pencil, probes = seed, space.pencil, Probes.of_fields(space, seed)
        count = math.ceil(math.log(pencil.highest / pencil.lowest) / _SHIFT_SPACING)
        shifts = np.geomspace(pencil.lowest, pencil.highest, 2 * count + 1)[1::2]
        steps = min(_STEPS_PER_SHIFT * count, pencil.size)
        tight, solves = SolverOptions(1e-6, options.method), FIRST_PROBES * _STEPS_PER_SHIFT
        resolvents = [
            (Operator(space, 1.0, float(shift)) ** -1).action(tight, solves) for shift in shifts
        ]
        rules = []
        for block in blocks(space, 0, FIRST_PROBES, "probes"):
            parts = np.array_split(probes.draw(block), min(len(block), _PARTS_OF_A_BLOCK))
            rules += [_gauss_rules(space, part, resolvents, steps) for part in parts]
        inverses, self._weights = map(np.vstack, zip(*rules, strict=True))
        # A basis that ran out of directions has zero rows, whose nodes get no weight.
        nodes = 1 / np.maximum(inverses, 1e-300) - shifts[count // 2]
        self.eigenvalues = np.clip(nodes, pencil.lowest, pencil.highest)

    def trace(self, values: Array) -> Estimate[float]:
        """Of the function that has these values at the `eigenvalues`."""
        forms = np.vecdot(self._weights, values)
        return Estimate(float(forms.mean()), float(forms.std(ddof=1) / len(forms) ** 0.5), False)


def _gauss_rules(
    space: Discretisation, probes: Array, resolvents: list[Action], steps: int
) -> tuple[Array, Array]:
    """The nodes, as eigenvalues of the middle resolvent, and the weights, for each probe."""
    basis, loads = _krylov_bases(space, probes, resolvents, steps)
    middle = resolvents[len(resolvents) // 2]
    columns = [np.vecdot(loads, middle(basis[:, step])[:, None]) for step in range(steps)]
    values, vectors = np.linalg.eigh(space.comm.allreduce(np.stack(columns, axis=-1)))
    return values, paired(space, space.pencil.load(probes), probes)[:, None] * vectors[:, 0] ** 2


def _krylov_bases(
    space: Discretisation, start: Array, resolvents: list[Action], steps: int
) -> tuple[Array, Array]:
    """An orthonormal basis for each row, and its loads: both of shape (rows, steps, unknowns)."""
    basis, loads = np.zeros((2, len(start), steps, start.shape[1]))
    for step, resolvent in zip(range(steps), itertools.cycle(resolvents)):
        new = resolvent(basis[:, step - 1]) if step else start
        before = paired(space, space.pencil.load(new), new)
        for _ in range(2):
            along = space.comm.allreduce(loads[:, :step] @ new[..., None])
            new = new - (along.mT @ basis[:, :step])[:, 0]
        load = space.pencil.load(new)
        after = paired(space, load, new)
        sizes = np.where(after > 1e-16 * before, np.sqrt(np.abs(after)), np.inf)[:, None]
        basis[:, step], loads[:, step] = new / sizes, load / sizes
    return basis, loads
