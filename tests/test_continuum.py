"""Fine meshes against continuum values from a sine basis, which uses no finite elements."""

import json
from pathlib import Path

import numpy as np
import pytest
from dense import box

import bayes_fem as bf
from bayes_fem.io.expressions import Expression

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")

CASES = json.loads(Path(__file__).with_name("continuum.json").read_text())
MESHES = {1: ("interval", 100, 2), 2: ("quadrilateral", 16, 3), 3: ("hexahedron", 6, 3)}


def conditioned(case, cell, count, degree):
    space = bf.Space(box(cell, count, warp=lambda x: x), degree)
    A0, noise, data = space.laplacian(), None, Expression(case["data"])
    if case.get("noise_power"):
        noise = bf.Gaussian((A0 ** case["noise_power"] + Expression(case["r"])) ** -2)
    if "obs_points" in case:
        data = bf.Sensors(space, case["obs_points"], case["obs_values"])
    A, prior = (
        A0 ** case["forward_power"] + Expression(case["q"]),
        bf.Gaussian(A0 ** -case["alpha"]),
    )
    return bf.InverseProblem(A=A, prior=prior, noise=noise).condition(
        data, n=case["n"], tau=case["tau"]
    )


@pytest.mark.parametrize("name", CASES)
def test_the_mean(name):
    case = CASES[name]
    posterior = conditioned(case, *MESHES[case["dim"]])
    assert bf.evaluate(posterior.mean, case["points"]) == pytest.approx(
        case["values"]["mean"], 1e-4
    )
    assert posterior.space.norm(posterior.mean) == pytest.approx(
        case["values"]["mean_l2_norm"], 1e-4
    )


def extrapolated(case, quantity, counts):
    """What lies beyond the mesh of a prior of this smoothness falls like h^(2α − d)."""
    cell = MESHES[case["dim"]][0]
    coarse, fine = (quantity(conditioned(case, cell, count, 2)) for count in counts)
    return fine + (fine - coarse) / (2 ** (2 * case["alpha"] - case["dim"]) - 1)


@pytest.mark.parametrize("name", CASES)
def test_the_variance(name):
    case = CASES[name]
    # The points are vertices of both meshes.
    counts = {1: (40, 80), 2: (20, 40), 3: (10, 20)}[case["dim"]]
    variance = extrapolated(case, lambda posterior: posterior.at(case["points"]).sd ** 2, counts)
    assert variance == pytest.approx(case["values"]["variance"], 0.01)


@pytest.mark.parametrize("name", CASES)
def test_the_trace_and_what_goes_with_it(name):
    case = CASES[name]
    keys = ["trace", "bias_squared", "noise_variance"]

    def quantities(posterior):
        if "truth" not in case:
            return np.array([posterior.trace(rtol=0.002).value, posterior.log_evidence().value])
        parts = posterior.spc(Expression(case["truth"]), rtol=0.002)
        return np.array([parts.spread.value, parts.bias_squared, parts.noise_variance.value])

    if "truth" not in case:
        keys = ["trace", "log_marginal_likelihood"]
    if case["dim"] == 3:
        coarse, found = (quantities(conditioned(case, "hexahedron", count, 2)) for count in (5, 10))
        found[0] = 2 * found[0] - coarse[0]
    else:
        found = quantities(
            conditioned(case, *{1: MESHES[1], 2: ("quadrilateral", 12, 3)}[case["dim"]])
        )
    assert found == pytest.approx([case["values"][key] for key in keys], 0.01)


def test_the_wolfcamp_uncertainty(shared_data):
    reference = json.loads((shared_data / "reference/wolfcamp.json").read_text())
    wells = np.genfromtxt(shared_data / "data/wolfcamp/wells.csv", delimiter=",", names=True)
    low, high = np.pad(reference["extent"], [(0, 0), (0, 1)])
    space = bf.Space(box("quadrilateral", 30, warp=lambda x: low + x * (high - low)), 3)
    A0, points = space.laplacian(), np.column_stack([wells["x"], wells["y"]])
    sensors = bf.Sensors(space, points, wells["anomaly"], reference["noise_sd"])
    problem = bf.InverseProblem(A=A0, prior=bf.Gaussian(A0**-2))
    posterior = problem.condition(sensors, tau=reference["tau"])
    assert posterior.at(reference["points"]).sd == pytest.approx(reference["values"]["std"], 0.01)
    assert posterior.log_evidence().value == pytest.approx(
        reference["values"]["log_evidence"], 1e-5
    )
