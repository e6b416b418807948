"""Traces of symmetric operators from random probes, with deflation (Hutch++).

Random probes alone need very many draws when a few eigenvalues hold most of the trace. The images
of the first probes span those eigenvectors, so that part is then summed exactly.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.orthonormal import further_basis, without_components
from bayes_fem.model.batches import batches, orthonormal_basis, paired
from bayes_fem.model.spaces import InnerProductSpace, Stream
from bayes_fem.posterior.estimate import Estimate, checked_rtol

type QuadraticForms = Callable[[Array], tuple[Array, Array]]
"""From a block of probes x to ⟨x, T x⟩ of shape (probes, operators), and T x for the first T."""

# The error of one trace shows in the images of a few probes. That of several needs more.
FEWEST_PROBES, FIRST_PROBES = 6, 32
USUAL_PROBES = 128


def estimate_traces(
    space: InnerProductSpace,
    forms: QuadraticForms,
    options: SolverOptions,
    rtol: float,
    seed: int,
    atol: float = 0.0,
    first_probes: int = FIRST_PROBES,
    offset: float = 0.0,
) -> Sequence[Estimate[float]]:
    """The traces of some operators on a space. Collective.

    Probes are drawn until each standard error is at most atol + rtol · trace. If that would take
    about as many as the space has dimensions, the traces are summed over a basis, and are exact.

    Args:
        offset: A known number that is added to each trace, such as that of a control variate.
    """
    checked_rtol(rtol)
    drawn, wanted, inner_product = 0, first_probes, (space.apply_mass, space.comm)
    # The modes and the images that they are chosen from are held together, beside a solver.
    most_modes = int(0.3 * options.budget(space.comm).dense_vectors / (8 * max(space.size, 1)))
    modes, exact_part = np.zeros((0, len(space.root_volumes))), np.full(1, offset)
    values: list[Array] = []
    images: list[Array] = []
    squares: list[float] = []
    while drawn + 3 * wanted < space.size:
        for batch in batches(space, drawn, drawn + wanted, "probes"):
            probes = space.white_noise(seed, Stream.PROBE, batch)
            value, image = forms(without_components(probes, modes, *inner_product))
            values.extend(value)
            rest = without_components(image, modes, *inner_product)
            squares.extend(paired(space, space.apply_mass(rest), rest))
            images.extend(image[: max(most_modes - len(modes) - len(images), 0)])
        drawn += wanted
        traces = exact_part + np.mean(values, axis=0)
        errors = np.std(values, axis=0, ddof=1) / math.sqrt(len(values))
        if len(errors) == 1 and len(values) < FIRST_PROBES:
            # ⟨x, T x⟩ has the variance 2 E‖T x‖², which a few probes give far better than its own.
            errors[0] = math.sqrt(2 * np.mean(squares) / len(values))
        excess = (errors / (atol + rtol * np.abs(traces) + 1e-300)).max()
        if excess <= 1:
            return [
                Estimate(float(t), float(e), False) for t, e in zip(traces, errors, strict=True)
            ]
        wanted = max(math.ceil(1.15 * len(values) * excess**2) - len(values), first_probes // 4)
        is_many = images and wanted > 3 * max(len(images), len(modes), FIRST_PROBES)
        if is_many and not len(modes) and len(values) < FIRST_PROBES:
            wanted = FIRST_PROBES - len(values)
        elif is_many:
            added = further_basis(np.array(images), modes, *inner_product)
            for batch in batches(space, 0, len(added), "modes"):
                exact_part = exact_part + forms(added[batch])[0].sum(axis=0)
            # The probes so far helped to choose the modes, so they can no longer be averaged.
            modes, values, images, squares = np.vstack([modes, added]), [], [], []
            wanted = max(first_probes, len(modes) // 2)
    parts = batches(space, 0, space.size, "basis vectors")
    sums = np.sum([forms(orthonormal_basis(space, each))[0].sum(axis=0) for each in parts], axis=0)
    return [Estimate(float(total) + offset, 0.0, True) for total in sums]
