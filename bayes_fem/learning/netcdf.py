"""Draws as a file that ArviZ opens. netCDF-4 is HDF5 with named dimensions."""

from collections.abc import Mapping
from os import PathLike

import h5py
import numpy as np
from mpi4py import MPI

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array
from bayes_fem.parallel import on_root


def write_draws(
    path: str | PathLike[str], draws: Mapping[str, Array], comm: MPI.Comm = MPI.COMM_WORLD
) -> None:
    """Write a posterior's `draws`, by chain and draw, for `arviz.from_netcdf`. Collective."""

    def write() -> None:
        try:
            with h5py.File(path, "w", track_order=True) as file:
                group = file.create_group("posterior", track_order=True)
                group.attrs["inference_library"] = "bayes_fem"
                for name, values in draws.items():
                    _add_variable(group, name, values)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error}") from error

    on_root(comm, write)


def _add_variable(group: h5py.Group, name: str, values: Array) -> None:
    variable = group.create_dataset(name, data=values)
    # Variables of different lengths cannot share a dimension, so these have ArviZ's default names.
    further = [f"{name}_dim_{axis}" for axis in range(values.ndim - 2)]
    if name == "u" and further:
        further[0] = "point"
    for axis, dimension in enumerate(("chain", "draw", *further)):
        if dimension not in group:
            group.create_dataset(dimension, data=np.arange(values.shape[axis])).make_scale(
                dimension
            )
        variable.dims[axis].attach_scale(group[dimension])
