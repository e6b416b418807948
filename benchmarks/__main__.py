"""./run bench [PART ...] [--large]"""

import argparse
import time
import warnings

import bayes_fem as bf
from benchmarks import (
    advection,
    contraction,
    eit,
    features,
    figures,
    growth,
    heaton,
    kriging,
    laplace,
    learning,
    mean,
    measurements,
    mesh_error,
    mesh_free,
    nonlinear,
    nonlinear_time,
    peers,
    sampling,
    scaling,
    stages,
    surfaces,
    transient,
    uncertainty,
    walls,
    weak_forms,
)

PARTS = {
    "mean": mean.example_1,
    "fractional": mean.fractional,
    "peers": peers.peers,
    "uncertainty": uncertainty.uncertainty,
    "scaling": scaling.scaling,
    "elements": mean.elements,
    "jumps": mean.jumps,
    "own-pde": mean.own_pde,
    "figures": figures.figures,
    "features": features.features,
    "growth": growth.growth,
    "stages": stages.stages,
    "mesh-error": mesh_error.cost,
    "mesh-error-accuracy": mesh_error.accuracy,
    "adaptivity": mesh_error.adaptivity,
    "variance-designs": uncertainty.variance_designs,
    "speed-up": scaling.speed_up,
    "sd-3d": uncertainty.sd_fields,
    "sensors": uncertainty.sensors,
    "ranks": scaling.ranks,
    "leaks": uncertainty.leaks,
    "learning": learning.learning,
    "laplace": laplace.cost,
    "laplace-accuracy": laplace.accuracy,
    "kriging": kriging.kriging,
    "heaton": heaton.heaton,
    "mesh-free": mesh_free.mesh_free,
    "measurements": measurements.measurements,
    "weak-forms": weak_forms.weak_forms,
    "coefficients": weak_forms.coefficients,
    "tank": eit.tank,
    "nonlinear": nonlinear.nonlinear,
    "nonlinear-2d": lambda _: nonlinear.largest(2),
    "nonlinear-3d": lambda _: nonlinear.largest(3),
    "surfaces": surfaces.surfaces,
    "transient": transient.transient,
    "nonlinear-time": nonlinear_time.nonlinear_time,
    "sampling": sampling.sampling,
    "walls": lambda _: walls.walls(),
    "advection": lambda _: advection.advection(),
    "contraction": lambda _: contraction.main(),
}
USUAL = list(PARTS)[:5]

parser = argparse.ArgumentParser(prog="./run bench", description="Print tables in Markdown.")
parser.add_argument("parts", nargs="*", choices=list(PARTS), help=f"by default: {' '.join(USUAL)}")
parser.add_argument("--large", action="store_true", help="up to a million unknowns; takes long")
parser.add_argument("--cpu-time", action="store_true", help="for one rank on a busy machine")
arguments = parser.parse_args()
if arguments.cpu_time:
    time.perf_counter = time.process_time
# Some cases are finer than their mesh on purpose.
warnings.simplefilter("ignore", bf.ModelWarning)
for part in arguments.parts or USUAL:
    PARTS[part](arguments.large)
