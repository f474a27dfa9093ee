"""What `mpiexec` or `srun` tells a process through its environment, before MPI has started."""

import os

# Open MPI; MPICH, Intel MPI, MS-MPI and Cray's PMI; MVAPICH.
_SIZE = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")
# Launchers that may not give a size.
_RANK = ("PMIX_RANK", "PALS_RANKID")
# `mpiexec` may run inside a step of Slurm's, so it comes first.
_LOCAL_RANK = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "PMI_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
    # MS-MPI gives only the rank in the job. A host's ranks are neighbours, so it spreads them as well.
    "PMI_RANK",
)


def _first_number(*names: str) -> int | None:
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), None)


def announced_size() -> int | None:
    """The number of ranks, if the launcher gives it."""
    size = _first_number(*_SIZE)
    # A step with a terminal is someone's shell, and one of PALS's only carries its daemons.
    if size is not None or "SLURM_PTY_PORT" in os.environ or "PALS_RANKID" in os.environ:
        return size
    tasks = _first_number("SLURM_STEP_NUM_TASKS")
    # A lone task may have started a launcher of its own.
    return None if tasks == 1 else tasks


def may_have_peers() -> bool:
    size = announced_size()
    return _first_number(*_RANK) is not None if size is None else size > 1


def local_rank() -> int:
    """This process's number among the ranks on its host."""
    return (may_have_peers() and _first_number(*_LOCAL_RANK)) or 0


def advice() -> str:
    """What else a user of this launcher can do when MPI does not join the ranks."""
    if _first_number(*_SIZE) is not None or announced_size() is None:
        return ""
    return (
        " Under `srun`, pass `--mpi=pmix` or `--mpi=pmi2`. "
        "If the tasks are separate jobs, start each with `env -u SLURM_STEP_NUM_TASKS`."
    )
