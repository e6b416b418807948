"""The exact sd at a few random nodes, which stand for all when two meshes are compared."""

from functools import cached_property
from typing import Any

import numpy as np
from mpi4py import MPI

from bayes_fem.fem.carrying import Carrier
from bayes_fem.fem.mesh_error.norms import PartNorms
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.spaces import Stream
from bayes_fem.posterior.covariance import Covariance
from bayes_fem.posterior.mesh_error import MeshErrorRequest
from bayes_fem.posterior.posterior import Posterior

_NODES_PER_PART, _DRAWS = 8, 2


class Probes:
    """Some nodes of each part of u, drawn in proportion to their volumes. All is collective.

    A seed gives the same nodes on any number of ranks.

    Attributes:
        norms, covariance: Those on the mesh of the posterior.
        duals: A unit vector for each node.
        lost_between_nodes: For each part, the integral of what the variance lacks between the
            nodes, next to its interpolant. Short waves cause that, so a few draws show it.
    """

    def __init__(self, posterior: Posterior, request: MeshErrorRequest) -> None:
        self._posterior, self._request, space = posterior, request, posterior.space
        self.norms = norms = PartNorms(space, request.cells)
        self._integrals = norms.basis_integrals()
        options = posterior.problem.options.tighter(1e-4).for_solves(3 * _NODES_PER_PART)
        self.covariance = covariance = Covariance(posterior.equations, posterior.n, options)
        draws = covariance.fluctuations(request.seed, range(_DRAWS)).u
        self.lost_between_nodes = (
            sum(
                norms.summed(self._integrals * each**2) - norms(space.function(each, ""))
                for each in draws
            )
            / _DRAWS
        )
        self.duals = self._nodes[0]
        self._sd = sd_of(posterior, covariance, self.duals, request)

    def duals_on(self, fine: Any, carry: Carrier) -> Array:
        """The unit vectors of the same nodes in the space of u on the fine mesh of `carry`."""
        space, same = self._posterior.space, np.zeros((len(self.duals), len(fine.root_volumes)))
        for row, unit in zip(same, self.duals, strict=True):
            # A basis function has its peak at its own node, which the fine mesh has too.
            values = fine.vector(carry.field(space, space.function(unit, "")), "")
            row[:] = values == space.comm.allreduce(values.max(initial=0), op=MPI.MAX)
            row /= space.comm.allreduce(row.sum())
        return same

    def compared(self, fine: Array) -> Array:
        """Given the fine sd at the nodes, the squared L² norms of the two sds and their difference.

        Those are the three rows of the result, which has a column for each part.
        """
        return np.array([self._sd, fine, fine - self._sd]) ** 2 @ self._nodes[1]

    @cached_property
    def _nodes(self) -> tuple[Array, Array]:
        """A unit vector for each node, and its weight in an integral over each part."""
        space, comm = self._posterior.space, self._posterior.space.comm
        is_inside = self._request.cells is None or self._integrals != 0
        volumes = space.root_volumes**2 * is_inside
        # The size of a normal number has a flat density near zero, so the least ratios win a race.
        noise = space.white_noise(self._request.seed, Stream.PROBE, [0])[0] * space.root_volumes
        ratios = np.divide(abs(noise), volumes, out=np.full(len(noise), np.inf), where=volumes > 0)
        units, weights, totals = [], [], self.norms.summed(self._integrals)
        for part, own in enumerate(self.norms.places):
            least = np.concatenate(comm.allgather(np.sort(ratios[own])[: _NODES_PER_PART + 1]))
            least = np.unique(least[np.isfinite(least)])
            for ratio in least[:_NODES_PER_PART]:
                unit = np.zeros(len(ratios))
                unit[own] = ratios[own] == ratio
                # If all the nodes of a part are taken, chance has not weighed them.
                weight = comm.allreduce(unit @ volumes) if len(least) <= _NODES_PER_PART else 1.0
                units.append(unit)
                weights.append(weight * np.eye(len(totals))[part])
        return np.array(units), np.array(weights) * totals / np.sum(weights, axis=0)


def sd_of(
    posterior: Posterior, covariance: Covariance, duals: Array, request: MeshErrorRequest
) -> Array:
    """That of some dual vectors applied to u, plus the trend if the request has covariates."""
    space, trend = posterior.space, posterior.trend
    effects = trend.effects.u
    if request.covariates:
        effects = effects + trend.root @ [space.vector(each, "") for each in request.covariates]
    of_trend = (space.comm.allreduce(effects @ duals.T) ** 2).sum(axis=0)
    return np.sqrt(covariance.variances(lambda batch: duals[batch], len(duals), "u") + of_trend)
