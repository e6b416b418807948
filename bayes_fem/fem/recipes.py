"""What each differential operator was made from, so that it can be made again on a finer mesh."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import ufl

from bayes_fem.errors import InputError
from bayes_fem.fem.loads import RightSide
from bayes_fem.fem.unchanged import require_unchanged


@dataclass(frozen=True)
class Recipe:
    """The call that made an A0 or a PDE, and the weak form that came of it.

    Attributes:
        method: The name of the method of `Space`.
        arguments: Its keyword arguments.
        form: The bilinear form. That of an A0 leaves out the reaction.
        right_side: The known sources of a PDE, and how u enters it.
    """

    method: str
    arguments: Mapping[str, Any]
    form: ufl.Form
    right_side: RightSide = field(default_factory=RightSide)


_recipes: WeakKeyDictionary[Any, tuple[Recipe, int | None]] = WeakKeyDictionary()


def remember[T](part: T, recipe: Recipe) -> T:
    """Note the recipe of a `FiniteElementLaplacian` or a `PDE`, and return that. Collective."""
    _recipes[part] = recipe, part.space.fingerprint(recipe.arguments)  # type: ignore[attr-defined]
    return part


def recipe_of(part: Any) -> Recipe:
    """The recipe of a `FiniteElementLaplacian` or a frozen `PDE`. Collective.

    Raises:
        InputError: If it has none, or a Constant or Function in it has changed since.
    """
    if part not in _recipes:
        raise InputError(f"{type(part).__name__} is your own class, and is known only on this mesh")
    recipe, seen = _recipes[part]
    require_unchanged(part.space.fingerprint(recipe.arguments), seen)
    return recipe
