"""Refinement studies: their orders, their references, their noise and their verdict."""

from pathlib import Path

import basix.ufl
import dolfinx
import numpy as np
import pytest
import ufl
from models import q_field, r_field
from mpi4py import MPI
from scipy import sparse
from test_continuum import CASES
from test_spectral import problem_of

import bayes_fem as bf
from bayes_fem.fem.refinement import subdivided
from bayes_fem.io.expressions import Expression
from bayes_fem.io.meshes import box_mesh, read_mesh
from bayes_fem.io.meshing import mesh_outline
from bayes_fem.model.prior import GaussianMeasure
from bayes_fem.studies import (
    constants_study,
    contraction_study,
    galerkin_study,
    growth_study,
    refinement_study,
    truth_of_regularity,
)
from bayes_fem.studies.hierarchy import Hierarchy
from bayes_fem.studies.resolution import mesh_size
from bayes_fem.studies.transfer import interpolated
from bayes_fem.theory import Exponents, OutsideTheory

MESHES = Path(__file__).parents[1] / "meshes"
POWERS = {1: (1, 2, 0), 2: (1, 2, 0.25), 3: (0.875, 1.75, 0.175)}
MEAN_ONLY = {"etas": [], "trace_rtol": None}


def example(number, q=q_field):
    def model(space):
        A0, (power, alpha, noise_power) = space.laplacian(), POWERS[number]
        noise = bf.Gaussian((A0**noise_power + r_field) ** -2) if noise_power else None
        return bf.InverseProblem(A=A0**power + q, prior=bf.Gaussian(A0**-alpha), noise=noise)

    return model


def boxes(dimension, counts, degree=1):
    return [bf.Space(box_mesh([count] * dimension), degree) for count in counts]


def bump(x):
    return np.sin(np.pi * x[0]) * np.exp(x[0])


@pytest.mark.parametrize(
    ("number", "dimension", "degree", "counts"),
    [
        *[(number, 1, degree, (32, 64)) for number in POWERS for degree in (1, 2)],
        (3, 2, 1, (16, 32)),
        (2, 2, 2, (8, 16)),
        (1, 3, 1, (8, 16)),
    ],
)
def test_orders_against_a_manufactured_solution(number, dimension, degree, counts):
    spaces = boxes(dimension, counts, degree)
    study = refinement_study(spaces, example(number), n=1e7, reference="manufactured", **MEAN_ONLY)
    assert study.l2.order == pytest.approx(degree + 1, abs=0.15)
    assert study.h1.order == pytest.approx(degree, abs=0.15)


def test_a_reentrant_corner_lowers_the_orders():
    corners = np.array([[0, 0], [1, 0], [1, 0.5], [0.5, 0.5], [0.5, 1], [0, 1]])
    meshes = [mesh_outline(corners, 0.1, MPI.COMM_WORLD).mesh]
    meshes += [subdivided(meshes[0]).fine]
    meshes += [subdivided(meshes[1]).fine]
    spaces = [bf.Space(mesh, degree=2) for mesh in meshes]
    study = refinement_study(spaces, example(1), data=lambda x: x[0] * x[1], n=1e6, **MEAN_ONLY)
    assert study.l2.order == pytest.approx(4 / 3, abs=0.1)
    assert study.h1.order == pytest.approx(2 / 3, abs=0.1)


@pytest.mark.parallel
def test_errors_against_a_closed_form_and_their_estimate_from_the_finest_level():
    n, mu, spaces = 1e7, 4 * np.pi**2, boxes(1, (16, 32, 64))
    gain = (mu + 3) / (1 + (mu + 3) ** 2 * mu**2 / n)
    inputs = {"data": lambda x: np.sin(2 * np.pi * x[0]), "n": n, "etas": [-0.5]}
    exact, finest = (
        refinement_study(spaces, example(1, q=3.0), reference=reference, **inputs)
        for reference in (lambda x: gain * np.sin(2 * np.pi * x[0]), "finest")
    )
    for study in (exact, finest):
        orders = study.l2.order, study.h1.order, study.scale[-0.5].order
        assert orders == pytest.approx((2, 1, 2), abs=0.05)
    # The gradient of an interpolant errs by h ‖u″‖ / √12.
    assert exact.h1.errors[2] == pytest.approx(gain * mu / np.sqrt(24) / 64, 0.01)
    for level in range(3):
        assert finest.l2.error_range(level) == pytest.approx([exact.l2.errors[level]] * 2, 0.15)


