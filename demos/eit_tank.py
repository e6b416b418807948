"""Plastic and metal objects in a tank of water, from electrical impedance tomography.

./run python demos/eit_tank.py DATA_FOLDER READINGS.npy CLASSES.npy

The data are those of the Kuopio Tomography Challenge 2023 (doi:10.5281/zenodo.10986692). READINGS
has the voltages between neighbouring electrodes, 31 for each of 76 patterns of current, with NaN
where they are withheld. CLASSES gets 256 × 256 pixels: 0 is water, 1 resistive and 2 conductive.
"""

import sys
from pathlib import Path

import basix.ufl
import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from scipy import ndimage

import bayes_fem as bf

# The water's conductivity, the log of the objects' contrast, and an electrode's length.
WATER, LOG_CONTRAST, LENGTH = 0.73, 4.5, np.pi / 32
# The steps of the level set are sharpened in stages, each of which starts from the last mode.
WIDTHS = 0.5, 0.25
# At this level the conductivity is already twice, or half, that of water.
EDGE = 0.82


def electrode_at(x):
    """The number of the nearest electrode."""
    return np.rint(np.arctan2(x[1], x[0]) / (2 * np.pi) * 32 - 8).astype(int) % 32


def tank_space(folder):
    """Linear elements on the tank, scaled to a radius of 1, and the measure of its electrodes."""
    file = np.load(folder / "mesh_sparse.npz")
    triangle = ufl.Mesh(basix.ufl.element("Lagrange", "triangle", 1, shape=(2,)))
    disc = mesh.create_mesh(MPI.COMM_SELF, file["triangles"], triangle, file["nodes"] / 0.115)
    wall = mesh.locate_entities_boundary(disc, 1, lambda x: np.full(x.shape[1], True))
    x = mesh.compute_midpoints(disc, 1, wall).T
    # Electrodes and gaps are equally wide, and an electrode is centred on each axis.
    is_metal = np.cos(32 * np.arctan2(x[1], x[0])) > 0
    tags = mesh.meshtags(disc, 1, wall[is_metal], electrode_at(x)[is_metal].astype(np.int32))
    return bf.Space(disc, facet_tags=tags), ufl.Measure("ds", disc, subdomain_data=tags)


def tank_model(space, ds, width):
    """The potential as a model of the level function, and its experiment for given currents."""
    z, level, inflow = (fem.Function(space.V) for _ in range(3))
    metal = bf.level_set(level, 0, LOG_CONTRAST, at=1, width=width)
    plastic = bf.level_set(level, -LOG_CONTRAST, 0, at=-1, width=width)
    v = ufl.TestFunction(space.V)
    F = WATER * ufl.exp(metal + plastic) * ufl.inner(ufl.grad(z), ufl.grad(v)) * ufl.dx
    # An electrode conducts so well along the wall that it has one potential. The last is earthed.
    along = ufl.perp(ufl.FacetNormal(space.mesh))
    sheet = 100 * ufl.dot(ufl.grad(z), along) * ufl.dot(ufl.grad(v), along)
    F += (sheet - inflow / LENGTH * v) * ds(tuple(range(32)))
    model = bf.PDE(F, state=z, unknown=level, bcs=[bf.Prescribed(0.0, 31)])
    return model, lambda amps: model.experiment(values={inflow: lambda x: amps[electrode_at(x)]})


def tank_data(file, readings, space, ds, experiment, options):
    """A data set for each independent pattern of current."""
    if readings.shape != (76, 31):
        raise bf.InputError(f"the readings must have the shape (76, 31), not {readings.shape}")
    patterns, pairs = (np.isfinite(readings).any(axis) for axis in (1, 0))
    if not np.isfinite(readings[patterns][:, pairs]).all() or patterns.sum() < 16:
        raise bf.InputError("only whole rows and columns may be withheld, and 16 rows must remain")
    currents, readings = file["currents"].T[patterns], readings[patterns][:, pairs]
    # Changes from the empty tank are free of most errors of the model and the instrument.
    changes = readings - file["U_empty"][patterns][:, pairs]

    # The patterns are combinations of at most 15. Whatever in the changes is not linear in the
    # currents is an error of the instrument, and shows how its errors are correlated.
    left, sizes, _ = np.linalg.svd(currents, full_matrices=False)
    mixing = left[:, sizes > 1e-8].T
    errors = changes - mixing.T @ mixing @ changes
    observed = errors.T @ errors / (len(errors) - len(mixing))
    covariance = 10 * observed + 0.005**2 * np.eye(len(observed))
    sd, is_driven = np.sqrt(covariance.diagonal()), currents.any(axis=0)

    v, data = ufl.TestFunction(space.V) / LENGTH, []
    forms = [v * ds(j) - v * ds(j + 1) for j in np.flatnonzero(pairs).tolist()]
    voltages = bf.Integrals(space, forms).observation
    for weights in mixing:
        current = weights @ currents
        run = experiment(current)
        empty = voltages.apply_to_field(run.state(0.0, options))
        # Two drifts since the empty tank was measured are fitted as well: the water's conductivity
        # scales all readings, and a contact's impedance shifts the potential of a driven electrode.
        drifts = np.column_stack(
            [weights @ readings, (file["Mpat"].T * current)[pairs][:, is_driven]]
        )
        noise = {"sd": sd, "correlation": covariance / np.outer(sd, sd), "covariates": drifts}
        data.append(bf.Integrals(space, voltages, empty + weights @ changes, of=run, **noise))
    return data


def level_function(folder, readings):
    """The most probable level function, which is below −1 in plastic and above 1 in metal."""
    space, ds = tank_space(folder)
    width = fem.Constant(space.mesh, WIDTHS[0])
    tank, experiment = tank_model(space, ds, width)
    # The level has an sd of about 0.4, and is zero at the wall.
    prior = bf.Gaussian(30 * (space.laplacian() + 9) ** -2)
    problem = bf.InverseProblem(forward=tank, prior=prior, rtol=3e-3)
    file = np.load(folder / "ktc2023.npz")
    data = tank_data(file, readings, space, ds, experiment, problem.options)
    posterior = None
    for each in WIDTHS:
        width.value = each
        posterior = problem.condition(data, start=posterior, check=False)
    return posterior.mean


def reconstructed(folder, readings):
    """The classes of the pixels, without specks that are too small to be objects."""
    level = level_function(folder, readings)
    centres = (np.arange(256) + 0.5) / 128 - 1
    pixels = np.stack(np.meshgrid(centres, -centres), axis=-1)
    values, is_inside = np.zeros((256, 256)), np.linalg.norm(pixels, axis=-1) < 0.99
    values[is_inside] = bf.evaluate(level, pixels[is_inside])
    classes = np.zeros((256, 256), np.uint8)
    for number, is_object in [(1, values < -EDGE), (2, values > EDGE)]:
        labels = ndimage.label(is_object)[0]
        classes[is_object & (np.bincount(labels.ravel()) > 300)[labels]] = number
    return classes


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    folder, readings, result = map(Path, sys.argv[1:])
    np.save(result, reconstructed(folder, np.load(readings)))
