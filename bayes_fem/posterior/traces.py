"""Traces of symmetric operators from random probes, with deflation (Hutch++).

Random probes alone need very many draws when a few eigenvalues hold most of the trace. The images
of the first probes span those eigenvectors, so that part is then summed exactly.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bayes_fem.model.batches import blocks, orthonormal_basis, unit_vectors
from bayes_fem.model.spaces import Discretisation
from bayes_fem.posterior.estimate import Estimate, checked_rtol
from bayes_fem.posterior.gaussian import Stream
from bayes_fem.model.data import Readings
from bayes_fem.linalg.matrix import Array

type QuadraticForms = Callable[[Array], tuple[Array, Array]]
"""From a block of probes to the forms' values, of shape (probes, forms), and the first's images."""

FIRST_PROBES = 32
USUAL_PROBES = 128
_DEFLATION_BYTES_PER_RANK = 3e8


@dataclass(frozen=True)
class Probes:
    """The inner-product space that an operator acts on."""

    space: Discretisation
    size: int
    draw: Callable[[range], Array]
    basis: Callable[[range], Array]
    load: Callable[[Array], Array]

    @classmethod
    def of_fields(cls, space: Discretisation, seed: int) -> "Probes":
        return cls(
            space,
            space.pencil.size,
            lambda draws: space.white_noise(seed, Stream.PROBE, draws),
            lambda indices: orthonormal_basis(space, indices),
            space.pencil.load,
        )

    @classmethod
    def of_readings(cls, sensors: Readings, seed: int) -> "Probes":
        return cls(
            sensors.space,
            len(sensors),
            lambda draws: sensors.normals(seed, Stream.PROBE, draws),
            lambda indices: unit_vectors(indices, sensors.owned),
            lambda values: values,
        )

    def products(self, first: Array, second: Array) -> Array:
        return self.space.comm.allreduce(self.load(first) @ second.T)


def estimate_traces(
    probes: Probes,
    forms: QuadraticForms,
    rtol: float,
    atol: float = 0.0,
    first_probes: int = FIRST_PROBES,
) -> Sequence[Estimate[float]]:
    """Until each standard error is at most atol + rtol · trace; exactly if that is no dearer."""
    checked_rtol(rtol)
    space, drawn, wanted = probes.space, 0, first_probes
    most_modes = _DEFLATION_BYTES_PER_RANK * space.comm.size / (8 * space.pencil.size)
    modes, exact_part = probes.draw(range(1))[:0], np.zeros(1)
    values: list[Array] = []
    images: list[Array] = []
    while drawn + 3 * wanted < probes.size:
        for block in blocks(space, drawn, drawn + wanted, "probes"):
            probe = probes.draw(block)
            value, image = forms(probe - probes.products(probe, modes) @ modes)
            values.extend(value)
            images.extend(image[: max(int(most_modes) - len(modes) - len(images), 0)])
        drawn += wanted
        traces = exact_part + np.mean(values, axis=0)
        errors = np.std(values, axis=0, ddof=1) / math.sqrt(len(values))
        excess = (errors / (atol + rtol * np.abs(traces) + 1e-300)).max()
        if excess <= 1:
            return [
                Estimate(float(t), float(e), False) for t, e in zip(traces, errors, strict=True)
            ]
        wanted = max(math.ceil(1.15 * len(values) * excess**2) - len(values), 8)
        if images and wanted > 3 * max(len(images), len(modes)):
            added = _orthonormal(probes, np.array(images), modes)
            for block in blocks(space, 0, len(added), "modes"):
                exact_part = exact_part + forms(added[block])[0].sum(axis=0)
            # The probes so far helped to choose the modes, so they can no longer be averaged.
            modes, values, images = np.vstack([modes, added]), [], []
            wanted = max(first_probes, len(modes) // 2)
    parts = blocks(space, 0, probes.size, "basis vectors")
    sums = np.sum([forms(probes.basis(block))[0].sum(axis=0) for block in parts], axis=0)
    return [Estimate(float(total), 0.0, True) for total in sums]


def _orthonormal(probes: Probes, vectors: Array, against: Array) -> Array:
    # The second pass mends what the first loses by squaring the condition number.
    for _ in range(2):
        vectors = vectors - probes.products(vectors, against) @ against
        squares, rotation = np.linalg.eigh(probes.products(vectors, vectors))
        kept = squares > 1e-12 * squares.max(initial=0)
        vectors = (rotation[:, kept] / np.sqrt(squares[kept])).T @ vectors
    return vectors