@pytest.mark.parametrize("name", ["ex2-1d", "points-1d", "ex1-2d"])
def test_spectral_reference_is_the_continuum(name):
    case = CASES[name]
    spaces, data = (
        boxes(case["dim"], {1: (100, 200), 2: (16, 32)}[case["dim"]]),
        Expression(case["data"]),
    )
    if "obs_points" in case:
        data = bf.Sensors(spaces[0], case["obs_points"], case["obs_values"])
    study = refinement_study(
        spaces,
        lambda space: problem_of(case, space),
        data=data,
        n=case["n"],
        tau=case["tau"],
        reference="spectral",
    )
    assert study.trace.reference.value == pytest.approx(case["values"]["trace"], 1e-7)
    assert study.l2.order == pytest.approx(2, abs=0.15)
    assert study.trace.convergence.errors[1] < study.trace.convergence.errors[0]


@pytest.mark.parametrize("reference", ["finest", "spectral"])
def test_noisy_data_converge_since_all_levels_share_the_noise(reference):
    spaces = boxes(1, (32, 64, 128))
    study = refinement_study(spaces, example(2), truth=bump, n=1e6, tau=30, reference=reference)
    assert study.l2.order == pytest.approx(2, abs=0.1)
    # Another realisation would move the mean by a good part of the sd.
    assert study.verdict(1).mean_error < 0.02 * study.verdict(1).sd


def test_the_size_that_the_verdict_names_just_suffices():
    def verdict(counts):
        spaces = boxes(1, counts)
        return refinement_study(spaces, example(1), truth=bump, n=1e11, tau=3).verdict(0)

    coarse = verdict((32, 64, 128))
    assert not coarse.is_fine_enough
    cells = round(1.05 / coarse.sufficient_h)
    advised = verdict((cells, 2 * cells, 4 * cells))
    assert advised.is_fine_enough
    assert max(advised.mean.share / 0.1, advised.std.share / 0.05) > 0.8


@pytest.mark.parallel
def test_projected_noise_has_the_same_dual_vector_on_the_coarse_mesh():
    hierarchy = Hierarchy(boxes(2, (3, 6)), example(1))
    coarse, fine = hierarchy.states
    dual = fine.apply_mass(fine.white_noise(0, 0, [0])[0])
    test = coarse.function(coarse.vector(lambda x: np.cos(5 * x[0] + x[1]), ""), "")
    same = interpolated(test, fine)
    assert fine.norm(same) == pytest.approx(coarse.norm(test))
    products = [
        fine.comm.allreduce(coarse.vector(test) @ hierarchy.restricted(1, dual)),
        fine.comm.allreduce(fine.vector(same) @ dual),
    ]
    assert products[0] == pytest.approx(products[1])


@pytest.mark.parallel
def test_a_function_moves_exactly_between_meshes_that_the_ranks_share_differently():
    def cubic(x):
        return 1 + x[0] ** 3 - 2 * x[0] * x[1] ** 2

    source = bf.Space(box_mesh([2, 9], cell_type="tensor"), 3).interpolate(cubic)
    target = bf.Space(box_mesh([11, 3]), 2)
    assert interpolated(source, target).x.array == pytest.approx(target.interpolate(cubic).x.array)
    with pytest.raises(bf.InputError, match="same domain"):
        interpolated(source, bf.Space(box_mesh([4, 4], [[0, 0], [1, 1.01]])))


def test_a_pde_with_boundary_values_and_a_prior_with_other_boundary_conditions_and_a_mean():
    def model(space):
        A = space.advection_diffusion(velocity=[3.0], walls=bf.Dirichlet(0.2))
        A0 = space.laplacian(walls=bf.Neumann(), reaction=9.0)
        return bf.InverseProblem(A=A, prior=bf.Gaussian(A0**-2, mean=0.5))

    spaces = boxes(1, (32, 64, 128))
    study = refinement_study(spaces, model, truth=lambda x: np.cos(3 * x[0]), n=1e13, tau=0.02)
    assert (study.l2.order, study.h1.order) == pytest.approx((2, 1), abs=0.1)
    for refused in (
        lambda: constants_study(study.levels),
        lambda: contraction_study(model(spaces[0]), 2),
        lambda: refinement_study(spaces, model, data=bump, n=1e7, reference="spectral"),
    ):
        with pytest.raises(bf.InputError, match="needs a prior of mean zero"):
            refused()


class OwnPrior(GaussianMeasure):
    """The covariance A0⁻², without the capability that would tell the library so."""

    def __init__(self, space):
        self._A0 = space.laplacian()
        self.space = self._A0.space

    def covariance_root(self, options):
        return (self._A0**-1).action(options)

    def precision_root(self, options):
        return self._A0.action(options)


def with_own_prior(space):
    return bf.InverseProblem(A=space.laplacian(), prior=OwnPrior(space))


def with_own_forward_model(space):
    prior = bf.Gaussian(space.laplacian() ** -2)
    return bf.InverseProblem(forward=sparse.eye_array(space.dofs) / 50, prior=prior)


