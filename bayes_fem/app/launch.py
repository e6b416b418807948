"""Noticing a launcher that started separate jobs where one job on many ranks was meant."""

import os

from mpi4py import MPI

from bayes_fem.errors import InputError

# Where each launcher states how many processes it started. An `mpirun` inside a Slurm job inherits
# Slurm's variables, so Slurm comes last. Its SLURM_NTASKS would also be set in a batch script.
_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def check_launch(world: MPI.Comm) -> None:
    """Raise an `InputError` if this process is alone in `world`, but was started with others."""
    variable = next((name for name in _SIZES if os.environ.get(name, "").isdecimal()), None)
    # The shell of `srun --pty` has the variables of a step whose other tasks run no program.
    if world.size > 1 or variable is None or "SLURM_PTY_PORT" in os.environ:
        return
    if (started := int(os.environ[variable])) > 1:
        raise InputError(
            f"the launcher started {started} processes ({variable}), but MPI did not connect them, "
            "so each would solve the whole problem alone. Use `srun --mpi=pmi2`, or the mpirun of "
            f"bayes-fem's own environment. If separate jobs are meant, unset {variable} for them"
        )
