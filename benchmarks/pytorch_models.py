"""Times models of `transformers` in float16 through `vktrace.torch`, beside PyTorch on CUDA.

python benchmarks/pytorch_models.py
python benchmarks/pytorch_models.py --small --peer cpu bert

Weights are random. All rows compile side by side, each in a process of its own, and are then timed one at a
time. Outputs are checked against eager PyTorch in float32.
"""

import argparse
import importlib
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from measuring import Backend, Figures, Job, median_seconds
from workers import Worker, WorkerError, stop

WAYS = ("vktrace", "eager", "compiled")
# The root mean square of the error, relative to that of the output.
TOLERANCE = 1e-2
SAMPLE_SIZE, TIMING_SECONDS = 20_000, 15


class Row(NamedTuple):
    title: str
    model: str
    # Besides these, the library's defaults hold, which are the published sizes.
    settings: dict[str, Any]
    small_settings: dict[str, Any]
    shape: tuple[int, ...]


_LAYER = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 64}
ROWS = {
    "bert": Row("BERT-base, 8 x 256 padded tokens", "BertModel", {}, _LAYER, (8, 256)),
    "gpt2": Row(
        "GPT-2, logits of 1,024 tokens",
        "GPT2LMHeadModel",
        {"use_cache": False},
        {"n_layer": 1, "n_embd": 64, "n_head": 2},
        (1, 1024),
    ),
    "vit": Row(
        "ViT-B/16, 8 images", "ViTForImageClassification", {"num_labels": 1000}, _LAYER, (8, 3, 224, 224)
    ),
    "resnet": Row(
        "ResNet-50, 16 images",
        "ResNetForImageClassification",
        {"num_labels": 1000},
        {"depths": [1, 1], "hidden_sizes": [16, 32], "embedding_size": 8},
        (16, 3, 224, 224),
    ),
}