@pytest.mark.parametrize("model", [with_own_prior, with_own_forward_model])
def test_a_users_own_model_is_refined_but_outside_the_theory(model):
    study = refinement_study(boxes(1, (16, 32, 64)), model, truth=bump, n=1e6, etas=[])
    assert study.l2.order == pytest.approx(2, abs=0.1)
    assert study.verdict().is_fine_enough
    level = study.levels[0]
    for refused in (
        lambda: Exponents.of(level.problem),
        lambda: constants_study([level]),
        lambda: galerkin_study(level),
        lambda: growth_study(level.problem),
        lambda: contraction_study(level.problem, 2),
        lambda: refinement_study(boxes(1, (4, 8)), model, data=bump, n=1e6, reference="spectral"),
    ):
        with pytest.raises(OutsideTheory, match="needs a"):
            refused()


def test_norms_of_the_scale_are_refused_for_a_users_own_prior():
    spaces = boxes(1, (4, 8))
    with pytest.raises(OutsideTheory, match=r"etas=\[\] leaves out"):
        refinement_study(spaces, with_own_prior, data=bump, n=1e6)
    with pytest.raises(OutsideTheory, match="needs a prior whose covariance"):
        truth_of_regularity(with_own_prior(spaces[0]), 1)


def test_data_that_cannot_move_between_meshes_are_refused():
    spaces = boxes(1, (4, 8))
    sensors = bf.Sensors(spaces[0], [0.3], [0.1])
    for data in ([sensors, sensors], spaces[0].region().observing(spaces[0].interpolate(bump))):
        with pytest.raises(bf.InputError, match="takes a field, or sensors"):
            refinement_study(spaces, example(1), data=data, n=1e6)


def test_orders_that_have_not_settled_are_flagged():
    def ripple(x):
        return np.sin(11 * np.pi * x[0])

    with pytest.warns(bf.ModelWarning, match="not settled"):
        refinement_study(boxes(1, (4, 8, 16, 32)), example(1), data=ripple, n=1e14, **MEAN_ONLY)


def test_a_measured_field_keeps_its_values_on_finer_meshes():
    spaces = boxes(1, (16, 32, 64, 128))
    measured = example(1)(spaces[1]).simulate(bump, n=1e7, seed=0)
    study = refinement_study(spaces, example(1), data=measured, n=1e7, **MEAN_ONLY)
    assert study.l2.order == pytest.approx(2, abs=0.1)
    assert bf.evaluate(study.levels[3].data, [0.37]) == pytest.approx(bf.evaluate(measured, [0.37]))


@pytest.mark.parallel
@pytest.mark.parametrize("shape", ["interval", "triangle", "hexahedron"])
def test_refining_curved_cells_keeps_the_domain(shape):
    dimension, kind = {
        "interval": (1, "simplex"),
        "triangle": (2, "simplex"),
        "hexahedron": (3, "tensor"),
    }[shape]
    V = dolfinx.fem.functionspace(
        box_mesh([2] * dimension, None, kind, MPI.COMM_SELF), ("Lagrange", 2)
    )
    points, cells = V.tabulate_dof_coordinates()[:, :dimension], V.dofmap.list.astype(np.int64)
    points[:, -1] *= 1 + 0.5 * points[:, 0] * (1 - points[:, 0])
    element, own = (
        basix.ufl.element("Lagrange", shape, 2, shape=(dimension,)),
        slice(None if MPI.COMM_WORLD.rank == 0 else 0),
    )
    partitioner = dolfinx.mesh.create_cell_partitioner(
        dolfinx.graph.partitioner_scotch(), dolfinx.mesh.GhostMode.none, 2
    )
    mesh = dolfinx.mesh.create_mesh(
        MPI.COMM_WORLD, cells[own], ufl.Mesh(element), points[own], partitioner
    )
    coarse, fine = bf.Space(mesh), bf.Space(subdivided(mesh).fine)
    assert (fine.dofs, fine.laplacian().space.size) == (5**dimension, 3**dimension)
    assert fine.volume == pytest.approx(coarse.volume, 1e-12)


def test_refining_a_mesh_from_a_file_halves_h():
    mesh = read_mesh(MESHES / "interval.msh").mesh
    assert mesh_size(bf.Space(subdivided(mesh).fine)) == pytest.approx(
        mesh_size(bf.Space(mesh)) / 2
    )


@pytest.mark.parametrize(
    ("counts", "inputs", "cause"),
    [
        ((8,), {"data": bump}, "two or more"),
        ((8, 4), {"data": bump}, "each finer"),
        ((4, 8), {}, "either the data or a truth"),
        ((4, 8), {"data": bump, "reference": "exact"}, "reference must be"),
    ],
)
def test_bad_input_is_named(counts, inputs, cause):
    with pytest.raises(bf.InputError, match=cause):
        refinement_study(boxes(1, counts), example(1), n=1e6, **inputs)
