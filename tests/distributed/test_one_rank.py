"""The same calls without MPI, and what a launcher's environment decides."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import vktrace
from vktrace import distributed
from vktrace.distributed._world import world
from vktrace.runtime import devices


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
