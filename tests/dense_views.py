"""A problem with several views, and its posterior from dense matrices."""

import numpy as np
from dense import Dense
from scipy.linalg import block_diag

import bayes_fem as bf
from bayes_fem.model.forward import StatelessModel
from bayes_fem.model.observation import Observation


def prior_mean(x):
    return 0.3 * np.prod([t * (1 - t) for t in x[:2]], axis=0)


class DensePosterior:
    """For data H u + X β + errors, with u ~ N(mean, C) and a flat prior on β."""

    def __init__(self, mean, C, H, errors, values, X=None):
        X = np.zeros((len(H), 0)) if X is None else X
        self._mean, self._C, self._H, self._X = mean, C, H, X
        total = H @ C @ H.T + errors
        self._inverse, self._rest = np.linalg.inv(total), values - H @ mean
        self._of_trend = np.linalg.inv(X.T @ self._inverse @ X)
        self._beta = self._of_trend @ X.T @ self._inverse @ self._rest
        self.precision = self._inverse - self._inverse @ X @ self._of_trend @ X.T @ self._inverse
        self.weighted = self.precision @ self._rest
        self.chi_squared = self._rest @ self.weighted
        logs = np.linalg.slogdet(total)[1] - np.linalg.slogdet(self._of_trend)[1]
        count = len(H) - X.shape[1]
        self.log_evidence = -(self.chi_squared + logs + count * np.log(2 * np.pi)) / 2

    def of(self, rows, X=None):
        """The mean and the covariance of rows @ u + X β."""
        X = np.zeros((len(rows), self._X.shape[1])) if X is None else X
        cross = rows @ self._C @ self._H.T
        rest = X - cross @ self._inverse @ self._X
        covariance = rows @ self._C @ rows.T - cross @ self._inverse @ cross.T
        mean = rows @ self._mean + cross @ self.weighted + X @ self._beta
        return mean, covariance + rest @ self._of_trend @ rest.T

    def check(self, found, rows, X=None, offset=0.0, rtol=1e-5):
        """Compare a `Normal` with the distribution of rows @ u + X β + offset."""
        mean, covariance = self.of(rows, X)
        sd = np.sqrt(covariance.diagonal())
        np.testing.assert_allclose(np.ravel(found.sd), sd, rtol=rtol)
        assert np.abs((np.ravel(found.mean) - mean - offset) / sd).max() < 100 * rtol


class Shifted(bf.ForwardModel):
    """A user's own model: 2 A⁻¹u + 1."""

    is_linear = True

    def __init__(self, space, A, adjoint_factor=2.0):
        self.domain, self.range, self._A, self._factor = space, space, A, adjoint_factor

    def linearise(self, u, options):
        inverse, whole, free = self._A.inverse(options), self.domain, self._A.space.embedding
        return bf.LinearMap(
            lambda u: 2 * free.extend(inverse.apply(free.restrict(whole.apply_mass(u)))),
            lambda z: self._factor * whole.apply_mass(free.extend(inverse.apply(free.restrict(z)))),
        )

    def state(self, u, options):
        image = self.linearise(None, options).apply(self.domain.vector(u))
        return self.range.function(image + 1)


class Steps(StatelessModel):
    """The history z_k = A⁻¹ z_(k−1), z_0 = u, whose readings all lie on the first rank."""

    advice = "give of=steps.at(k)"

    def __init__(self, space, A):
        self.domain, self.A, self.pull_backs = space, A, 0

    def pull_back(self, observations, options):
        self.pull_backs += 1
        return _StepReadings(self, observations, options)

    def march(self, vectors, count, options):
        space, inverse = self.A.space, self.A.inverse(options)
        vectors = space.embedding.restrict(vectors)
        for _ in range(count):
            vectors = inverse.apply(space.apply_mass(vectors))
        return space.embedding.extend(vectors)

    def march_back(self, duals, count, options):
        space, inverse = self.A.space, self.A.inverse(options)
        duals = space.embedding.restrict(duals)
        for _ in range(count):
            duals = space.apply_mass(inverse.apply(duals))
        return space.embedding.extend(duals)


class Step(bf.ForwardModel):
    """One step of the history, as a view."""

    is_linear = True

    def __init__(self, steps, count):
        self.domain = self.range = steps.domain
        self._steps, self._count = steps, count

    def linearise(self, u, options):
        return bf.LinearMap(
            lambda u: self._steps.march(u, self._count, options),
            lambda z: self._steps.march_back(z, self._count, options),
        )

    def state(self, u, options):
        return self.range.function(self._steps.march(self.domain.vector(u), self._count, options))

    def lift(self, observation):
        return self._steps, AtStep(observation, self._count)


