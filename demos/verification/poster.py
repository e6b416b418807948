"""The experiment of the companion poster: α′ = 1/4, β′ = ℓ′ = 1/2."""

import numpy as np
from common import model

from bayes_fem.spectral import SineSpace
from bayes_fem.studies import truth_of_regularity
from bayes_fem.theory import Poster

POSTER = Poster(alpha=0.25, ell=0.5, beta=0.5)


def poster_problem(modes):
    """On (0, π) the eigenvalues of A0 are k², as the poster takes them."""
    space = SineSpace(modes, extent=[0, np.pi])
    return model(space, POSTER.ell, POSTER.alpha + 0.5, POSTER.beta / 2, q=0.0, r=0.0)


def poster_truth(problem, gamma):
    """The coefficients k^(−γ′ − 1/2). The poster does not say which truth it used."""
    return truth_of_regularity(problem, POSTER.paper_gamma(gamma))


def reconstruct(problem, truth, gamma, n, seed):
    """The posterior for one realisation of the noise, and the error of its mean."""
    data = problem.simulate(truth, n=n, seed=seed)
    posterior = problem.condition(data, n=n, tau=POSTER.rate(gamma).tau(n))
    return posterior, np.linalg.norm(posterior.mean.coefficients - truth.coefficients)
