"""The arguments that several commands share."""

import argparse
import math
from pathlib import Path


def add_problem(parser: argparse.ArgumentParser) -> None:
    """Add the positional argument that names the problem file."""
    parser.add_argument("problem", type=Path, help="a TOML file; `bayes-fem init` writes one")


def add_output(parser: argparse.ArgumentParser) -> None:
    """Add `--out`, the results folder, and `--verbose`."""
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="the folder for the results"
    )
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="show progress from the start, with details"
    )


def add_gamma(parser: argparse.ArgumentParser) -> None:
    """Add `--gamma`, the regularity of the true field."""
    parser.add_argument(
        "--gamma",
        type=positive,
        required=True,
        help="the truth's regularity in the prior's scale: alpha·gamma derivatives",
    )


def add_etas(parser: argparse.ArgumentParser) -> None:
    """Add `--eta`, the indices of the norms in which errors are measured."""
    parser.add_argument(
        "--eta", type=finite, nargs="*", help="the norms X^eta to give the error of the mean in"
    )


def finite(text: str) -> float:
    """Convert an argument to a finite number, or raise `argparse.ArgumentTypeError`."""
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise argparse.ArgumentTypeError(f"should be a finite number, not {text!r}")
    return number


def positive(text: str) -> float:
    """Convert an argument to a finite positive number, or raise `argparse.ArgumentTypeError`."""
    if finite(text) <= 0:
        raise argparse.ArgumentTypeError(f"should be positive, not {text}")
    return float(text)
