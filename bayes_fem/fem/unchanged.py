"""Refusing coefficients that have changed since something was made from them."""

from bayes_fem.errors import InputError


def require_unchanged(now: int | None, seen: int | None) -> None:
    """Refuse coefficients whose fingerprint is no longer the one that was seen."""
    if now != seen:
        raise InputError(
            "a Constant or Function in the model has changed since this posterior was made: "
            "condition again"
        )
