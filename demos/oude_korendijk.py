"""The conductivity and the storage of a confined aquifer, from the Oude Korendijk pumping test.

./run python demos/oude_korendijk.py DATA_FOLDER

The folder holds piezometer_h30.txt and piezometer_h90.txt, with minutes and the change of head in
metres. The data are from Kruseman and de Ridder (1970), and the files from TTim's examples.
"""

import sys
from pathlib import Path

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import bayes_fem as bf

THICKNESS, DISCHARGE, WELL_RADIUS, FAR = 7.0, 788.0, 0.2, 20_000.0  # In metres and days.


def pumping_test(folder: Path) -> bf.Posterior:
    """The posterior of log k and log Ss. The flow is radial, so the mesh is one of the radius."""
    radii = mesh.create_interval(MPI.COMM_WORLD, 40, np.log([WELL_RADIUS, FAR]))
    radii.geometry.x[:, 0] = np.exp(radii.geometry.x[:, 0])
    space = bf.Space(radii, 2)
    numbers = bf.scalar_space(space, 2)
    u, area = fem.Function(numbers.V), 2 * np.pi * THICKNESS * ufl.SpatialCoordinate(radii)[0]
    model = bf.Transient(
        space,
        unknown=u,
        diffusivity=area * ufl.exp(u[0]),
        capacity=area * ufl.exp(u[1]),
        walls=bf.Neumann(lambda x: -DISCHARGE * (x[0] < 1)),
    )
    data = []
    for radius in (30, 90):
        minutes, heads = np.loadtxt(folder / f"piezometer_h{radius}.txt").T
        data.append(bf.TimeSensors(space, [[radius]] * len(heads), minutes / 1440, heads, sd=0.05))
    prior = bf.independent(numbers, sd=3.0, mean=np.log([10, 1e-4]))
    return bf.InverseProblem(forward=model, prior=prior).condition(data)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    posterior = pumping_test(Path(sys.argv[1]))
    logs, error = posterior.at([[30.0]]), bf.transient.time_error(posterior).solution
    if MPI.COMM_WORLD.rank == 0:
        names = "k, in m/day: ", "Ss, in 1/m:  "
        for name, mean, sd in zip(names, logs.mean[0], logs.sd[0], strict=True):
            print(f"{name} {np.exp(mean):.4g} ± {sd:.1%}")
        print("TTim's fit:   66.09 ± 2.5%, and 2.541e-05 ± 9.5%")
        print(f"The error in time is {error:.1g} times the noise.")
