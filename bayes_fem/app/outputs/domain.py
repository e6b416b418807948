"""What `solve` reports of a domain that it chose itself."""

import numpy as np

from bayes_fem.app.reporting.report import Report
from bayes_fem.app.solving.solved import SolvedProblem
from bayes_fem.fem.manifolds import is_embedded
from bayes_fem.io.files import place
from bayes_fem.parallel import bounding_box

_MEASURES = {1: "length", 2: "area", 3: "volume"}


def chosen_domain(solved: SolvedProblem, report: Report) -> None:
    """Report the box around the points, without any padding, if the file gives none. Collective."""
    if not solved.file.problem.mesh.is_around_points or is_embedded(solved.tagged.mesh):
        return
    mesh, dim = solved.tagged.mesh, solved.space.dimension
    cells = solved.tagged.cells_in("domain")
    corners = mesh.geometry.x[mesh.geometry.dofmaps[0][cells], :dim]
    sizes = np.abs(np.linalg.det(corners[:, 1:] - corners[:, :1])) / np.prod(range(1, dim + 1))
    measure = float(mesh.comm.allreduce(sizes.sum()))
    low, high = bounding_box(mesh.comm, corners)
    report.put("domain", {"extent": [low.tolist(), high.tolist()], "measure": measure})
    box = "the box" if measure > 0.999 * np.prod(high - low) else "a turned box inside that"
    report.lines.append(
        f"Domain: {box} from {place(low)} to {place(high)} around the points, "
        f"of {_MEASURES[dim]} {measure:.6g}"
    )
