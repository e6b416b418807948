"""Saving a posterior, and loading it onto the space that wrote it."""

import numpy as np
import pytest
from dolfinx import fem, mesh
from mpi4py import MPI
from scipy.stats import norm

import bayes_fem as bf
from bayes_fem.fem.distribution import partitioned_mesh
from bayes_fem.io.meshes import box_mesh
from bayes_fem.io.results import writing_results
from bayes_fem.parallel import on_root
from bayes_fem.spectral import SineSpace
from tests.problem_files import solved, write_csv

WORLD, SELF = MPI.COMM_WORLD, MPI.COMM_SELF
POINTS, VALUES = np.array([[0.2], [0.5], [0.9]]), np.array([1.0, 2.0, 0.5])


def wavy(x):
    return np.sin(7 * x[0] + 1) * np.cos(5 * x[1]) + np.exp(x[2] + x[0])


def renumbered(domain):
    """A serial simplex mesh on all ranks, with its cells, nodes and corners in a random order."""
    random, own = np.random.default_rng(0), slice(None if WORLD.rank == 0 else 0)
    order = random.permutation(len(domain.geometry.x))
    cells = random.permuted(random.permutation(order[domain.geometry.dofmaps[0]]), axis=1)
    nodes = domain.geometry.x[np.argsort(order), : domain.geometry.dim]
    element = domain.ufl_domain().ufl_coordinate_element()
    return partitioned_mesh(WORLD, element, cells[own], nodes[own], nodes[cells[own, 0]])


def values(field):
    return (field.value if isinstance(field, bf.Estimate) else field).x.array


@pytest.fixture
def posterior():
    space = bf.Space(box_mesh([20], comm=WORLD))
    problem = bf.InverseProblem(A=space.laplacian() + 1, prior=bf.matern(space, range=0.4, sd=20))
    return problem.condition(bf.Sensors(space, POINTS, VALUES, 0.1))


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("cells", "element"),
    [
        ([7], ("P", 3)),
        ([4, 3], ("P", 1)),
        ([4, 3], ("P", 3)),
        ([2, 2, 3], ("P", 2)),
        ([3, 3], ("DG", 0)),
    ],
)
def test_fields_of_one_rank_load_onto_the_same_mesh_in_any_numbering(
    shared_tmp_path, cells, element
):
    serial = box_mesh(cells, comm=SELF)

    def write():
        (field := fem.Function(fem.functionspace(serial, element))).interpolate(wavy)
        with writing_results(shared_tmp_path, {"f": field}, {}, [field]):
            pass

    on_root(WORLD, write)
    V = fem.functionspace(renumbered(serial), element)
    results, expected = (
        bf.load_results(shared_tmp_path, space=V),
        wavy(V.tabulate_dof_coordinates().T),
    )
    for field in (results.fields["f"], results.samples[0]):
        assert field.function_space is V and values(field) == pytest.approx(expected, abs=1e-13)


@pytest.mark.parallel
def test_another_space_is_refused_by_what_differs(shared_tmp_path):
    domain = mesh.create_unit_square(WORLD, 3, 3)
    with writing_results(shared_tmp_path, {"f": fem.Function(bf.Space(domain).V)}, {}):
        pass
    flipped = mesh.create_unit_square(WORLD, 3, 3, diagonal=mesh.DiagonalType.left)
    for space, words in [
        (bf.Space(domain, 2), "saved elements are degree 1, and those of the space degree 2"),
        (bf.Space(box_mesh([3, 4], comm=WORLD)), "has 18 triangle cells, .* has 24"),
        (bf.Space(flipped), "lacks the cell that the space has at"),
        (domain, "must be a space"),
    ]:
        with pytest.raises(bf.InputError, match=words):
            bf.load_results(shared_tmp_path, space=space)
    with pytest.raises(bf.InputError, match="load that with `space=`"):
        bf.Space(domain).interpolate(bf.load_results(shared_tmp_path).fields["f"])
    with pytest.raises(bf.InputError, match="no posterior"):
        bf.load_posterior(shared_tmp_path)


@pytest.mark.parallel
def test_a_loaded_gaussian_posterior_answers_as_the_original(shared_tmp_path, posterior):
    posterior.save(shared_tmp_path, of=["u", "state"], samples=2, seed=3)
    space = bf.Space(box_mesh([20], comm=WORLD))
    loaded = bf.load_posterior(shared_tmp_path, space)
    for read in (
        lambda x: x.mean,
        lambda x: x.state,
        lambda x: x.std(of="state", seed=3),
        lambda x: x.band(0.8, seed=3)[0],
        lambda x: x.exceedance(10, seed=3),
        lambda x: x.median_of("state", transform=np.exp),
        lambda x: x.sample(2, 3)[1],
    ):
        assert values(read(loaded)) == pytest.approx(values(read(posterior)), rel=1e-9, abs=1e-12)
    assert loaded.at(POINTS).interval(0.9)[1] == pytest.approx(
        posterior.at(POINTS).interval(0.9)[1]
    )
    assert bf.matern(space, range=0.3, mean=loaded.mean).at(POINTS).mean == pytest.approx(
        posterior.at(POINTS).mean
    )
    (readings,) = (x for x in loaded.plot(of="state").axes[0].lines if x.get_label() == "readings")
    assert readings.get_ydata() == pytest.approx(VALUES) and "21 unknowns" in repr(loaded)
    with pytest.raises(bf.InputError, match="has 2 sample"):
        loaded.sample(3)
    with pytest.raises(AttributeError, match="neither the model nor the covariance"):
        loaded.condition([])


