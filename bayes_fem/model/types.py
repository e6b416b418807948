"""Names for the objects whose types each discretisation decides."""

from typing import Any

type Field = Any
"""A result: a `dolfinx.fem.Function`, or in the sine basis a function of coordinates."""

type GivenField = Any
"""A `Field`, a number, a function of coordinates of shape (3, count), or a UFL expression."""

type Functional = Any
"""A UFL form that is linear in the test function; in the sine basis, a weight to integrate with."""

type Reaction = Any
"""The part of a multiplier above its minimum, in the form that the pencil adds to A0."""
