"""The paper's Figure 1, the exponent of contraction against γ, with measured points on it.

./run mpirun -n 2 python demos/verification/figure1.py
"""

import numpy as np
from common import model, save, shared_out, show, unit_box

from bayes_fem.plot.figures import panels
from bayes_fem.spectral import SineSpace
from bayes_fem.studies import contraction_study
from bayes_fem.theory import DiagonalRate, Exponents, GeneralRate

# On an interval these powers give β = ℓ = s0 = 1/2.
FORWARD_POWER, ALPHA, NOISE_POWER = 0.5, 1, 0.25
EXPONENTS = Exponents.of_powers(1, ALPHA, FORWARD_POWER, NOISE_POWER)


def with_elements(gamma):
    """q and r vary, so only the general theory applies."""
    problem = model(
        unit_box(1, 1024),
        FORWARD_POWER,
        ALPHA,
        NOISE_POWER,
        q=lambda x: 2 + 2 * np.sin(3 * x[0]),
        r=lambda x: 0.5 + 0.4 * np.cos(3 * x[0]),
    )
    return contraction_study(problem, gamma, etas=[]).exponent


def with_sines(gamma):
    problem = model(SineSpace(100_000), FORWARD_POWER, ALPHA, NOISE_POWER, q=0.0, r=0.0)
    return contraction_study(problem, gamma, rate=DiagonalRate(EXPONENTS, gamma), etas=[]).exponent


figure, (panel,) = panels(1, width=7)
show("| Theory | γ | Predicted e | Fitted e |\n|---|---|---|---|")
for name, rate_for, least, measure, how, marker in (
    ("general", GeneralRate.for_truth, 1.0, with_elements, "finite elements, q and r vary", "o"),
    ("diagonal", DiagonalRate, 1e-6, with_sines, "100,000 sines", "x"),
):
    curve = np.linspace(least, 4.2, 300)
    predicted = [rate_for(EXPONENTS, gamma).exponent for gamma in curve]
    (line,) = panel.plot(curve, predicted, "-" if least == 1 else "--", label=f"{name} theory")
    gammas = [gamma for gamma in np.arange(1, 9) / 2 if gamma >= least]
    found = shared_out(measure, gammas)
    values, errors = zip(*((each.fitted.value, each.fitted.error) for each in found), strict=True)
    panel.errorbar(gammas, values, errors, fmt=marker, color=line.get_color(), label=how)
    for gamma, each in zip(gammas, found, strict=True):
        show(f"| {name} | {gamma:g} | {each.predicted:.3f} | {each.fitted} |")
panel.set(xlabel="regularity γ of the truth", ylabel="e in $ε_n = n^{-e}$", xlim=0, ylim=0)
panel.legend(loc="lower right")
save(figure, "figure1.png")
