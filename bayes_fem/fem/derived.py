"""Functions that were computed from coefficients, and can be computed again when those change."""

from collections.abc import Callable

from dolfinx import fem


class Derived(fem.Function):
    """A Function whose owned values a recipe fills in. Creating and updating it is collective."""

    def __init__(self, V: fem.FunctionSpace, fill: Callable[[fem.Function], object]) -> None:
        super().__init__(V)
        self._fill = fill
        self.update()

    def update(self) -> None:
        """Take the values for the Constants and Functions as they are now."""
        self.x.array[:] = 0
        self._fill(self)
        self.x.scatter_forward()
