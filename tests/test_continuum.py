"""Fine meshes against continuum values from a sine basis, which uses no finite elements."""

import json
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
from dense import Dense, box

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


def discrete_prior(case, count, degree):
    """The prior's variance at the points and its trace, on a product of interval meshes."""
    line = Dense("interval", count, degree, warp=lambda x: x)
    eigenvalues = sum(np.meshgrid(*[line.eigenvalues] * case["dim"], sparse=True))
    variances = case["tau"] ** 2 * eigenvalues ** -case["alpha"]
    squares = [line.readings(np.transpose([point])) ** 2 for point in case["points"]]
    return [
        np.sum(variances * reduce(np.multiply.outer, each)) for each in squares
    ], variances.sum()


@pytest.mark.parametrize("name", CASES)
def test_the_uncertainty(name):
    """Waves too short for the mesh keep their prior variance: adding that extrapolates to h = 0."""
    case, values = CASES[name], CASES[name]["values"]
    cell, count, degree = {
        1: ("interval", 30, 3),
        2: ("quadrilateral", 8, 3),
        3: ("hexahedron", 4, 3),
    }[case["dim"]]
    posterior = conditioned(case, cell, count, degree)
    variance, trace = discrete_prior(case, count, degree)
    found = {"variance": posterior.at(case["points"]).sd ** 2 + values["prior_variance"] - variance}
    if "truth" in case:
        parts = posterior.spc(Expression(case["truth"]), rtol=0.003)
        found |= {"bias_squared": parts.bias_squared, "noise_variance": parts.noise_variance.value}
        found["trace"] = parts.spread.value
    else:
        found["log_marginal_likelihood"] = posterior.log_evidence().value
        found["trace"] = posterior.trace(rtol=0.003).value
    found["trace"] += values["prior_trace"] - trace
    for key, value in found.items():
        assert value == pytest.approx(values[key], 0.01), key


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
