"""Traces of any number of functions of A0, after one set-up."""

import itertools
import math

import numpy as np

from bayes_fem.linalg.matrix import Array, Map
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import batches, paired
from bayes_fem.model.laplacian import Laplacian
from bayes_fem.model.operators import Operator
from bayes_fem.model.spaces import Discretisation, Stream
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.traces import FIRST_PROBES

# The shifts are this far apart in the logarithm. With so many steps for each, the rules err far
# less than the probes do, for functions as steep as log(1 + μ⁻⁸).
_SHIFT_SPACING, _STEPS_PER_SHIFT = 2.0, 6
# Each probe has some fifty basis vectors, so a whole batch of them would take too much memory.
_PARTS_OF_A_BATCH = 4


class SampledSpectrum:
    """For each random probe z, a Gauss rule for ⟨z, f(A0) z⟩, by the rational Lanczos method.

    Creating it is collective.

    Attributes:
        eigenvalues: The nodes, of shape (probes, nodes).
    """

    def __init__(self, laplacian: Laplacian, options: SolverOptions, seed: int) -> None:
        self.seed, space, pencil = seed, laplacian.space, laplacian.pencil
        count = math.ceil(math.log(pencil.highest / pencil.lowest) / _SHIFT_SPACING)
        shifts = np.geomspace(pencil.lowest, pencil.highest, 2 * count + 1)[1::2]
        steps = min(_STEPS_PER_SHIFT * count, space.size)
        tight = options.with_rtol(1e-6).for_solves(FIRST_PROBES * _STEPS_PER_SHIFT)
        resolvents = [
            (Operator(laplacian, 1.0, float(shift)) ** -1).action(tight) for shift in shifts
        ]
        rules = []
        for batch in batches(space, 0, FIRST_PROBES, "probes"):
            probes = space.white_noise(seed, Stream.PROBE, batch)
            parts = np.array_split(probes, min(len(batch), _PARTS_OF_A_BATCH))
            rules += [_gauss_rules(space, part, resolvents, steps) for part in parts]
        inverses, self._weights = map(np.vstack, zip(*rules, strict=True))
        # A basis that ran out of directions has zero rows, whose nodes get no weight.
        nodes = 1 / np.maximum(inverses, 1e-300) - shifts[count // 2]
        self.eigenvalues = np.clip(nodes, pencil.lowest, pencil.highest)

    def trace(self, values: Array) -> Estimate[float]:
        """An estimate of tr f(A0), given the values of f at the `eigenvalues`."""
        forms = np.vecdot(self._weights, values)
        return Estimate(float(forms.mean()), float(forms.std(ddof=1) / len(forms) ** 0.5), False)


def _gauss_rules(
    space: Discretisation, probes: Array, resolvents: list[Map], steps: int
) -> tuple[Array, Array]:
    """The nodes, as eigenvalues of the middle resolvent, and the weights, for each probe."""
    basis, duals = _krylov_bases(space, probes, resolvents, steps)
    middle = resolvents[len(resolvents) // 2]
    columns = [np.vecdot(duals, middle(basis[:, step])[:, None]) for step in range(steps)]
    values, vectors = np.linalg.eigh(space.comm.allreduce(np.stack(columns, axis=-1)))
    return values, paired(space, space.apply_mass(probes), probes)[:, None] * vectors[:, 0] ** 2


def _krylov_bases(
    space: Discretisation, start: Array, resolvents: list[Map], steps: int
) -> tuple[Array, Array]:
    """For each row, an orthonormal basis and its duals, of shape (rows, steps, unknowns)."""
    basis, duals = np.zeros((2, len(start), steps, start.shape[1]))
    for step, resolvent in zip(range(steps), itertools.cycle(resolvents)):
        new = resolvent(basis[:, step - 1]) if step else start
        before = paired(space, space.apply_mass(new), new)
        for _ in range(2):
            along = space.comm.allreduce(duals[:, :step] @ new[..., None])
            new = new - (along.mT @ basis[:, :step])[:, 0]
        dual = space.apply_mass(new)
        after = paired(space, dual, new)
        sizes = np.where(after > 1e-16 * before, np.sqrt(np.abs(after)), np.inf)[:, None]
        basis[:, step], duals[:, step] = new / sizes, dual / sizes
    return basis, duals
