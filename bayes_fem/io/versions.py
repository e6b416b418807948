"""The versions that a result depends on."""

import platform

import dolfinx
import numpy as np
import scipy
from petsc4py import PETSc

__version__ = "0.3.0"


def versions() -> dict[str, str]:
    """Return the versions of this package, of Python and of the numerical libraries, by name."""
    return {
        "bayes_fem": __version__,
        "dolfinx": dolfinx.__version__,
        "petsc": ".".join(map(str, PETSc.Sys.getVersion())),
        "numpy": np.__version__,
        "scipy": scipy.__version__,
        "python": platform.python_version(),
    }
