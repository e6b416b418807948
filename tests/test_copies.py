"""Factors that every rank keeps whole, and those that the ranks share, against dense solves."""

import numpy as np
import pytest
from mpi4py import MPI
from scipy import sparse
from test_factors import random_graph

from bayes_fem.linalg import copies, refactoring
from bayes_fem.linalg.embedding import Embedding

pytestmark = pytest.mark.parallel
WORLD = MPI.COMM_WORLD


@pytest.mark.parametrize("seed", range(4))
def test_each_vector_goes_whole_to_one_rank(seed):
    matrix, owned = random_graph(seed)
    shared, seen = copies.Copies(len(owned), WORLD), []
    whole = shared.whole_matrix(sparse.csr_array(matrix[owned]))
    for count in (0, 1, 2, 7):
        vectors = np.random.default_rng(0).normal(size=(count, len(matrix)))
        found = shared.applied(lambda x: seen.append(len(x)) or x @ whole, vectors[:, owned])
        assert found == pytest.approx((vectors @ matrix)[:, owned])
    assert WORLD.allreduce(sum(seen)) == 10
    assert max(seen) <= -(-7 // WORLD.size)
    with pytest.raises(ZeroDivisionError):
        shared.applied(lambda _: 1 / 0, vectors[:1, owned])


@pytest.mark.parametrize(("most_bytes", "small"), [(0, 0), (1e8, 0), (1e8, 1000)])
@pytest.mark.parametrize("skew", [0.0, 0.5])
def test_matrices_on_one_pattern_are_solved_by_every_library(most_bytes, small, skew, monkeypatch):
    monkeypatch.setattr(copies, "_MOST_BYTES", most_bytes)
    monkeypatch.setitem(refactoring._SMALL, 2, (small, small))
    matrix, owned = random_graph(1)
    is_free, pattern = np.arange(len(matrix)) % 7 > 0, sparse.csr_array(matrix[owned])
    nodes = Embedding(np.flatnonzero(is_free[owned]), len(owned), WORLD)
    analysed = refactoring.Refactoring(pattern, nodes, 2)
    rhs, own = (
        np.random.default_rng(0).normal(size=(3, len(matrix))),
        np.isin(is_free.nonzero(), owned)[0],
    )
    for shift in (0.0, 1.0, 2.0):
        dense = matrix + skew * np.triu(matrix, 1) + shift * np.eye(len(matrix))
        factors = analysed.factors(sparse.csr_array(dense[owned]).data)
        for transposed in (False, True):
            solved = (dense.T if transposed else dense)[is_free][:, is_free]
            expected = np.linalg.solve(solved, rhs[:, is_free].T).T
            found = factors.solve(rhs[:, is_free][:, own], transposed)
            assert found == pytest.approx(expected[:, own], abs=1e-10)
