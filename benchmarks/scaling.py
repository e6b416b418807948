"""Time and memory against the size of the mesh and the number of ranks, each run in a new job."""

import json
import resource
import subprocess
import sys

from benchmarks.cases import WORLD, Case, Grid, heading, report


def _job(ranks: int, dimension: int, unknowns: int, example: int, lam: float) -> dict[str, float]:
    arguments = json.dumps([dimension, unknowns, example, lam])
    command = ["mpirun", "-n", str(ranks), sys.executable, "-m", __name__, arguments]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def scaling(large: bool) -> None:
    size = 1_000_000 if large else 250_000
    heading(
        "Scaling at λ = 1e-14; memory is the peak of the whole process, mesh and simulation included",
        "Case",
        "Seconds",
        "Time over that for a tenth of the size",
        "GB per million unknowns",
        "Speed-up on 2 ranks",
    )
    for dimension, example in ((2, 1), (3, 1), (2, 2), (2, 3)):
        small, whole, shared = (
            _job(ranks, dimension, unknowns, example, 1e-14)
            for ranks, unknowns in ((1, size // 10), (1, size), (2, size))
        )
        report(
            f"{Grid(dimension, size)}, Example {example}",
            whole["seconds"],
            whole["seconds"] / small["seconds"],
            whole["bytes"] / size / 1000,
            whole["seconds"] / shared["seconds"],
        )


def ranks(large: bool) -> None:
    """More ranks than cores say nothing of time, but these counts hold on any machine."""
    size = 1_000_000 if large else 250_000
    heading(f"Example 1 on {Grid(2, size)} at λ = 1e-14", "Ranks", "Iterations", "Largest rank, MB")
    for count in (1, 2, 4, 8):
        job = _job(count, 2, size, 1, 1e-14)
        report(count, job["iterations"], round(job["bytes"] / 1e6))


if __name__ == "__main__":
    dimension, unknowns, example, lam = json.loads(sys.argv[1])
    case = Case(Grid(dimension, unknowns), lam, example)
    posterior = case.best_posterior(case.data())
    peaks = WORLD.allgather(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    if WORLD.rank == 0:
        print(
            json.dumps(
                {
                    "seconds": posterior.seconds,
                    "iterations": posterior.iterations,
                    "bytes": max(peaks),
                }
            )
        )
