"""Picks the tile of each matrix product by timing the candidates within the user's own program."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm import tqdm

from vktrace.compiler.device_model import Tile
from vktrace.compiler.pipeline import compile_graph
from vktrace.compiler.program import Program
from vktrace.compiler.target import Target
from vktrace.compiler.templates.matmul import tiles
from vktrace.compiler.templates.matmul.problem import Problem
from vktrace.core.graph import Graph
from vktrace.runtime.device import Buffer, Executable
from vktrace.runtime.vulkan.disk_cache import DiskCache

_FORMAT = "tuning 2"
MAX_CANDIDATES = 8
# Tiles differ only in their rounding, so a larger difference means a fault of the driver's.
MAX_DIFFERENCE = 2e-2


class Tuner:
    def __init__(
        self, target: Target, load: Callable[[Program], Executable], cache: DiskCache, driver: str
    ) -> None:
        self._target, self._load, self._cache, self._driver = target, load, cache, driver

    def tune(self, graph: Graph, arguments: Sequence[Buffer | np.ndarray]) -> Target:
        """The target, with the best tile for each product in `graph`."""
        program = compile_graph(graph, self._target)
        # A choice holds for these very kernels, fused work and all.
        key = (_FORMAT, self._driver, *program.kernels)
        defaults = dict(dispatch.choice for dispatch in program.dispatches if dispatch.choice)
        candidates = {problem: self._candidates(problem, tile) for problem, tile in defaults.items()}
        if (saved := self._cache.get(*key)) is None:
            best = self._measure(graph, arguments, candidates)
            in_registers = self._registers_beat_scaling(graph, arguments, best)
            saved = json.dumps([[best[problem] for problem in candidates], in_registers]).encode()
            self._cache.put(saved, *key)
        fields, in_registers = json.loads(saved)
        chosen = zip(candidates, (Tile(*each) for each in fields), strict=True)
        return self._with({p: tile for p, tile in chosen if tile in candidates[p]}, in_registers)

    def _with(self, chosen: dict[Problem, Tile], in_registers: bool = False) -> Target:
        preferred = "registers" if in_registers else self._target.preferred_matmul
        return replace(self._target, tuned=tuple(chosen.items()), preferred_matmul=preferred)

    def _registers_beat_scaling(
        self, graph: Graph, arguments: Sequence[Buffer | np.ndarray], best: dict[Problem, Tile]
    ) -> bool:
        """A scaled product brings other kernels with it, so only whole programs compare."""
        if not any(tile.template == "matmul_scaled" for tile in best.values()):
            return False
        scaled, plain = (self._load(compile_graph(graph, self._with(best, each))) for each in (False, True))
        scaled_time, plain_time = (sum(time for _, time in x.profile(arguments, 5)) for x in (scaled, plain))
        return plain_time < scaled_time and all(
            map(_agree, _results(plain, graph, arguments), _results(scaled, graph, arguments))
        )

    def _candidates(self, problem: Problem, default: Tile) -> list[Tile]:
        ranked = list(dict.fromkeys([default, *tiles.rivals(problem, default, self._target)]))
        # Advertised matrices may be slower than registers, whatever the model says.
        registers = [tile for tile in ranked if tile.template == "matmul_registers"][:1]
        others = [tile for tile in ranked if tile not in registers][: MAX_CANDIDATES - len(registers)]
        return [tile for tile in ranked if tile in registers or tile in others]

    def _measure(
        self, graph: Graph, arguments: Sequence[Buffer | np.ndarray], candidates: dict[Problem, list[Tile]]
    ) -> dict[Problem, Tile]:
        """Each round tries the next candidate of every product. The first round runs the defaults."""
        times: dict[Problem, dict[Tile, float]] = {problem: {} for problem in candidates}
        expected = None
        for rank in tqdm(range(max(map(len, candidates.values()), default=0)), desc="Tuning", leave=False):
            tried = {problem: options[min(rank, len(options) - 1)] for problem, options in candidates.items()}
            executable = self._load(compile_graph(graph, self._with(tried)))
            results = _results(executable, graph, arguments)
            expected = expected or results
            if not all(map(_agree, results, expected)):
                continue
            spent = dict.fromkeys(tried, 0.0)
            for dispatch, seconds in executable.profile(arguments, repeats=5):
                if dispatch.choice:
                    spent[dispatch.choice[0]] += seconds
            for problem, tile in tried.items():
                times[problem].setdefault(tile, spent[problem])
        return {problem: min(found, key=found.__getitem__) for problem, found in times.items()}


def _results(
    executable: Executable, graph: Graph, arguments: Sequence[Buffer | np.ndarray]
) -> list[np.ndarray]:
    outputs = zip(executable(arguments), graph.output_types, strict=True)
    return [buffer.read(type.shape, type.dtype) for buffer, type in outputs]


def _agree(got: Any, expected: Any) -> bool:
    wide = np.result_type(got, np.float32)
    got, expected = got.astype(wide), expected.astype(wide)
    finite = np.isfinite(expected)
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        return False
    return bool(
        np.linalg.norm(got[finite] - expected[finite]) <= MAX_DIFFERENCE * np.linalg.norm(expected[finite])
    )
