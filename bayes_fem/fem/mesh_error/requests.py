"""The fields whose error a request asks for, and the same request on a finer mesh."""

from collections.abc import Sequence
from dataclasses import replace

from bayes_fem.fem.carrying import Carrier
from bayes_fem.model.types import Field
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.mesh_error import MeshErrorRequest
from bayes_fem.posterior.posterior import Posterior


def carried(request: MeshErrorRequest, carry: Carrier) -> MeshErrorRequest:
    """A checked request on a finer mesh. Collective."""
    cells = None if request.cells is None else carry.refinement.cells(request.cells)
    return replace(request, cells=cells, covariates=carry(request.covariates))


def mean_with_trend(posterior: Posterior, covariates: Sequence[Field] | None) -> Field:
    """The posterior mean of u, plus that of the trend if there are covariates. Collective."""
    terms = list(zip(posterior.trend.mean, covariates or [], strict=False))
    return posterior.space.combined([(1.0, posterior.mean), *terms])


def std_with_trend(posterior: Posterior, request: MeshErrorRequest) -> Estimate[Field]:
    """The sd field that goes with `mean_with_trend`. Collective."""
    return posterior.std(
        of="state" if request.covariates else "u",
        rtol=request.rtol,
        seed=request.seed,
        covariates=request.covariates,
    )