class AtStep(Observation):
    """An observation of one step."""

    def __init__(self, inner, count):
        self.inner, self.count, self.space, self.owned = inner, count, inner.space, inner.owned

    def __len__(self):
        return len(self.inner)

    def apply(self, vectors):
        raise NotImplementedError

    apply_adjoint = apply


class _StepReadings(Observation):
    def __init__(self, steps, observations, options):
        self._steps, self._parts, self._options = steps, observations, options
        self.space = steps.domain
        self.owned = np.arange(len(self) if self.space.comm.rank == 0 else 0)

    def __len__(self):
        return sum(map(len, self._parts))

    def apply(self, vectors):
        found = [
            x.gathered(x.inner.apply(self._steps.march(vectors, x.count, self._options)))
            for x in self._parts
        ]
        return np.concatenate(found, axis=-1)[..., self.owned]

    def apply_adjoint(self, readings):
        ends = np.cumsum([len(x) for x in self._parts])
        pieces = np.split(self.gathered(readings), ends[:-1], axis=-1)
        return sum(
            self._steps.march_back(x.inner.apply_adjoint(y[..., x.owned]), x.count, self._options)
            for x, y in zip(self._parts, pieces, strict=True)
        )


class Survey:
    """Sensors of the state, of u, of a second operator and of a user's model, in one problem.

    Attributes:
        views: For each name, the `of`, its dense matrix, and the constant in it.
    """

    def __init__(self, cells=7, count=9, noise=0.05, **options):
        self.dense = dense = Dense("triangle", cells)
        self.space, self.rng, self._count, self._noise = (
            dense.space,
            np.random.default_rng(3),
            count,
            noise,
        )
        self.A0 = A0 = self.space.laplacian()
        self.prior = bf.Gaussian(covariance=A0**-2, mean=prior_mean)
        self.problem = bf.InverseProblem(A=A0, prior=self.prior, **options)
        self.C, self.mean = (
            dense.operator(1, outer=-2),
            dense.of(self.space.interpolate(prior_mean)),
        )
        self.views = {
            "state": ("state", dense.operator(1, outer=-1), 0.0),
            "u": ("u", dense.operator(0), 0.0),
            "operator": (A0 + 30, dense.operator(1, 30.0, -1), 0.0),
            "own": (Shifted(self.space, A0 + 5), 2 * dense.operator(1, 5.0, -1), 1.0),
        }
        self.truth = self.mean + np.sqrt(self.C.diagonal()) * self.rng.normal(size=len(self.C))

    def points(self, count=None):
        return self.rng.uniform(0.08, 0.92, (count or self._count, 2))

    def sensors(self, name, count=None, *, correlated=False, trend=False, with_sd=True):
        """Simulated sensors of a view, which carry `rows`, `dense_errors` and `offset`."""
        (of, matrix, offset), points = self.views[name], self.points(count)
        rows = self.dense.readings(points) @ matrix
        sd = self._noise * np.sqrt(np.mean((rows @ self.C @ rows.T).diagonal()))
        correlation = (
            0.6 ** abs(np.subtract.outer(*[np.arange(len(rows))] * 2)) if correlated else None
        )
        errors = sd**2 * (np.eye(len(rows)) if correlation is None else correlation)
        values = (
            rows @ self.truth
            + offset
            + np.linalg.cholesky(errors) @ self.rng.normal(size=len(rows))
        )
        X = sd * np.column_stack([np.ones(len(rows)), points[:, 0]]) if trend else None
        found = bf.Sensors(
            self.space,
            points,
            values,
            sd if with_sd else None,
            correlation=correlation,
            covariates=X,
            of=of,
        )
        found.rows, found.dense_errors, found.offset = rows, errors, offset
        return found

    def expected(self, sets, tau=1.0, factors=None):
        """The dense posterior, with the sd of each set times a factor."""
        factors = np.ones(len(sets)) if factors is None else factors
        errors = block_diag(*(f**2 * x.dense_errors for f, x in zip(factors, sets, strict=True)))
        values = np.concatenate([x.values - x.offset for x in sets])
        X = None
        if any(x.covariates is not None for x in sets):
            X = np.vstack(
                [np.zeros((len(x), 2)) if x.covariates is None else x.covariates for x in sets]
            )
        rows = np.vstack([x.rows for x in sets])
        return DensePosterior(self.mean, tau**2 * self.C, rows, errors, values, X)
