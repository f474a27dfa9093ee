"""What `mpiexec` or `srun` tells a process through its environment, before MPI has started."""

import os

# Open MPI, then MPICH and Intel MPI, then MVAPICH, then Slurm.
_SIZE = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")
_LOCAL_RANK = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


def _first_number(names: tuple[str, ...]) -> int | None:
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), None)


def announced_size() -> int | None:
    """The number of ranks, if the launcher gives it."""
    return _first_number(_SIZE)


def may_have_peers() -> bool:
    size = announced_size()
    return "PMIX_RANK" in os.environ if size is None else size > 1


def local_rank() -> int:
    """This process's number among the ranks on its host."""
    return (may_have_peers() and _first_number(_LOCAL_RANK)) or 0
