"""The poster's six reconstructions, and their errors beside the printed ones.

./run mpirun -n 2 python demos/verification/poster_reconstructions.py
"""

import numpy as np
from common import save, show
from poster import POSTER, poster_problem, poster_truth, reconstruct

from bayes_fem.plot.figures import panels

# The errors on the poster, for n and γ′. They are single draws for a truth that it does not give.
PRINTED = {
    (1e4, 0.5): 0.29,
    (1e4, 1.0): 0.097,
    (1e4, 1.5): 0.046,
    (1e6, 0.5): 0.11,
    (1e6, 1.0): 0.022,
    (1e6, 1.5): 0.0073,
}

problem = poster_problem(20_000)
x = np.linspace(0, 1, 600)
figure, axes = panels(3, rows=2, width=3.4, height=2.7)
show("| γ′ | n | Poster | This draw | Root mean square |\n|---|---|---|---|---|")
for panel, ((n, gamma), printed) in zip(axes, PRINTED.items(), strict=True):
    truth = poster_truth(problem, gamma)
    posterior, error = reconstruct(problem, truth, gamma, n, seed=0)
    parts = problem.spc(truth, n=n, tau=POSTER.rate(gamma).tau(n))
    expected = np.sqrt(parts.bias_squared + parts.noise_variance.value)
    show(f"| {gamma:g} | {n:.0e} | {printed:g} | {error:.3g} | {expected:.3g} |")
    # From (0, π) to the poster's (0, 1), keeping the L² norm.
    panel.plot(x, np.sqrt(np.pi) * truth([np.pi * x]), "k--", linewidth=1, label="truth")
    panel.plot(x, np.sqrt(np.pi) * posterior.mean([np.pi * x]), linewidth=1, label="posterior mean")
    panel.set_title(f"γ′ = {gamma:g}, n = {n:.0e}: error {error:.2g}", fontsize="medium")
axes[0].legend()
save(figure, "poster_reconstructions.png")
