import contextlib
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayes_fem.errors import InputError
from bayes_fem.io.expressions import Expression

X = np.random.default_rng(0).uniform(0.1, 1, (3, 40_000))
x, y, z = X


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("10 + 8*sin(3*x)", 10 + 8 * np.sin(3 * x)),
        ("-x**2 + 2**-1", 0.5 - x**2),
        (" exp(-y)\n / sqrt(z)", np.exp(-y) / np.sqrt(z)),
        ("(x > 0.5) - (y <= 0.5)", (x > 0.5) * 1.0 - (y <= 0.5)),
        ("0.2 < x < y", (x > 0.2) & (x < y)),
        ("x < 0.5 and not y < 0.5 or z > 0.9", ((x < 0.5) & (y >= 0.5)) | (z > 0.9)),
        ("max(x, y, z) * min(x, 0.5)", X.max(axis=0) * np.minimum(x, 0.5)),
        ("where(x > 0.5, sqrt(x - 0.5), 0)", np.sqrt(np.maximum(x - 0.5, 0))),
        ("1 if x > y else atan2(y, x)", np.where(x > y, 1, np.arctan2(y, x))),
        ("2*pi", np.full_like(x, 2 * np.pi)),
    ],
)
def test_values(text, expected):
    values = Expression(text)(X)
    assert values.dtype == float
    np.testing.assert_allclose(values, expected, rtol=1e-14)


def test_constant_and_names():
    assert Expression(3).constant == 3.0
    assert Expression("1/2 + erf(0)").constant == 0.5
    assert Expression("0*x").constant is None
    assert Expression("x*sin(pi*z)").names == {"x", "z"}


def test_columns_of_a_table():
    columns = {"dist": [4, 9], "e": [1, 2]}
    assert Expression("sqrt(dist) + e", columns).evaluate(columns).tolist() == [3, 5]
    assert Expression("1", columns).evaluate(columns).tolist() == [1, 1]


def test_shapes():
    assert Expression("x")(np.empty((3, 0))).shape == (0,)
    assert not np.shares_memory(Expression("x")(X), X)
    with pytest.raises(InputError, match="no z"):
        Expression("z")(X[:2])
    with pytest.raises(InputError, match="shape"):
        Expression("x")(X.T)


def test_survives_a_broadcast():
    assert pickle.loads(pickle.dumps(Expression("0 < x < 2")))(X).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("text", ["log(-x)", "1/(0*x)", "exp(1e5*x)", "sqrt(-x) > 0"])
def test_undefined_values_are_returned_quietly(text):
    assert not np.isfinite(Expression(text)(X)).any()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("9**9**9", "too large"),
        ("x + 1/0", "undefined"),
        ("9" * 400, "too large"),
        (float("nan"), "finite"),
        (True, "only numbers"),
        ("x^2", r"\*\*"),
        ("2x", "not a formula"),
        ("", "empty"),
        ("t", "unknown name 't'"),
        ("sine(x)", "did you mean sin"),
        ("sin(x, y)", "takes 1"),
        ("sin", "is a function"),
        ("x # note\n + 1", "comment"),
        ("open('file')", "unknown function"),
        ("x.__class__", "only numbers"),
        ("(lambda: 1)()", "only numbers"),
        ("[x for x in y]", "only numbers"),
        ("'a' * 9", "only numbers"),
        ("1j", "only numbers"),
        ("x+" * 4000 + "x", "deep"),
        ("-" * 9000 + "x", "deep"),
        ("x+" * 6000 + "x", "limit"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_refusals(text, cause):
    with pytest.raises(InputError, match=cause) as caught:
        Expression(text)
    assert "\n" not in str(caught.value)
    assert len(str(caught.value)) < 200


TOKENS = [*"xy019.e+-*/%<>(),[]_' \0", "**", "==", "pi", "sin(", "max(", " if ", " else ", " and "]


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(TOKENS), max_size=10).map("".join) | st.text(max_size=10))
def test_any_text_is_evaluated_or_refused(text):
    with contextlib.suppress(InputError):
        assert Expression(text)(X[:, :3]).shape == (3,)
