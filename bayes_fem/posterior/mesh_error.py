"""How far a posterior on a mesh is from that of the continuum, and what a space needs to tell."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from bayes_fem.linalg.matrix import Array
from bayes_fem.model.types import GivenField

FINE_MEAN, FINE_STD = 0.1, 0.05
"""A mesh is fine enough if its errors in the mean and in the sd are within these shares."""


@dataclass(frozen=True)
class MeshError:
    """The estimated distance from the continuum posterior, in L² and as shares of ‖sd‖.

    Attributes:
        mean: ‖m_h − m‖ / ‖sd‖.
        std: ‖sd_h − sd‖ / ‖sd‖, for the field that `Posterior.std` gives; or `point_std`, if the
            estimate was made `at_points` and that is larger.
        point_std: The same for the sd that `Posterior.at` gives, which is lower between nodes.
        cell_size: The typical length of an edge where the errors arise; None without a mesh.
        orders: The powers of the cell size with which `mean` and `std` are expected to fall.
        causes: Of shape (2, this rank's cells): how much of `mean` and of `std` each cell causes.
        is_rough: Whether it was made without the sd field.
        is_stretched: Whether the cells are long and thin, as the prior measures lengths.
    """

    mean: float
    std: float
    point_std: float
    cell_size: float | None = None
    orders: tuple[float, float] = (2.0, 2.0)
    causes: Array | None = field(default=None, repr=False, compare=False)
    is_rough: bool = False
    is_stretched: bool = False

    def __repr__(self) -> str:
        return (
            f"MeshError(mean={self.mean:.2g}, std={self.std:.2g}, point_std={self.point_std:.2g})"
        )

    @property
    def is_fine_enough(self) -> bool:
        """Whether the mean is within 0.1 sd of the continuum's, and the sd within 5%."""
        return self.is_within(FINE_MEAN, FINE_STD)

    def is_within(self, mean: float, std: float) -> bool:
        """Whether both errors are at most these shares."""
        return self.mean <= mean and self.std <= std

    def size_for(self, mean: float = FINE_MEAN, std: float = FINE_STD) -> float | None:
        """About the uniform cell size that would give these errors; None if the mesh does."""
        if self.cell_size is None or self.is_within(mean, std):
            return None
        excesses = zip((self.mean / mean, self.std / std), self.orders, strict=True)
        # The margin keeps the advice from landing just short of the aim.
        return self.cell_size / max((1.2 * excess) ** (1 / order) for excess, order in excesses)


@dataclass(frozen=True)
class MeshErrorRequest:
    """The arguments of `Posterior.mesh_error`, which documents them.

    Attributes:
        with_causes: Spend another solve on telling the causes of the error apart.
    """

    cells: Any = None
    covariates: Sequence[GivenField] | None = None
    with_std: bool = True
    rtol: float = 0.03
    seed: int = 0
    at_points: bool = False
    with_causes: bool = False


@dataclass(frozen=True)
class Conditioning:
    """The arguments of the call of `InverseProblem.condition` that made a posterior.

    Attributes:
        problem: The frozen `InverseProblem`.
        data: Copies of the data sets, each a `Data` or an `ObservedField`.
        n: The precision of the noise, or None if all data have their own.
        tau: The scale of the prior.
    """

    problem: Any
    data: Sequence[Any]
    n: float | None
    tau: float


@runtime_checkable
class KnowsMeshError(Protocol):
    """A capability of the space of u: it can tell what its discretisation costs."""

    def mesh_error(self, posterior: Any, request: MeshErrorRequest) -> MeshError:
        """That of a `Posterior` on this space; `InputError` if it cannot be had. Collective."""
