"""Sparse factorisations and selected inverses against dense linear algebra."""

import numpy as np
import pytest
from mpi4py import MPI
from scipy import sparse

from bayes_fem.linalg import copies, direct, selected_inverse
from bayes_fem.linalg.direct import Factorisation, Symmetry
from bayes_fem.linalg.matrix import Matrix
from bayes_fem.linalg.memory import MemoryBudget

pytestmark = pytest.mark.parallel
WORLD = MPI.COMM_WORLD


def random_graph(seed, size=150):
    """A definite matrix on near neighbours in the plane, often in several pieces."""
    rng = np.random.default_rng(seed)
    points = rng.uniform(size=(size, 2))
    if seed % 2:
        points = points[np.argsort(points[:, 0])]
    near = np.linalg.norm(points[:, None] - points, axis=-1) < rng.uniform(0.05, 0.2)
    links = np.triu(near * rng.uniform(size=near.shape), 1)
    matrix = np.diag((links + links.T).sum(axis=1) + 0.1) - links - links.T
    # Shares of any size, and with some seeds none at all for a rank.
    cuts = np.sort(rng.integers(-size // 3, size, WORLD.size - 1).clip(0))
    return matrix, np.split(np.arange(size), cuts)[WORLD.rank]


def distributed(matrix, owned):
    return Matrix.from_rows(sparse.csr_array(matrix[owned]), len(owned), WORLD)


@pytest.mark.parametrize("seed", range(8))
def test_selected_entries_are_those_of_the_dense_inverse(seed, monkeypatch):
    monkeypatch.setattr(selected_inverse, "_LEAF_UNKNOWNS", 16)
    # With no room for the factors, they are dropped and made again.
    budget = MemoryBudget.of(1.0 if seed < 4 else 1e-9, WORLD)
    matrix, owned = random_graph(seed)
    parts = matrix, np.eye(len(matrix))
    smalls = np.array([[[0, 1], [1, 0]], [[2, 0], [0, -1 + 1j * (seed % 3)]]])
    inverse = np.linalg.inv(sum(map(np.kron, parts, smalls))).real
    matrices = [distributed(part, owned) for part in parts]
    inverses = selected_inverse.SelectedInverses(matrices, 2, 2, budget)
    blocks, error = inverses(smalls, [0, 1])
    assert error < 1e-9
    whole = np.linalg.slogdet(sum(map(np.kron, parts, smalls))).logabsdet
    assert inverses.log_determinant(smalls)[0] == pytest.approx(whole, 1e-12)
    for field, found in enumerate(blocks):
        expected = (inverse[field::2, field::2] * (matrix != 0))[owned]
        assert found.rows().toarray() == pytest.approx(expected, abs=1e-11)


@pytest.mark.parametrize(("redundant_limit", "copied_bytes"), [(0, 0), (0, 1e8), (3000, 1e8)])
@pytest.mark.parametrize(
    ("symmetry", "small", "mixing"),
    [
        (Symmetry.DEFINITE, [[2.0]], None),
        (Symmetry.INDEFINITE, [[0, -4.0], [3.0, 0]], np.array([[0, 0.5], [0.5, 0]])),
        (Symmetry.INDEFINITE, [[-30.0]], None),
        (Symmetry.NONE, [[1.0, 2.0], [-3.0, 0.5]], None),
    ],
)
def test_every_library_solves_and_gives_the_determinant(
    symmetry, small, mixing, redundant_limit, copied_bytes, monkeypatch
):
    monkeypatch.setattr(copies, "_MOST_BYTES", copied_bytes)
    monkeypatch.setattr(direct, "_REDUNDANT_LIMIT", redundant_limit)
    monkeypatch.setattr(direct, "_CENTRAL_ORDERING_LIMIT", 0)
    (matrix, owned), count = random_graph(1), len(small)
    parts, smalls = (matrix, np.eye(len(matrix))), (np.eye(count), np.array(small))
    dense = sum(map(np.kron, smalls, parts))
    terms = [(each, distributed(part, owned)) for each, part in zip(smalls, parts, strict=True)]
    rhs = np.random.default_rng(0).standard_normal((count, 3, len(matrix)))
    expected = np.linalg.solve(dense, np.hstack(rhs).T).reshape(count, -1, 3).mT
    found = Factorisation(terms, 2, symmetry, mixing).solve(rhs[..., owned])
    assert found == pytest.approx(expected[..., owned], abs=1e-11)
    determinant = Factorisation(terms, 2, symmetry, mixing).log_determinant()
    assert determinant == pytest.approx(np.linalg.slogdet(dense).logabsdet, 1e-12)


def saddle_point(matrix, owned, weight):
    """The terms of a block system whose first field has no stored diagonal, and its matrix."""
    parts, smalls = (matrix, np.eye(len(matrix))), (np.eye(2)[::-1], np.diag([0, -weight]))
    terms = [(each, distributed(part, owned)) for each, part in zip(smalls, parts, strict=True)]
    return terms, sum(map(np.kron, smalls, parts))


def test_a_symmetric_system_needs_no_diagonal(monkeypatch):
    monkeypatch.setattr(direct, "_REDUNDANT_LIMIT", 0)
    matrix, owned = random_graph(2)
    terms, dense = saddle_point(matrix, owned, 1e-3)
    expected = np.random.default_rng(0).standard_normal((2, 1, len(matrix)))
    rhs = (dense @ expected.ravel()).reshape(expected.shape)
    found = Factorisation(terms, 2, Symmetry.INDEFINITE).solve(rhs[..., owned])
    assert found == pytest.approx(expected[..., owned], abs=1e-10)


@pytest.mark.parametrize("symmetry", [Symmetry.DEFINITE, Symmetry.INDEFINITE])
def test_only_dropped_factors_with_the_same_pattern_pass_on_their_analysis(symmetry, monkeypatch):
    monkeypatch.setattr(direct, "_REDUNDANT_LIMIT", 0)

    def made(seed, shift):
        matrix, owned = random_graph(seed)
        dense = matrix + shift * np.eye(len(matrix))
        terms = [(np.eye(1), distributed(dense, owned))]
        if symmetry is Symmetry.INDEFINITE:
            terms, dense = saddle_point(dense, owned, shift)
        return Factorisation(terms, 2, symmetry), np.linalg.slogdet(dense).logabsdet

    with direct.reusing_analyses():
        kept, dropped = made(1, 1.0), made(1, 2.0)[0]._factors
        heir = made(1, 1e4)
        assert heir[0]._factors is dropped
        for factors, expected in (kept, heir):
            assert factors.log_determinant() == pytest.approx(expected, 1e-12)
        del heir, factors
        other, expected = made(3, 1.0)
        assert other._factors is not dropped
        assert other.log_determinant() == pytest.approx(expected, 1e-12)
