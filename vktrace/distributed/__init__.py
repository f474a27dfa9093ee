"""Data-parallel work over MPI. Without a launcher such as `mpiexec`, a script runs as the only rank."""

from vktrace.distributed._collectives import all_gather, all_mean, all_sum, barrier, broadcast, shard
from vktrace.distributed._world import rank, size
from vktrace.runtime.launcher import local_rank

__all__ = ["all_gather", "all_mean", "all_sum", "barrier", "broadcast", "local_rank", "rank", "shard", "size"]