def build(name: str, small: bool, batches: int = 1) -> tuple[Any, dict[str, Any]]:
    """The module in float16 and its inputs, which are the same in every process."""
    # It would take this checkout's `kernels` folder for an optional package of that name.
    sys.modules.setdefault("kernels", None)
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    torch.manual_seed(0)
    row = ROWS[name]
    cls = getattr(transformers, row.model)
    module = cls(cls.config_class(**row.settings, **(row.small_settings if small else {}))).eval()
    for part in module.modules():
        if isinstance(part, torch.nn.BatchNorm2d):
            part.running_var.uniform_(1, 2)  # Otherwise activations grow with every block.
    batch, *rest = row.shape
    batch = min(batch, 2) if small else batch * batches
    if len(rest) > 1:
        return module.half(), {"pixel_values": torch.randn(batch, *rest).half()}
    length = 48 if small else rest[0]
    inputs = {"input_ids": torch.randint(module.config.vocab_size, (batch, length))}
    if name == "bert":
        lengths = torch.linspace(length, length * 3 // 4, batch).long()
        inputs["attention_mask"] = (torch.arange(length) < lengths[:, None]).long()
    return module.half(), inputs


def _sample(result: Any) -> np.ndarray:
    first = next(iter(result.values()))
    flat = np.asarray(first.cpu() if hasattr(first, "cpu") else first).ravel()
    return flat[np.random.default_rng(0).integers(flat.size, size=SAMPLE_SIZE)].astype(np.float64)


class Bench:
    """One row under one way, in a worker's process."""

    def __init__(self, backend: Backend, small: bool) -> None:
        os.environ.update(backend.environment)
        self.small, self.peer = small, os.environ["PEER_DEVICE"]
        self.torch = importlib.import_module("torch")
        self.torch.set_grad_enabled(False)

    def first_call(self, job: Job) -> Figures:
        module, inputs = build(job.row, self.small, int(os.environ["BATCHES"]))
        start = time.perf_counter()
        prepare = self._ours if job.configuration == "vktrace" else self._theirs
        figures = prepare(job, module, inputs)
        return {"sample": _sample(self.call()), "first_call_s": time.perf_counter() - start, **figures}

    def _ours(self, job: Job, module: Any, inputs: dict[str, Any]) -> Figures:
        self.library = vktrace = importlib.import_module("vktrace")
        model = vktrace.torch.load(module, (), inputs)
        arrays = vktrace.device_put({name: x.numpy() for name, x in inputs.items()})
        self.call = lambda: model(**arrays)
        self.function, self.arguments = model.specialize(**arrays)
        return {"device": vktrace.tree.leaves(arrays)[0].device.name}

    def _theirs(self, job: Job, module: Any, inputs: dict[str, Any]) -> Figures:
        torch, is_cuda = self.torch, self.peer == "cuda"
        self.library = SimpleNamespace(block_until_ready=lambda _: is_cuda and torch.cuda.synchronize())
        figures = {"device": torch.cuda.get_device_name() if is_cuda else "the CPU"}
        module, inputs = module.to(self.peer), {name: x.to(self.peer) for name, x in inputs.items()}
        if job.configuration == "eager":
            wide = {name: x.float() if x.is_floating_point() else x for name, x in inputs.items()}
            figures["reference"] = _sample(module.float()(**wide))
            module.half()
        if job.row == "resnet":  # What PyTorch recommends for convolutions.
            torch.backends.cudnn.benchmark = True
            module = module.to(memory_format=torch.channels_last)
            inputs = {name: x.contiguous(memory_format=torch.channels_last) for name, x in inputs.items()}
        if job.configuration == "compiled":
            module = torch.compile(module, mode="reduce-overhead")
        self.call = lambda: module(**inputs)
        for _ in range(3):  # CUDA graphs are recorded after a call that warms up.
            self.call()
        return figures

    def steady_calls(self, job: Job) -> float:
        return 1e3 * median_seconds(self.library, self.call, brief=self.small)

    def profile(self, job: Job) -> str:
        return str(self.library.profile(self.function, *self.arguments))


def _say(text: str) -> None:
    print(text, flush=True)


def _ask(worker: Worker, method: str, job: Job) -> Any:
    try:
        return worker.ask(method, job)
    except WorkerError as error:
        _say(f"{job.row} {job.configuration}: FAILED, {str(error)[:500]}")
        return None


def _first_call(worker: Worker, job: Job) -> Figures | None:
    if figures := _ask(worker, "first_call", job):
        _say(
            f"{job.row} {job.configuration}: ready on {figures['device']} in {figures['first_call_s']:.0f} s"
        )
    return figures


def _checked_time(worker: Worker, job: Job, ready: dict[Job, Any]) -> float | None:
    """Milliseconds for a call, unless the row fails or its output is not known to be right."""
    worker.timeout = TIMING_SECONDS
    if not ready[job] or (milliseconds := _ask(worker, "steady_calls", job)) is None:
        return None
    line = f"{job.row} {job.configuration}: {milliseconds:.3f} ms"
    if not (eager := ready[Job(job.row, "eager")]):
        _say(f"{line}, UNCHECKED")
        return None
    error = np.linalg.norm(ready[job]["sample"] - eager["reference"]) / np.linalg.norm(eager["reference"])
    _say(f"{line}, error {error:.1e}{'' if error <= TOLERANCE else ', WRONG'}")
    return milliseconds if error <= TOLERANCE else None


def _summarise(names: list[str], times: dict[Job, float | None]) -> None:
    _say("\n| Model | vktrace, ms | Eager, ms | Compiled with CUDA graphs, ms |\n|---|---|---|---|")
    for name in names:
        cells = (f"{ms:.2f}" if (ms := times.get(Job(name, way))) else "-" for way in WAYS)
        _say(f"| {ROWS[name].title} | {' | '.join(cells)} |")
    for way in WAYS[1:]:
        pairs = [(times.get(Job(name, way)), times.get(Job(name, "vktrace"))) for name in names]
        if ratios := [theirs / ours for theirs, ours in pairs if theirs and ours]:
            mean = statistics.geometric_mean(ratios)
            _say(f"{mean:.2f} times the speed of {way} PyTorch: the geometric mean of {len(ratios)} models")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=list(ROWS), help=f"some of {', '.join(ROWS)}")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the command")
    parser.add_argument("--batches", type=int, default=1, help="multiply each batch's size by this")
    parser.add_argument("--peer", default="cuda", choices=["cuda", "cpu"], help="where PyTorch runs")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--deadline", type=float, default=100, help="seconds for a row to get ready")
    parser.add_argument("--profile", action="store_true", help="end with the times of vktrace's kernels")
    options = parser.parse_args()
    if unknown := [name for name in options.models if name not in ROWS]:
        parser.error(f"there is no model {unknown[0]!r}")
    ways = WAYS[:2] if options.no_compile else WAYS
    # Ours and eager PyTorch's come first, so that nothing that `torch.compile` does can lose them.
    jobs = [Job(name, way) for way in ways for name in options.models]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        environment = {
            "PEER_DEVICE": options.peer,
            "BATCHES": str(options.batches),
            "HF_HUB_OFFLINE": "1",
            "USE_HUB_KERNELS": "0",
            "OMP_NUM_THREADS": "1",
            "TORCHINDUCTOR_COMPILE_THREADS": "2",
            "TORCHINDUCTOR_CACHE_DIR": cache,
        }
        backend = Backend("torch", tuple(environment.items()))
        workers = {job: Worker(backend, options.small, cache, options.deadline, Bench) for job in jobs}
        with ThreadPoolExecutor(len(jobs)) as threads:
            ready = dict(zip(jobs, threads.map(_first_call, workers.values(), jobs), strict=True))
        times = {job: _checked_time(workers[job], job, ready) for job in jobs}
        _summarise(options.models, times)
        for job in jobs:
            if options.profile and job.configuration == "vktrace" and ready[job]:
                _say(f"\n{job.row}\n{_ask(workers[job], 'profile', job)}")
        stop(list(workers.values()))
    return int(None in times.values())


if __name__ == "__main__":
    sys.exit(main())