def test_a_distribution_that_is_not_normal_gives_only_what_was_saved(tmp_path, posterior):
    posterior.save(tmp_path, of="state", transform=np.exp, level=0.9, threshold=3)
    loaded, normal = bf.load_posterior(tmp_path), posterior.at(POINTS, of="state")
    found = loaded.at(POINTS, of="state")
    assert found.mean == pytest.approx(np.exp(normal.mean + normal.sd**2 / 2), rel=1e-3)
    assert found.interval()[1] == pytest.approx(np.exp(normal.interval(0.9)[1]))
    chances = bf.evaluate(loaded.exceedance(3, of="state").value, POINTS)
    assert chances == pytest.approx(norm.sf(np.log(3), normal.mean, normal.sd), abs=1e-6)
    for ask in (lambda: loaded.band(0.95, of="state"), lambda: loaded.exceedance(2, of="state")):
        with pytest.raises(bf.InputError, match="not Gaussian"):
            ask()
    with pytest.raises(bf.InputError, match="has no field 'mean', only state"):
        loaded.mean_of("u")


def test_the_draws_of_chains_keep_their_own_quantiles_and_errors(tmp_path, posterior):
    (sampled := posterior.mcmc(100, seed=0)).save(tmp_path, level=0.8)
    loaded = bf.load_posterior(tmp_path, posterior.space)
    assert values(loaded.band()[1]) == pytest.approx(values(sampled.band(0.8)[1]))
    assert values(loaded.std().error) == pytest.approx(values(sampled.std().error))
    assert values(loaded.results.fields["mean_error"]) == pytest.approx(
        values(sampled.mean_error())
    )
    with pytest.raises(bf.InputError, match=r"level 0\.8"):
        loaded.at(POINTS).interval(0.95)


@pytest.mark.parallel
def test_joint_fields_and_histories_come_back_in_their_own_form(shared_tmp_path):
    space, knots = bf.Space(box_mesh([6], comm=WORLD)), [0, 0.5, 1]
    rates = bf.independent(bf.scalar_space(space, 2), sd=[1, 3], mean=[5, 7])
    joint = bf.Joint([bf.matern(space, range=1, mean=wavy), rates])
    joint.save(shared_tmp_path / "joint")
    loaded = bf.load_posterior(shared_tmp_path / "joint", joint.space)
    assert values(loaded.mean[0]) == pytest.approx(values(space.interpolate(wavy)))
    assert rates.space.values(loaded.std().value[1]) == pytest.approx([1, 3])
    panel = bf.load_posterior(shared_tmp_path / "joint").plot().axes[-1]
    assert panel.lines[0].get_xdata() == pytest.approx([5, 7])
    with pytest.raises(bf.InputError, match=r"has the parts \[0, 1\]"):
        bf.load_posterior(shared_tmp_path / "joint", space)

    prior = bf.space_time_matern(space, range=1, time_range=2, times=knots, mean=lambda t: 1 + t)
    prior.save(shared_tmp_path / "timed", samples=1)
    loaded = bf.load_posterior(shared_tmp_path / "timed", prior.space)
    assert values(loaded.mean.at(0.25)) == pytest.approx(1.25)
    assert loaded.at([[0.5]], time=1).mean == pytest.approx([2])
    assert loaded.samples[0].values.shape == loaded.mean.values.shape


def test_the_sine_basis_gets_its_coefficients_back(tmp_path):
    A0 = (space := SineSpace([5, 4], [[1, 0], [3, 1]])).laplacian()
    posterior = bf.InverseProblem(A=A0, prior=bf.Gaussian(A0**-2)).condition(wavy, n=1e4)
    posterior.save(tmp_path)
    loaded = bf.load_posterior(tmp_path, space)
    assert loaded.mean.coefficients == pytest.approx(posterior.mean.coefficients, abs=1e-10)
    with pytest.raises(bf.InputError, match="do not belong"):
        bf.load_posterior(tmp_path, SineSpace([5, 4]))


def test_the_results_of_the_command_load_as_a_posterior(folder):
    write_csv(folder / "zinc.csv", x=POINTS[:, 0], value=VALUES)
    tables = {"mesh": "cells = [20]", "prior": "range = 0.4\nsd = 2", "noise": "sd = 0.1"}
    output = "points = [0.5]\nplots = false"
    summary = solved(folder, **tables, forward=None, data='sensors = "zinc.csv"', output=output)
    loaded = bf.load_posterior("out")
    assert loaded.at([0.5]).interval()[1] == pytest.approx(summary["points"]["upper"])
    lines = {line.get_label(): line for line in loaded.plot().axes[0].lines}
    assert lines["readings"].get_ydata() == pytest.approx(VALUES)
