"""A preconditioner for x − G V x = b that solves this equation exactly among the low modes of A0.

x is a stack of fields, the *channels*. Each *deviation* in V is what a varying coefficient adds to
an operator, and turns one channel into a source. G is the matrix of functions of A0 that gives each
channel's response to each source. G V is large on low modes only, so those decide the iterations.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from bayes_fem.linalg.costs import iteration_seconds
from bayes_fem.linalg.low_modes import LowModes, modes_kept
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.pencil import SparsePencil
from bayes_fem.linalg.rational import Symbol, sample_points

# Every rank holds dense matrices of these sizes.
_MOST_NODES, _MOST_UNKNOWNS = 2500, 4000
_POWER_STEPS = 3


@dataclass(frozen=True)
class Deviation:
    """One entry of V.

    Attributes:
        channel: The index of the field that it acts on.
        size: A bound on its norm.
        among: Gives its matrix in the basis of some modes.
    """

    channel: int
    size: float
    among: Callable[[LowModes], Array]


class Deflation:
    """The inverse of I − G V on the low modes, and the identity on all others. All is collective.

    It is the identity on all modes if there is no deviation, or the pencil has no level that is
    small enough.

    Args:
        pencil: That of A0.
        responses: G, from eigenvalues to an array of shape (channels, deviations, eigenvalues).
        solves: About how many equations will be solved. Many of them pay for more modes.

    Attributes:
        sensitivity: About the most by which it enlarges an error in b, in the first channel of x.
        remaining_gain: About the size of G V on the modes that it leaves out; 0 if it has none.
    """

    def __init__(
        self, pencil: object, responses: Symbol, deviations: Sequence[Deviation], solves: float
    ) -> None:
        self.sensitivity, self.remaining_gain, self._modes = 1.0, 0.0, None
        if not (deviations and isinstance(pencil, SparsePencil)):
            return
        level, gain = _level(pencil, responses, deviations, solves)
        if level is None:
            return
        self.remaining_gain = gain
        self._pencil, self._modes = pencil, pencil.low_modes(level)
        self._inputs = [each.channel for each in deviations]
        self._responses = responses(np.maximum(self._modes.eigenvalues, pencil.lowest))
        self._matrices = np.array([each.among(self._modes) for each in deviations])
        loop = np.einsum("ifm,fmn->imfn", -self._responses[self._inputs], self._matrices, order="C")
        loop = loop.reshape(self._matrices[..., 0].size, -1)
        loop[np.diag_indices_from(loop)] += 1
        self._factors = linalg.lu_factor(loop, check_finite=False)
        self.sensitivity = pencil.comm.bcast(self._sensitivity())

    def __call__(self, scaled: Array) -> Array:
        """Apply it to fields of shape (channels, columns, nodes), times the `root_volumes`."""
        if self._modes is None:
            return scaled
        weights = self._pencil.root_volumes
        amplitudes = self._modes.amplitudes(self._pencil.apply_mass(scaled / weights))
        return scaled + weights * self._modes.vectors(self._correction(amplitudes))

    def _correction(self, amplitudes: Array) -> Array:
        """G V x for the solution x, if b has these amplitudes (channels, columns, modes)."""
        rhs = amplitudes[self._inputs].transpose(0, 2, 1)
        inputs = linalg.lu_solve(self._factors, rhs.reshape(-1, rhs.shape[2]), check_finite=False)
        sources = self._matrices @ inputs.reshape(rhs.shape)
        return np.einsum("cfm,fmk->ckm", self._responses, sources)

    def _sensitivity(self) -> float:
        """The norm of the inverse's first block row, by power iteration."""
        first = np.random.default_rng(0).standard_normal(self._responses.shape[2])
        for _ in range(_POWER_STEPS):
            first /= np.linalg.norm(first)
            sources = np.einsum("fmn,fm->fn", self._matrices, self._responses[0] * first)
            inputs = linalg.lu_solve(self._factors, sources.ravel(), trans=1, check_finite=False)
            errors = np.zeros(self._responses[:, 0].shape)
            errors[0] = first
            np.add.at(errors, self._inputs, inputs.reshape(sources.shape))
            first = errors[0] + self._correction(errors[:, None])[0, 0]
        return max(float(np.linalg.norm(first) / np.linalg.norm(errors)), 1.0)


def _level(
    pencil: SparsePencil, responses: Symbol, deviations: Sequence[Deviation], solves: float
) -> tuple[int | None, float]:
    """The finest level whose dense solve takes less time than it saves, and the gain left."""
    grid, mu = pencil.grid, sample_points(pencil.lowest, pencil.highest)
    values = np.abs(responses(mu))
    gains = np.max([each.size * values[each.channel, k] for k, each in enumerate(deviations)], 0)
    solve_seconds = solves * iteration_seconds(grid.sizes[0], 1, grid.dimension) / grid.comm.size
    chosen, gain = None, 1.0
    for level, nodes in reversed(list(enumerate(grid.sizes))):
        unknowns = len(deviations) * modes_kept(grid, level)
        seconds = 2.5e-10 * nodes**3 + 2e-11 * unknowns**3
        # The iterations grow with the gain of G V on the modes that the last level leaves out.
        saved = solve_seconds * (1.5 + 30 * gain / (1.03 - gain))
        if seconds > saved or nodes > _MOST_NODES or unknowns > _MOST_UNKNOWNS:
            break
        left_out = mu >= min(grid.resolutions[level][0], mu[-1])
        chosen, gain = level, min(gains[left_out].max(), 1.0)
    # Ranks may round differently, and must not part ways.
    return grid.comm.bcast((chosen, gain))
