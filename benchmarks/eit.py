"""The scores of demos/eit_tank.py on the training targets of the Kuopio Tomography Challenge 2023.

./run python -m benchmarks.eit PICTURE.png    also draws them
"""

import runpy
import sys
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from numpy.typing import NDArray

from benchmarks.cases import heading, report, timed

CHECKOUT = Path(__file__).parents[1]
FOLDER = CHECKOUT.parent / "shared/data/ktc2023"


def score(classes: NDArray, truth: NDArray) -> float:
    """The challenge's score, at most 1: the mean structural similarity of both kinds of object."""
    gaps = np.subtract.outer(*[np.arange(len(truth))] * 2)
    window = np.exp(-((gaps / 80) ** 2) / 2) * (np.abs(gaps) <= 160)
    window /= window.sum(axis=1, keepdims=True)
    similarities = []
    for number in (1, 2):
        a, b = classes == number, truth == number
        p, q, both = (window @ each @ window.T for each in (a, b, a & b))
        of_means = (2 * p * q + 1e-4) / (p**2 + q**2 + 1e-4)
        # An indicator equals its square, so its variance is p − p².
        of_shapes = (2 * (both - p * q) + 9e-4) / (p - p**2 + q - q**2 + 9e-4)
        similarities.append(np.mean(of_means * of_shapes))
    return float(np.mean(similarities))


def tank(large: bool, picture: str | None = None) -> None:
    if not FOLDER.is_dir():
        print(f"The tank's data are not in {FOLDER}")
        return
    demo, file = (
        runpy.run_path(str(CHECKOUT / "demos/eit_tank.py")),
        np.load(FOLDER / "ktc2023.npz"),
    )
    truths, pictures = file["truth_train"], {}
    heading(
        "Scores of the four training targets",
        *("Level", "Readings", *(f"Target {i}" for i in range(1, 5)), "Mean", "Longest, s"),
    )
    for level in range(1, 8) if large else (1, 4, 7):
        is_kept = file["kept_at_level"][level - 1]
        runs = [
            timed(partial(demo["reconstructed"], FOLDER, np.where(is_kept, each, np.nan)))
            for each in file["U_train"]
        ]
        seconds, pictures[level] = zip(*runs, strict=True)
        scores = list(map(score, pictures[level], truths))
        report(level, is_kept.sum(), *scores, float(np.mean(scores)), max(seconds))
    if picture is not None:
        _draw(picture, truths, {level: pictures[level] for level in (1, 4, 7)})


def _draw(path: str, truths: NDArray, pictures: dict[int, tuple[NDArray, ...]]) -> None:
    figure = Figure(figsize=(8, 6.3), layout="constrained")
    colours = ListedColormap(["#eef3f7", "#4c8cc4", "#e69138"])
    is_outside = np.hypot(*(np.indices(truths[0].shape) - 127.5)) > 128
    angles = np.pi / 2 + np.arange(32) * np.pi / 16
    for row, (level, found) in zip(figure.subplots(3, 4), pictures.items(), strict=True):
        for panel, classes, truth in zip(row, found, truths, strict=True):
            panel.imshow(np.ma.array(classes, mask=is_outside), cmap=colours, vmin=0, vmax=2)
            panel.contour(truth > 0, [0.5], colors="black", linewidths=0.8)
            used = angles[2 * (level - 1) :]
            panel.plot(127.5 + 131 * np.cos(used), 127.5 - 131 * np.sin(used), "k.", markersize=3)
            panel.set_title(f"Level {level}: score {score(classes, truth):.2f}", fontsize=10)
            panel.set_axis_off()
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    tank(True, sys.argv[1])
