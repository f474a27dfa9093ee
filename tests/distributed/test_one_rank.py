"""The same calls without MPI, and what a launcher's environment decides."""

import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import vktrace
from vktrace import distributed
from vktrace.distributed import _collectives
from vktrace.distributed._world import world
from vktrace.runtime import devices, launcher


def test_a_lone_process_is_the_only_rank():
    tree = {"w": np.array([1.0, 2.0]), "flag": True}

    def through(collective):
        return vktrace.tree.map(lambda leaf: (leaf.tolist(), leaf.dtype.name), collective(tree))

    distributed.barrier()
    assert (distributed.rank(), distributed.size(), distributed.local_rank()) == (0, 1, 0)
    assert through(distributed.all_sum) == {"w": ([1, 2], "float32"), "flag": (1, "int32")}
    assert through(distributed.all_mean) == {"w": ([1, 2], "float32"), "flag": (1, "float32")}
    assert through(distributed.broadcast) == {"w": ([1, 2], "float32"), "flag": (True, "bool")}
    assert through(distributed.all_gather) == {"w": ([[1, 2]], "float32"), "flag": ([True], "bool")}
    assert distributed.all_sum({}) == {} and distributed.shard(tree["w"]).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: vktrace.jit(distributed.all_mean)(1.0), "cannot run inside jit"),
        (lambda: distributed.broadcast(1.0, root=1), "from 0 to 0"),
        (lambda: distributed.shard((np.ones(2), np.ones(3))), "common number of rows"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        mistake()


def test_ranks_without_a_matching_mpi_do_not_run_as_separate_jobs(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "4")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(RuntimeError, match=r"vktrace\[mpi\]"):
        world.__wrapped__()
    lonely = SimpleNamespace(COMM_WORLD=SimpleNamespace(Get_size=lambda: 1))
    monkeypatch.setitem(sys.modules, "mpi4py", SimpleNamespace(MPI=lonely))
    with pytest.raises(RuntimeError, match="started 4 ranks, but MPI sees 1"):
        world.__wrapped__()


@pytest.mark.parametrize(
    ("setting", "local_rank", "expected"), [("", 0, 0), ("", 1, 1), ("", 2, 0), ("vulkan", 1, 1), ("2", 1, 2)]
)
def test_each_rank_takes_the_gpu_of_its_local_rank(monkeypatch, device, setting, local_rank, expected):
    found = [device.sibling() for _ in range(3)]
    for each, kind in zip(found, ["discrete GPU", "discrete GPU", "CPU"], strict=True):
        each.kind = kind
    with monkeypatch.context() as patch:
        patch.setattr(devices, "_search", devices._Search(tuple(found)))
        patch.setattr(devices, "_chosen", None)
        patch.setenv("VKTRACE_DEVICE", setting)
        patch.setenv("OMPI_COMM_WORLD_SIZE", "4")
        patch.setenv("OMPI_COMM_WORLD_LOCAL_RANK", str(local_rank))
        assert devices.current_device() is found[expected]


@pytest.mark.parametrize(
    ("variables", "size", "has_peers", "local_rank"),
    [
        ("SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=3", 4, True, 3),
        ("SLURM_STEP_NUM_TASKS=1 SLURM_LOCALID=0", None, False, 0),
        # A batch script, and an interactive shell.
        ("SLURM_NTASKS=4 SLURM_LOCALID=0", None, False, 0),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=0 SLURM_PTY_PORT=4000", None, False, 0),
        # `mpiexec`, whose daemons are a step of Slurm's.
        ("SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0 PMI_SIZE=16 PMI_RANK=13 MPI_LOCALRANKID=5", 16, True, 5),
        ("SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0 PALS_RANKID=7 PALS_LOCAL_RANKID=3", None, True, 3),
        ("SLURM_STEP_NUM_TASKS=1 SLURM_LOCALID=0 PMIX_RANK=1", None, True, 0),
        ("PMI_SIZE=8 PMI_RANK=6 PMI_LOCAL_RANK=2", 8, True, 2),
        # MS-MPI.
        ("PMI_SIZE=2 PMI_RANK=1", 2, True, 1),
    ],
)
def test_each_launcher_is_understood(monkeypatch, variables, size, has_peers, local_rank):
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
    found = launcher.announced_size(), launcher.may_have_peers(), launcher.local_rank()
    assert found == (size, has_peers, local_rank)


def test_tasks_of_a_plain_srun_do_not_run_as_separate_jobs(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    lonely = SimpleNamespace(COMM_WORLD=SimpleNamespace(Get_size=lambda: 1))
    monkeypatch.setitem(sys.modules, "mpi4py", SimpleNamespace(MPI=lonely))
    with pytest.raises(RuntimeError, match=r"started 4 ranks, but MPI sees 1.*--mpi=pmix"):
        world.__wrapped__()


def test_a_tree_may_be_larger_than_any_one_array(monkeypatch, device, rng):
    limit, ranks = 4096, 3
    peers = SimpleNamespace(size=ranks, agree=lambda *_: None, mpi=SimpleNamespace(SUM=None))
    peers.gather = lambda own: np.stack([own] * ranks)
    peers.communicator = SimpleNamespace(Allreduce=lambda own, total, _: np.multiply(own, ranks, out=total))
    monkeypatch.setattr(_collectives, "world", lambda: peers)
    monkeypatch.setattr(_collectives, "size", lambda: ranks)
    monkeypatch.setattr(_collectives, "BUFFER_BYTES", limit)
    small = device.sibling(replace(device.target, max_allocation_bytes=limit), guard=False)
    leaves = [
        rng.integers(99, size=shape).astype(np.float32) for shape in [(20, 17), (0, 3), (341,), (), (7, 48)]
    ]
    # Summed as float32, this one alone is too large.
    halves = rng.integers(99, size=(2, 999)).astype(np.float16)
    with vktrace.default_device(small):
        means, gathered = distributed.all_mean([*leaves, halves]), distributed.all_gather(leaves * 2)
    for mean, leaf in zip(means, [*leaves, halves], strict=True):
        np.testing.assert_array_equal(np.asarray(mean), leaf, strict=True)
    for stacked, leaf in zip(gathered, leaves * 2, strict=True):
        np.testing.assert_array_equal(np.asarray(stacked), np.stack([leaf] * ranks), strict=True)
    small.close()
