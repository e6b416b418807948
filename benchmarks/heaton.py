"""The satellite temperatures of Heaton et al. (2019), from CSV files to forecasts, beside GPBoost.

Each method is a program of its own on one thread, so its processor time includes starting Python,
reading the tables and writing the results.
"""

import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from scipy.stats import norm

from bayes_fem.linalg.matrix import Array
from benchmarks.cases import WORLD, heading, report

DATA = Path(__file__).resolve().parents[2] / "shared/data/heaton/satellite.csv.gz"
_PROBLEM = """
prior = {{range = "fit", sd = "fit", smoothness = {smoothness}, trend = {trend}}}
noise.sd = "fit"
data.sensors = "train.csv"
output.points = "test.csv"
"""
# The competition took longitude and latitude for plane coordinates.
_PLANE, _GLOBE = ("x", "y"), ("longitude", "latitude")


def heaton(large: bool) -> None:
    columns = "Method", "Seconds", "Peak GB", "RMSE", "CRPS", "Coverage", "Fitted"
    heading("105,569 readings, and forecasts of 42,740 others", *columns)
    if WORLD.size > 1 or not DATA.exists():
        report(f"skipped: it needs one rank, and {DATA}", *[""] * 6)
        return
    table = np.genfromtxt(DATA, delimiter=",", skip_header=1)
    table = table[~np.isnan(table[:, 2])]
    train, test = table[table[:, 3] == 1, :3], table[table[:, 3] == 0, :3]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write_tables(folder, train, test, _PLANE)
        if find_spec("gpboost") is None:
            report("GPBoost", "not installed", *[""] * 5)
        else:
            *usage, fitted = _run(folder, "benchmarks.heaton_peer")
            mean, sd = np.loadtxt(folder / "peer.csv", delimiter=",", unpack=True)
            report("GPBoost, ν = ½", *usage, *_scores(test[:, 2], mean, sd), fitted)
        for label, smoothness, axes in [
            ("ν = ½", "0.5", _PLANE),
            ("ν fitted", '"fit"', _PLANE),
            ("ν = ½, on the globe", "0.5", _GLOBE),
        ]:
            _write_tables(folder, train, test, axes)
            text = _PROBLEM.format(smoothness=smoothness, trend=json.dumps(["1", *axes]))
            (folder / "problem.toml").write_text(text)
            report(f"bayes_fem, {label}", *_solved(folder, test[:, 2]))


def _write_tables(folder: Path, train: Array, test: Array, axes: tuple[str, str]) -> None:
    for name, rows in ("train", train), ("test", test):
        header = ",".join([*axes, "value"])
        np.savetxt(folder / f"{name}.csv", rows, "%.10g", ",", header=header, comments="")


def _solved(folder: Path, measured: Array) -> list[object]:
    """The cells of a row of the table, for the folder's problem file."""
    *usage, _ = _run(folder, "bayes_fem", "solve", "problem.toml", "--out", "out")
    fitted = json.loads((folder / "out/summary.json").read_text())["fitted"]
    points = np.genfromtxt(folder / "out/points.csv", delimiter=",", names=True)
    scores = _scores(measured, points["mean"], np.hypot(points["std"], fitted["noise_sd"]))
    names = [name for name in ("range", "smoothness", "sd", "noise_sd") if name in fitted]
    return [*usage, *scores, ", ".join(f"{name} {fitted[name]:.3g}" for name in names)]


def _run(folder: Path, module: str, *arguments: str) -> tuple[float, float, str]:
    """Run a module, and return its processor seconds, its peak GB and its last line of output."""
    log = folder / "log.txt"
    with log.open("w") as output:
        command = [sys.executable, "-m", module, *arguments]
        process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
        _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise RuntimeError(f"{module} failed:\n{log.read_text()}")
    seconds, gigabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9
    return seconds, gigabytes, log.read_text().splitlines()[-1]


def _scores(measured: Array, mean: Array, sd: Array) -> list[str]:
    """The RMSE, the continuous ranked probability score and the coverage of 95% intervals."""
    z = np.abs(measured - mean) / sd
    crps = sd * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - np.pi**-0.5)
    scores = np.mean((z * sd) ** 2) ** 0.5, crps.mean(), np.mean(z <= norm.ppf(0.975))
    return [f"{score:.3f}" for score in scores]
