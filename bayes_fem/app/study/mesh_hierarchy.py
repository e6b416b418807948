"""Coarser and finer versions of a problem file's mesh, for a refinement study."""

import copy

import numpy as np

from bayes_fem.app.problem_file.keys import ProblemSpec
from bayes_fem.app.problem_file.values import fixed
from bayes_fem.errors import InputError
from bayes_fem.fem.refinement import subdivided
from bayes_fem.fem.seams import accept_seams
from bayes_fem.fem.space import Space
from bayes_fem.io.mesh_files.mesh_arrays import MAX_CELLS
from bayes_fem.io.meshes import box_mesh

# By default a mesh is refined up to so many unknowns in any case, and up to the second number while
# that may decide an answer. In 1D rounding sets the limits, not time.
_DOFS = {1: (600, 5000), 2: (20_000, 300_000), 3: (5000, 50_000)}
# Fractional powers and coloured noise cost some ten times as much.
_DOFS_IF_FRACTIONAL = {1: (600, 5000), 2: (5000, 80_000), 3: (5000, 40_000)}
_MOST_QUICK_REFINEMENTS = 4
# So many coarser levels give two orders, and so may stand in for a finer level.
_ENOUGH_COARSER = 3
# A box is coarsened down to so many cells along a side: by default, and on request.
_USUAL_CELLS, _FEWEST_CELLS = {1: 8, 2: 8, 3: 4}, 2


class MeshHierarchy:
    """Spaces on a sequence of meshes, each with half the h of the one before. It is collective.

    By default a box is coarsened as long as its cells can be paired, and any mesh is refined as
    long as that is quick, but at least once unless there are three coarser levels.

    Args:
        space: The space on the problem file's own mesh.
        problem: The contents of the problem file.
        coarser: The number of coarser levels. Only a built-in box can have any.
        finer: The number of finer levels.

    Attributes:
        spaces: From coarse to fine.
        given: The index of `space` among them.
    """

    def __init__(
        self, space: Space, problem: ProblemSpec, coarser: int | None, finer: int | None
    ) -> None:
        self._table, forward, dimension = problem.mesh, problem.forward, space.dimension
        powers = [fixed(problem.prior.alpha)]
        powers += [forward.power, forward.outer_power] if forward else []
        is_whole = problem.noise.is_white and all(power == round(power) for power in powers)
        quick_dofs, most_dofs = (_DOFS if is_whole else _DOFS_IF_FRACTIONAL)[dimension]
        self._most_dofs = most_dofs if finer is None else 0
        self._quick_dofs = max(quick_dofs, most_dofs // 8)
        cells = np.array(self._table.cells or [1])
        halvings = max(int(np.log2(cells.min() / _FEWEST_CELLS)), 0)
        if min(coarser or 0, finer or 0) < 0:
            raise InputError("the numbers of coarser and finer levels cannot be negative")
        if (coarser or 0) > halvings:
            raise InputError(f"this mesh has room for {halvings} coarser level(s), not {coarser}")
        if coarser is None:
            steps = 2 ** np.arange(1, halvings + 1)[:, None]
            is_usual = (cells % steps == 0) & (cells >= _USUAL_CELLS[dimension] * steps)
            coarser = int(is_usual.all(axis=1).sum())
            if finer is not None:
                # An order needs three levels, even if they are very coarse or not nested.
                coarser = max(coarser, min(2 - finer, halvings))
        if finer is None:
            quick = int(np.log2(quick_dofs / space.dofs) / dimension + 0.1)
            finer = max(min(quick, _MOST_QUICK_REFINEMENTS), int(coarser < _ENOUGH_COARSER))
            if coarser + finer == 1 and quick == 1:
                # The third level, which gives an order, is worth a little more.
                finer += 1
        count = space.mesh.topology.index_map(dimension).size_global
        if dimension * finer > np.log2(MAX_CELLS / count):
            raise InputError(f"{finer} refinements would pass the limit of {MAX_CELLS:,} cells")
        self._comm, self.given = space.mesh.comm, coarser
        self.spaces = [*(self._box(level) for level in range(-coarser, 0)), space]
        for _ in range(finer):
            self.refine()

    @property
    def finer(self) -> int:
        """The number of levels that are finer than the given one."""
        return len(self.spaces) - 1 - self.given

    @property
    def may_refine(self) -> bool:
        """Whether the number of finer levels was left open, and one more is affordable."""
        return self.spaces[-1].dofs * 2 ** self.spaces[-1].dimension <= self._most_dofs

    def open_ended(self) -> "MeshHierarchy":
        """Return a copy with the same levels, which may be refined as long as that is quick."""
        other = copy.copy(self)
        other.spaces, other._most_dofs = list(self.spaces), self._quick_dofs
        return other

    def refine(self) -> Space:
        """Add a finer level, and return its space."""
        if self._table.cells:
            self.spaces.append(self._box(self.finer + 1))
        else:
            mesh = accept_seams(subdivided(self.spaces[-1].mesh).fine)
            self.spaces.append(Space(mesh, self._table.degree, self._table.mass))
        return self.spaces[-1]

    def _box(self, level: int) -> Space:
        table = self._table
        counts = np.ceil(np.array(table.cells) * 2.0**level).astype(int).tolist()
        mesh = box_mesh(counts, table.extent, table.cell_type or "simplex", self._comm)
        return Space(mesh, table.degree, table.mass)
