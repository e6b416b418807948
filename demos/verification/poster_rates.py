"""The poster's rate against γ′, from 160 realisations of the noise at each n.

./run mpirun -n 2 python demos/verification/poster_rates.py
"""

import numpy as np
from common import save, shared_out, show
from poster import POSTER, poster_problem, poster_truth, reconstruct

from bayes_fem.plot.figures import panels
from bayes_fem.studies.resolution import Resolution
from bayes_fem.studies.slopes import decay

REALISATIONS = 160
GAMMAS = np.arange(1, 9) / 2
problem = poster_problem(8000)
# The data inform from 16 to 256 modes.
LAMBDAS = Resolution(problem).lam(np.geomspace(16, 256, 5) / np.pi)


def fitted_exponent(gamma):
    truth, levels = poster_truth(problem, gamma), LAMBDAS ** (-1 / POSTER.rate(gamma).lam_exponent)
    errors = np.array(
        [
            [reconstruct(problem, truth, gamma, n, seed)[1] for seed in seeds]
            for n, seeds in zip(levels, np.arange(5 * REALISATIONS).reshape(5, -1), strict=True)
        ]
    )
    squares = errors**2
    return decay(levels, squares.mean(axis=1), squares.std(axis=1, ddof=1) / np.sqrt(REALISATIONS))


slopes = shared_out(fitted_exponent, GAMMAS)
show("| γ′ | Predicted | Fitted |\n|---|---|---|")
for gamma, slope in zip(GAMMAS, slopes, strict=True):
    show(f"| {gamma:g} | {POSTER.rate(gamma).mean_error_exponent(0):.3f} | {slope} |")

figure, (panel,) = panels(1, width=7)
curve = np.linspace(0.01, 4.2, 300)
panel.plot(curve, [POSTER.rate(gamma).mean_error_exponent(0) for gamma in curve], label="theory")
values, errors = zip(*((slope.value, slope.error) for slope in slopes), strict=True)
panel.errorbar(GAMMAS, values, errors, fmt="o", label=f"{REALISATIONS} realisations at each n")
panel.set(xlabel="regularity γ′ of the truth", ylabel="h in E‖m − u†‖² ≈ $n^{-h}$", xlim=0, ylim=0)
panel.legend(loc="lower right")
save(figure, "poster_rates.png")
