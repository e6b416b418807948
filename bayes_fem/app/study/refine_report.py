"""What `refine` prints and saves: two answers, the checks behind them, and tables."""

import math
import re
import textwrap
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from bayes_fem.app.problem_file.mesh import MeshTable
from bayes_fem.app.reporting import tables
from bayes_fem.app.study.mesh_hierarchy import MeshHierarchy
from bayes_fem.studies import RefinementStudy, WellPosedness
from bayes_fem.studies.checks import Check
from bayes_fem.studies.constants import Constants
from bayes_fem.studies.orders import Convergence
from bayes_fem.studies.refinement import LevelReport
from bayes_fem.studies.verdict import Verdict

type Table = list[dict[str, Any]]

_WIDTH = 100
# The keys that are advised make h smaller than its estimated limit by this factor.
_SAFETY = 1.05


def progress_line(level: LevelReport, seconds: float) -> str:
    """Return the line that is shown as a level ends."""
    line = f"[{seconds:6.1f} s] h = {level.h:.3g}, {level.dofs:,} unknowns"
    if level.changes is None:
        return line
    return line + ": the mean moved by {:.2g} sd, and the sd by {:.2g} sd".format(*level.changes)


def is_open(verdict: Verdict) -> bool:
    """Return whether a finer level is needed, to judge the mesh or to find one that would do."""
    return not verdict.is_fine_enough and not (
        verdict.status == "fails" and verdict.has_found_limit
    )


