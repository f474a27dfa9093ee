"""`ModelGraph`, the one object that users hold."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeAlias

from vktrace import distributed, tree
from vktrace.calls.array import device_put
from vktrace.core import tracer
from vktrace.core.errors import ArgumentError, GraphError
from vktrace.core.files import FilePath
from vktrace.core.types import ArrayType
from vktrace.layers import Layer
from vktrace.optim._base import is_optimizer
from vktrace.stages import _checkpoint, _diagram, _epochs, _prediction, _surgery
from vktrace.stages._data import FeatureSet, Output, Sampler, require_natural
from vktrace.stages._engine import Batches, Engine
from vktrace.stages._epochs import Progress, Source
from vktrace.stages._inference import infer
from vktrace.stages._nodes import AppliedLoss, MergeNode, ModelNode
from vktrace.stages._programs import Part
from vktrace.stages._routing import blaming
from vktrace.stages._topology import Topology
from vktrace.stages._weights import Weights, by_path, require_fit, strongly_typed
from vktrace.stages._wiring import Link, Node, as_reference, as_references, check_label

Links: TypeAlias = "Link | Iterable[Link] | None"
Views = FeatureSet | Iterable[FeatureSet] | None
Callback = Callable[["ModelGraph", dict[str, float]], Any]


def _check_optimizer(optimizer: Any) -> None:
    if optimizer is not None and not is_optimizer(optimizer):
        kind = type(optimizer)
        raise GraphError(
            f"A graph's optimiser must be vktrace's, not a {kind.__module__}.{kind.__name__}.",
            "give an optimiser of another back end to the node that it trains.",
        )


def _refuse_tracing(action: str) -> None:
    if tracer.is_tracing():
        raise GraphError(
            f"{action} changes the graph's weights, so it cannot run inside `jit`, `grad` or `vmap`.",
            "call it outside. The graph compiles its own steps.",
        )


class ModelGraph:
    """Feature sets, models, merges, losses and samplers, wired by references, in any order.

    With an `optimizer`, one backward pass crosses all nodes; a node's own optimiser then takes the graph's
    place for that node. Without one, each node trains on its own losses, and no gradient crosses a stage.

    >>> data = FeatureSet("data", {"x": np.ones((8, 3))}, {"y": np.ones((8, 1))})
    >>> model = ModelNode("model", layers.Dense(1), data)
    >>> loss = AppliedLoss("error", optim.squared_error, model)
    >>> graph = ModelGraph([data, model, loss], optimizer=optim.sgd(0.1)).build()
    >>> history = graph.fit(Sampler("batches", data, 4), epochs=2, progress=False)
    """

    def __init__(self, nodes: Iterable[Node] = (), *, optimizer: Any = None, seed: int = 0) -> None:
        _check_optimizer(optimizer)
        require_natural("seed", seed, 0)
        self._topology, self._optimizer, self._seed = Topology(nodes), optimizer, int(seed)
        self._engine: Engine | None = None
        self._progress = Progress()

    def __getitem__(self, node: Link) -> Node:
        """The node as it is now. Nodes are immutable, so one from before a change may be out of date."""
        return self._topology[node]

    def __contains__(self, node: Link) -> bool:
        return self._topology.find(node) is not None

    def __iter__(self) -> Iterator[Node]:
        return iter(self._topology.nodes.values())

    def __repr__(self) -> str:
        return f"ModelGraph({', '.join(repr(node.label) for node in self)})"

    def __reduce__(self) -> str:
        raise ArgumentError(
            "A ModelGraph cannot be copied or pickled, because it holds compiled steps.",
            "use `save` and `load`, or keep a model's `weights()` for `set_weights`.",
        )

    @property
    def history(self) -> list[dict[str, float]]:
        """One record for each epoch of every `fit` so far."""
        return self._progress.history

    @property
    def steps(self) -> int:
        """The number of training steps taken."""
        return 0 if self._engine is None else self._engine.steps

    def build(self, *, reset: bool = False) -> Self:
        """Check the graph and infer all shapes, then make parameters, then optimiser states.

        A second call keeps them, unless `reset` starts over. That spares frozen models and those of other
        back ends, with a warning if this graph has trained them. An imported model gets its own weights.
        """
        if self._engine is None or reset:
            _epochs.check_samplers(self._topology)
            engine = Engine(
                self._topology, infer(self._topology, self._optimizer), self._optimizer, self._seed
            )
            if self._engine is not None:
                engine.spare(self._engine)
            engine.fill()
            self._engine, self._progress = engine, Progress()
        return self

    def output_type(self, node: Link) -> Any:
        """The shape and dtype of a model's or a merge's output for one sample. It makes no weights."""
        found = self[node]
        if not isinstance(found, ModelNode | MergeNode):
            raise GraphError(f"{found} is neither a model nor a merge.")
        output = infer(self._topology, self._optimizer).outputs[found.id]
        return tree.map(lambda x: ArrayType(x.shape[1:], x.dtype), output)

    def weights(self, node: Link) -> tuple[Any, Any]:
        """A model's `(params, state)`, as its layer's `apply` takes them."""
        # New containers, so that editing them does not edit the graph.
        params, state = tree.map(lambda leaf: leaf, self._built().weights[self._native(node).id][:2])
        return params, state

    def set_weights(self, node: Link, params: Any, state: Any = None) -> None:
        """Give a model other parameters and, unless `state` is None, another state."""
        _refuse_tracing("set_weights")
        found, engine = self._native(node), self._built()
        old = engine.weights[found.id]
        given = (params, old.state if state is None else state)
        with blaming(found):
            require_fit(by_path(old[:2]), by_path(given))
        leaves = strongly_typed(device_put(tree.leaves(given)))
        params, state = tree.unflatten(tree.structure(old[:2]), leaves)
        engine.weights[found.id] = Weights(params, state, old.stream)
        engine.trained.discard(found.id)

    # Running and training

    def batches(self, sampler: Link, epoch: int = 0, *, data: Views = None) -> Iterator[Batches]:
        """The batches of one epoch: each a `Batch`, or a dict of them if there are several feature sets."""
        source = Source(self._topology, sampler, data)
        batches = map(source.batch, source.draw(epoch))
        return (batch if len(batch) > 1 else next(iter(batch.values())) for batch in batches)

    def forward(self, batch: Batches, active_nodes: Links = None) -> dict[str, Output]:
        """Run these nodes and their ancestors in evaluation mode, and return each one's output by label.

        By default, that is every model and merge.
        """
        ends: list[Node]
        if active_nodes is None:
            ends = [node for node in self if isinstance(node, ModelNode | MergeNode)]
        else:
            ends = [self[each] for each in as_references(active_nodes)]
        if samplers := [node for node in ends if isinstance(node, Sampler)]:
            raise GraphError(f"{samplers[0]} has no output.", "use `graph.batches(sampler)`.")
        return self._built().forward(self._built().part(ends, training=False), batch)

    def predict(self, node: Link, rows: Any = None, *, batch_size: int = 256, data: Views = None) -> Any:
        """A model's or a merge's outputs in evaluation mode, in the order of the rows, as NumPy arrays.

        `rows` is a split's name, None for all rows, or new rows: a frame, a dict of columns, a `Batch`, or
        a dict of batches by feature set. `data` stands in for the graph's feature sets, as in `fit`.
        """
        require_natural("batch_size", batch_size, 1)
        if not isinstance(found := self[node], ModelNode | MergeNode):
            raise GraphError(f"{found} is neither a model nor a merge.")
        return _prediction.predict(self._built(), as_reference(node).to(found), rows, batch_size, data)

    def train_step(self, batch: Batches, losses: Links = None) -> dict[str, Any]:
        """One update, on all losses or on these. Returns each by label, and their weighted "total".

        The values are arrays, so the call does not wait for the device. Nothing goes between MPI ranks.
        """
        return dict(self._built().train(self._training_part(losses), batch))

    def eval_step(self, batch: Batches, losses: Links = None) -> dict[str, Any]:
        """The losses in evaluation mode. Nothing changes."""
        return dict(self._built().evaluate(self._evaluation_part(losses), batch))

    def evaluate(self, sampler: Link, losses: Links = None, *, data: Views = None) -> dict[str, float]:
        """The mean of each loss over an epoch of `sampler`. Under MPI, all ranks share the work."""
        source = Source(self._topology, sampler, data)
        return _epochs.evaluate(self._built(), self._evaluation_part(losses), source)

    def fit(
        self,
        sampler: Link,
        epochs: int = 1,
        *,
        validation: Link | None = None,
        losses: Links = None,
        data: Views = None,
        callbacks: Iterable[Callback] = (),
        progress: bool = True,
    ) -> list[dict[str, float]]:
        """Train for this many more epochs, and return their records. Under MPI, all ranks train together.

        A record has "epoch", each loss's mean and, with a `validation` sampler, each again as "val_...".
        After each epoch, every `callback(graph, record)` runs; one that returns True ends the training.
        `data` stands in for the graph's feature sets: a fold, for example.
        """
        require_natural("epochs", epochs, 0)
        first = len(self.history)
        callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        if not all(map(callable, callbacks)):
            raise ArgumentError(
                f"A callback is a function of the graph and a record, but got {callbacks!r:.60}."
            )
        data = data if data is None or isinstance(data, FeatureSet) else list(data)
        losses = None if losses is None else as_references(losses)
        source = Source(self._topology, sampler, data)
        if validation is not None:
            Source(self._topology, validation, data).draw(0)
        length = len(source.draw(first, distributed.size()))
        # Importing tqdm takes longer than all the rest of this package.
        with importlib.import_module("tqdm.auto").tqdm(
            total=epochs * length, unit="step", disable=not progress or distributed.rank() > 0
        ) as bar:
            prepared = None
            for epoch in range(first + 1, first + epochs + 1):
                bar.set_description(f"Epoch {epoch}/{first + epochs}", refresh=False)
                # A callback may have frozen nodes or rewired the graph.
                engine, part = self._built(), self._training_part(losses)
                source = Source(self._topology, sampler, data)
                if validation is not None:
                    _epochs.check_validation_names(part)
                if engine is not prepared:
                    _epochs.synchronise(engine, part)
                    engine = _epochs.fit_whole_split_models(engine, part, source, again=False)
                    self._engine = prepared = engine
                    part = engine.part(part.ends, training=True)
                record = {"epoch": epoch, **_epochs.train_epoch(engine, part, source, self._progress, bar)}
                self.history.append(record)
                self._engine = _epochs.fit_whole_split_models(engine, part, source, again=True)
                if validation is not None:
                    scores = self.evaluate(validation, losses, data=data)
                    record.update({f"val_{name}": value for name, value in scores.items()})
                bar.set_postfix({name: value for name, value in record.items() if name.endswith("total")})
                # Every callback runs, even after one has asked to stop.
                wishes = [bool(callback(self, record)) for callback in callbacks]
                if _epochs.any_rank(any(wishes)):
                    break
        return self.history[first:]

    def set_optimizer(self, optimizer: Any) -> None:
        """Go on with another graph optimiser, from a fresh state, or with None stage by stage."""
        _check_optimizer(optimizer)
        self._rebuild(self._topology, optimizer, restart=True)

    def freeze(self, *nodes: Link) -> None:
        """Keep these models' weights and statistics as they are; with no argument, those of all models.

        A frozen model runs in evaluation mode, and gradients pass through it.
        """
        self._set_frozen(nodes, True)

    def unfreeze(self, *nodes: Link) -> None:
        """Let these models, or all, learn again. Their optimiser state is as they left it."""
        self._set_frozen(nodes, False)

    # Surgery. On a built graph, each method checks everything again, and changes nothing if that fails.
    # `reinitialize` names the models that are to get new weights, as one must if its input changes width.

    def add_node(self, node: Node) -> None:
        """Add a node that names its own inputs."""
        self._adopt(Topology([*self, node]))

    def remove_node(self, node: Link, *, reinitialize: Links = None) -> None:
        """Remove a node. Its consumers get its inputs in its place."""
        self._adopt(_surgery.remove(self._topology, node), reinitialize)

    def replace_node(self, old: Link, new: Node, *, reinitialize: Links = None) -> None:
        """Give `new` the consumers of `old`, and its inputs too unless `new` names its own."""
        self._adopt(_surgery.swap(self._topology, old, new), reinitialize)

    def insert_node_between(
        self, new: Node, upstream: Link, downstream: Link, *, reinitialize: Links = None
    ) -> None:
        """Put `new` on the edge between two nodes. Inputs that `new` names itself come after that one."""
        self._adopt(_surgery.insert_between(self._topology, new, upstream, downstream), reinitialize)

    def insert_node_before(self, new: Node, node: Link, *, reinitialize: Links = None) -> None:
        """Put `new` between a node and its one input."""
        self._adopt(_surgery.insert_before(self._topology, new, node), reinitialize)

    def insert_node_after(self, new: Node, node: Link, *, reinitialize: Links = None) -> None:
        """Put `new` between a node and all of its consumers."""
        self._adopt(_surgery.insert_after(self._topology, new, node), reinitialize)

    def rename(self, node: Link, label: str) -> None:
        """Change a node's label. The references to it, its weights and its random numbers stay."""
        self._adopt(self._topology.replaced(self[node]._changed(label=check_label(label))))

    # Files and pictures

    def save(self, folder: FilePath) -> None:
        """Write the structure, weights, optimiser states and progress, but not the data, atomically.

        Under MPI, only rank 0 writes.
        """
        engine = self._built()
        if distributed.rank() == 0:
            _checkpoint.save(Path(folder), engine, self._progress)

    @classmethod
    def load(
        cls, folder: FilePath, supply: Mapping[str, Any] | None = None, *, optimizer: Any = None
    ) -> Self:
        """The graph that `save` wrote, built and ready to continue.

        `supply` hands in, by label, the feature sets and whatever JSON could not describe: a model, a loss
        function or a whole node. A feature set that is left out has its columns, but no rows.
        """
        _check_optimizer(optimizer)
        engine, progress = _checkpoint.load(Path(folder), supply or {}, optimizer)
        graph = cls(optimizer=engine.optimizer, seed=engine.seed)
        graph._topology, graph._engine, graph._progress = engine.topology, engine, progress
        return graph

    def visualize(
        self,
        *,
        columns: bool = False,
        shapes: bool = False,
        splits: bool = False,
        overlaps: bool = False,
        edges: str = "static",
    ) -> _diagram.Diagram:
        """The graph as Mermaid. The flags add to the feature sets' boxes.

        `edges` is "static", or the speed of their animation: "slow", "medium" or "fast".
        """
        details = {"columns": columns, "shapes": shapes, "splits": splits, "overlaps": overlaps}
        return _diagram.draw(self._topology, infer(self._topology, self._optimizer), edges, details)

    def _built(self) -> Engine:
        self.build()
        assert self._engine is not None
        return self._engine

    def _fork(self) -> ModelGraph:
        """A graph that goes on from this state, with a history of its own. Foreign models stay shared."""
        made = object.__new__(type(self))
        vars(made).update(vars(self), _engine=self._built().fork(), _progress=Progress())
        return made

    def _native(self, node: Link) -> ModelNode:
        found = self._topology.require(node, ModelNode)
        if not isinstance(found.model, Layer):
            raise ArgumentError(f"{found} runs on {found.model.backend}, and holds its own weights.")
        return found

    def _losses(self, chosen: Links) -> list[Node]:
        if chosen is None:
            return list(self._topology.of_type(AppliedLoss))
        return [self._topology.require(each, AppliedLoss) for each in as_references(chosen)]

    def _evaluation_part(self, losses: Links) -> Part:
        if not (ends := self._losses(losses)):
            raise GraphError("There is no loss to evaluate.", "add an AppliedLoss, or use `forward`.")
        return self._built().part(ends, training=False)

    def _training_part(self, losses: Links) -> Part:
        _refuse_tracing("Training")
        engine, ends = self._built(), self._losses(losses)
        if losses is None:
            # An estimator learns without a loss.
            models = self._topology.of_type(ModelNode)
            ends += [node for node in models if not isinstance(node.model, Layer) and not node.frozen]
        part = engine.part(ends, training=True)
        engine.check_trainable(part, complete=losses is None)
        return part

    def _set_frozen(self, nodes: Iterable[Link], frozen: bool) -> None:
        chosen = [self._topology.require(each, ModelNode) for each in nodes]
        models = chosen or [node for node in self if isinstance(node, ModelNode)]
        self._adopt(self._topology.replaced(*(node._changed(frozen=frozen) for node in models)))

    def _adopt(self, topology: Topology, reinitialize: Links = None) -> None:
        fresh = {topology.require(each, ModelNode).id for each in as_references(reinitialize)}
        self._rebuild(topology, self._optimizer, fresh)

    def _rebuild(
        self, topology: Topology, optimizer: Any, fresh: Collection[str] = (), *, restart: bool = False
    ) -> None:
        if self._engine is not None:
            engine = Engine(topology, infer(topology, optimizer), optimizer, self._seed)
            engine.inherit(self._engine, fresh, restart)
            engine.fill()
            self._engine = engine
        self._topology, self._optimizer = topology, optimizer
