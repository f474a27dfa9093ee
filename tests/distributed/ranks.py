"""What each rank does in the tests that start real ones: ranks.py SCENARIO FOLDER."""

import sys
from pathlib import Path

import numpy as np

import vktrace
import vktrace.numpy as jnp
from tests.stages.graphs import fusion_nodes, table
from vktrace import distributed, optim
from vktrace.distributed import _collectives
from vktrace.distributed._world import world
from vktrace.stages import ModelGraph, Sampler


class Counting:
    """A communicator that counts its reductions."""

    def __init__(self, real):
        self.real, self.reductions = real, 0

    def __getattr__(self, name):
        self.reductions += name == "Allreduce"
        return getattr(self.real, name)


def collectives(folder):
    rank = distributed.rank()
    assert (distributed.size(), distributed.local_rank()) == (2, rank)

    def tree(n):
        half = np.full(3, 0.5 + n, jnp.bfloat16)
        return {"w": np.arange(6.0).reshape(2, 3) + n, "half": half, "rest": [np.uint8(200 + n), bool(n)]}

    def lists(x):
        return vktrace.tree.map(lambda leaf: np.asarray(leaf).tolist(), x)

    def of_both(fold):
        return lists(vktrace.tree.map(lambda *xs: fold(np.array(xs, np.float64)), tree(0), tree(1)))

    for _collectives.MESSAGE_BYTES, _collectives.BUFFER_BYTES in (8, 1 << 28), (8, 16), (1 << 28, 1 << 28):
        own = vktrace.device_put(tree(rank))
        assert lists(distributed.all_sum(own)) == of_both(lambda xs: xs.sum(0))
        assert lists(distributed.all_mean(own)) == of_both(lambda xs: xs.mean(0))
        assert lists(distributed.all_gather(own)) == of_both(lambda xs: xs)
        assert lists(distributed.broadcast(own, root=1)) == lists(tree(1))
    assert distributed.all_mean(own)["half"].dtype == jnp.bfloat16
    assert distributed.shard(np.arange(5)).tolist() == [rank, rank + 2]
    assert len(distributed.shard(np.arange(5), drop_remainder=False)) == 3 - rank

    counting = world().communicator = Counting(world().communicator)
    distributed.all_mean([np.ones(n + 1) for n in range(40)])
    assert counting.reductions == 1

    messages = []
    for disagree in (
        lambda: distributed.all_sum({"w": np.ones(2 + rank)}),
        lambda: distributed.all_sum({"ab"[rank]: 1.0}),
        lambda: distributed.all_sum([1.0] * (1 + rank)),
        lambda: (distributed.all_sum, distributed.all_mean)[rank](1.0),
        lambda: graph(0).fit(Sampler("s", "data", 4, seed=rank), progress=False),
    ):
        try:
            disagree()
        except vktrace.VktraceError as error:
            messages.append(str(error))
    (folder / f"messages-{rank}").write_text("\n".join(messages))


def jax_trees(folder):
    import jax

    rank, device = distributed.rank(), jax.devices("vulkan")[0]
    own = jax.device_put({"w": np.arange(6.0) + rank, "half": np.float16(rank)}, device)
    mean = distributed.all_mean(own)
    assert mean["w"].device == device and mean["w"].tolist() == (np.arange(6) + 0.5).tolist()
    assert mean["half"].dtype == np.float16 and mean["half"] == 0.5
    keys = [jax.random.key(rank), jax.random.split(jax.random.key(rank, impl="rbg"), 3)]
    first, second = distributed.broadcast(keys, root=1)
    assert first == jax.random.key(1) and (second == jax.random.split(jax.random.key(1, impl="rbg"), 3)).all()
    assert jax.random.key_data(distributed.all_gather(keys[0])).tolist() == [[0, 0], [0, 1]]
    try:
        distributed.all_sum({"w": jax.numpy.ones(2 + rank)})
    except vktrace.VktraceError as error:
        (folder / f"message-{rank}").write_text(str(error))


def graph(seed):
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adam(0.05))
    return ModelGraph(fusion_nodes(table(17)), optimizer=optimizer, seed=seed)


def fit(folder):
    """Of 17 rows in batches of 8, the last leaves the second rank none."""
    rank = distributed.rank()
    model = graph(seed=rank)
    sampler = Sampler("s", "data", 8 // distributed.size())
    stop = [lambda _, record: rank == distributed.size() - 1 and record["epoch"] == 3]
    model.fit(sampler, 5, validation=sampler, callbacks=stop)
    model.save(folder / f"checkpoint-{rank}")
    leaves = vktrace.tree.leaves([[model.weights(name) for name in ("left", "right", "head")], model.history])
    np.save(folder / f"numbers-{rank}.npy", np.concatenate([np.ravel(leaf) for leaf in leaves]))


def raises(folder):
    if distributed.rank() == 1:
        raise ValueError("the second rank's data is bad")
    distributed.all_sum(1.0)


def raises_before_joining(folder):
    if distributed.local_rank() == 1:
        raise ValueError("no data on this host")
    distributed.all_sum(1.0)


def leaves_early(folder):
    if distributed.rank() == 0:
        distributed.all_sum(1.0)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
