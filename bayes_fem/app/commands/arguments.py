"""The arguments that several commands share."""

import argparse
import math
from pathlib import Path


def add_problem(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("problem", type=Path, help="a TOML file; `bayes-fem init` writes one")


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="the folder for the results"
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="show progress from the start")


def add_gamma(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gamma",
        type=positive,
        required=True,
        help="the truth's regularity in the prior's scale: alpha·gamma derivatives",
    )


def add_etas(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--eta", type=finite, nargs="*", help="the norms X^eta to give the error of the mean in"
    )


def finite(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise argparse.ArgumentTypeError(f"should be a finite number, not {text!r}")
    return number


def positive(text: str) -> float:
    if finite(text) <= 0:
        raise argparse.ArgumentTypeError(f"should be positive, not {text}")
    return float(text)