@dataclass(frozen=True)
class RefineReport:
    """The results of `refine`, as text, entries of the summary and tables.

    Attributes:
        study: The refinement study.
        posed: The study of well-posedness, or a sentence that says why there is none.
        meshes: The levels of the study.
        judged: The study that gives the verdict. It may have further, finer levels.
        table: The `[mesh]` of the problem file.
    """

    study: RefinementStudy
    posed: WellPosedness | str
    meshes: MeshHierarchy
    judged: RefinementStudy
    table: MeshTable

    def text(self) -> str:
        """Return the two answers, the checks, and the errors of each level."""
        lines = [_wrapped(each) + "\n" for each in (self._posed_text, self._mesh_text)]
        for check in self._checks:
            lines += [f"  {check.status:9}  {check.name}", _wrapped(check.meaning, indent=13)]
        heading = "The errors that each mesh causes, as shares of the posterior sd"
        return "\n".join([*lines, "", heading, "", tables.text(self._errors_by_level()), ""])

    def summary(self) -> dict[str, Any]:
        """Return the entries of summary.json, other than the tables."""
        verdict, posed = self._verdict, self.posed
        return {
            "well_posed": {
                "status": "undecided" if isinstance(posed, str) else posed.status,
                "text": self._posed_text,
            },
            "verdict": {
                "status": verdict.status,
                "fine_enough": verdict.is_fine_enough,
                "h": verdict.h,
                "mean_error": verdict.mean_error,
                "sd": verdict.sd,
                "sd_error": verdict.sd_error,
                "sufficient_h": verdict.sufficient_h,
                "found_limit": verdict.has_found_limit,
                "text": self._mesh_text,
            },
            "mesh_error": {"mean": verdict.mean.share, "point_std": verdict.std.share},
            "orders": {name: each.order for name, each in self._quantities.items()},
            "settled": {name: each.has_settled for name, each in self._quantities.items()},
            **({} if isinstance(posed, str) else {"growing": posed.constants.growing}),
        }

    def tables(self) -> dict[str, Table]:
        """Return the tables by name."""
        found = {"checks": [asdict(each) for each in self._checks], "refinement": self._levels()}
        if isinstance(posed := self.posed, str):
            return found
        found["constants"] = _constants_table(posed)
        if posed.growth:
            found["inverse_growth"] = [
                {
                    "norm": name,
                    "share_of_bound": each.share_of_bound,
                    "bound": each.bound,
                    "fitted": each.fitted,
                }
                for name, each in posed.growth.cases.items()
            ]
        return found | {"galerkin": [asdict(step) for step in posed.galerkin]}

    @cached_property
    def _verdict(self) -> Verdict:
        return self.judged.verdict(self.meshes.given)

    @property
    def _checks(self) -> list[Check]:
        return ([] if isinstance(self.posed, str) else self.posed.checks) + self._verdict.checks

    @property
    def _posed_text(self) -> str:
        if isinstance(self.posed, str):
            return f"Is the problem well posed? Undecided. {self.posed}"
        return str(self.posed)

    @property
    def _mesh_text(self) -> str:
        verdict, sentences = self._verdict, [str(self._verdict)]
        if verdict.sufficient_h and verdict.has_found_limit and verdict.status != "undecided":
            sentences.append(self._how_to_get(verdict.h / verdict.sufficient_h))
        if is_open(verdict):
            finer = len(self.judged.levels) - self.meshes.given
            sentences.append(f"To settle this, run again with --finer {finer}.")
        elif not verdict.has_found_limit:
            sentences.append("To find the coarsest that will do, run again from a coarser mesh.")
        return " ".join(filter(None, sentences))

    def _how_to_get(self, ratio: float) -> str:
        """Say what to write in `[mesh]` to divide h by `ratio`, if that is worth doing."""
        if self._verdict.is_fine_enough and ratio > 0.8:
            return ""
        if self.table.cells:
            cells = [math.ceil(_SAFETY * ratio * count) for count in self.table.cells]
            return f"For that, set mesh.cells = {cells}."
        if self.table.size:
            return f"For that, set mesh.size = {self.table.size / ratio / _SAFETY:.2g}."
        return f"For that, scale the cells of the mesh by {1 / ratio / _SAFETY:.2g}."

    @property
    def _quantities(self) -> dict[str, Convergence]:
        study, trace = self.study, self.study.trace
        assert trace is not None
        of_mean = {"l2": study.l2, "h1": study.h1}
        of_mean |= {f"x^{eta:g}": each for eta, each in study.scale.items()}
        return of_mean | {"trace": trace.convergence, "std": trace.std}

    def _levels(self) -> Table:
        assert self.study.trace is not None
        rows = []
        for level, trace in enumerate(self.study.trace.values):
            row: dict[str, Any] = {"dofs": self.meshes.spaces[level].dofs}
            row |= {"h": self.study.sizes[level], "trace": trace.value, "trace_error": trace.error}
            for name, each in self._quantities.items():
                row |= {f"{name}_gap": each.errors[level], f"{name}_order": each.orders[level]}
            rows.append(row)
        return rows

    def _errors_by_level(self) -> Table:
        rows = []
        for level, space in enumerate(self.meshes.spaces):
            verdict = self.judged.verdict(level)
            row = {"unknowns": space.dofs, "h": float(f"{verdict.h:.3g}")}
            row_of_words = {"in the mean": str(verdict.mean), "in the sd": str(verdict.std)}
            rows.append(row | row_of_words | {"": "← your mesh" * (level == self.meshes.given)})
        return rows


def _wrapped(text: str, indent: int = 0) -> str:
    """Break a paragraph into lines, but not within an equation, a list or an option."""
    joined = re.sub(r" = (\[.*?\])?|--finer ", lambda found: found[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(joined, _WIDTH - indent, break_on_hyphens=False)
    return textwrap.indent("\n".join(lines), " " * indent).replace("\0", " ")


def _constants_table(posed: WellPosedness) -> Table:
    """One row for each number of modes. A constant's error is its change from the row before."""
    rows, before = [], None
    for constants in posed.constants.levels:
        row: dict[str, Any] = {"dofs": posed.dofs, "modes": constants.modes}
        row["stability"], values = posed.stability, _named(constants)
        for name, value in values.items():
            row |= {name: value, f"{name}_error": before and abs(value - before[name])}
        rows.append(row)
        before = values
    return rows


def _named(constants: Constants) -> dict[str, float]:
    return {
        "coercivity": constants.coercivity,
        "coercivity/lambda": constants.coercivity / constants.lam,
        "continuity": constants.continuity,
        **constants.assumptions,
        **{f"lipschitz_{name}": value for name, value in constants.lipschitz.items()},
    }
