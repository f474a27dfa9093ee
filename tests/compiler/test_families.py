"""Every family's model, forced onto the device that is here, as far as its limits allow."""

import contextlib
import functools
from dataclasses import replace

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.emulated_matrices import with_matrices
from vktrace import lax, nn
from vktrace.cli.check_programs import programs
from vktrace.compiler.device_model import Speed, Tile
from vktrace.compiler.families import FAMILIES
from vktrace.compiler.pipeline import compile_graph
from vktrace.compiler.target import MatrixShape, Target
from vktrace.compiler.template import bytes_of
from vktrace.compiler.templates.matmul import khr, registers
from vktrace.compiler.templates.matmul.problem import Problem
from vktrace.compiler.templates.matmul.tiles import ranked
from vktrace.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from vktrace.testing import assert_matches_numpy

# The rest of the suite runs the other two.
OTHERS = {name: model for name, model in FAMILIES.items() if name not in ("nvidia", "cpu")}
TILES = {tile: model for model in OTHERS.values() for tile in model.tiles}


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def attend(q, k):
    """The offset keeps results away from zero, where their relative error means nothing."""
    return nn.dot_product_attention(q, k, k + 4)


def attention_slopes(q, k):
    slopes = vktrace.grad(lambda q, k: attend(q, k).astype(np.float32).sum(), (0, 1))(q, k)
    return [attend(q, k), *(4 + slope / 16 for slope in slopes)]


def recurrence(w, h, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w / 16 + x), None), h, xs)[0] + 2


# Those of `info --check` reach every template. The others are large enough to meet each family's bounds.
PROGRAMS = programs() | {
    "long rows": (nn.softmax, [normal(3, 9000)]),
    "decoding": (attend, [normal(1, 3, 2, 64, dtype=FLOAT16), normal(1, 700, 2, 64, dtype=FLOAT16)]),
    "attention in halves": (attention_slopes, [normal(1, n, 1, 32, dtype=FLOAT16) for n in (150, 170)]),
    "a loop with weights": (recurrence, [normal(96, 96), normal(4, 96), normal(9, 4, 96)]),
    "a long transform": (lambda x: jnp.fft.fft(x) + 500, [normal(2, 4096)]),
}


def forced(device, family):
    """It has the family's own number of cores, and none of the kernels that only NVIDIA's driver takes."""
    own = device.sibling(family=family, matmul="", calibration="off").capabilities.target
    return replace(own, cores=own.model.assumed_cores, workgroup_matrices=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_family_computes_what_numpy_does(device, name):
    function, arguments = PROGRAMS[name]
    graph, targets = vktrace.make_graph(function)(*arguments), [forced(device, family) for family in OTHERS]
    # Families that agree on a program need run it only once.
    distinct = {compile_graph(graph, target).steps: target for target in targets}
    for target in distinct.values():
        with contextlib.closing(device.sibling(target)) as sibling:
            assert_matches_numpy(function, *arguments, device=sibling)


@pytest.mark.slow
@pytest.mark.parametrize("tile", TILES, ids=lambda tile: f"{tile.template}-{tile}")
def test_each_tile_multiplies_exactly_or_exceeds_the_device(device, tile, monkeypatch):
    # These two bounds are for speed alone, and would leave narrow subgroups only the small tiles.
    monkeypatch.setattr(khr, "MAX_MULTIPLICATIONS_PER_LANE", 64)
    model = replace(TILES[tile], tiles={tile: Speed(1, 1)}, most_totals=256, most_thin_flops=0)
    is_matrices = tile.template == "matmul_khr"
    dtype, m, n, k = FLOAT16 if is_matrices else FLOAT32, tile.m + 24, tile.n + 40, 2 * tile.k + 8
    a, b = (np.round(normal(*shape)).astype(dtype) for shape in ((m, k), (k, n)))
    with with_matrices(device, model=model, workgroup_matrices=False, preferred_matmul=None) as sibling:
        problem, target = Problem(1, m, n, k, dtype, "highest"), sibling.target
        if tile not in ranked(problem, target):
            shared = (khr.KHR if is_matrices else registers.REGISTERS).shared(problem, tile, target)
            invocations = tile.parts * (target.subgroup_size if is_matrices else 1)
            assert bytes_of(shared) > target.shared_bytes or invocations > target.max_invocations
            return
        multiply = vktrace.jit(lambda a, b: a @ b + 1, device=sibling)
        assert [dispatch.choice[1] for dispatch in multiply.lower(a, b).dispatches] == [tile]
        np.testing.assert_array_equal(multiply(a, b), a.astype(np.float64) @ b + 1)


@pytest.mark.parametrize("spelling", ["mk,kn", "km,nk"])
def test_a_tile_whose_sides_do_not_divide_its_invocations(device, spelling, monkeypatch):
    monkeypatch.setattr(khr, "MAX_MULTIPLICATIONS_PER_LANE", 64)
    tile, lengths = Tile("matmul_khr", 48, 48, 16, 48, 48), {"m": 104, "n": 152, "k": 40}
    model = replace(device.target.model, tiles={tile: Speed(1, 1)}, most_totals=512, most_thin_flops=0)
    a, b, residual = (
        np.round(normal(*map(lengths.get, axes))).astype(FLOAT16) for axes in [*spelling.split(","), "mn"]
    )
    full, changes = device.sibling(minimal=False), {"workgroup_matrices": False, "preferred_matmul": None}
    with contextlib.closing(full), with_matrices(full, model=model, **changes) as sibling:
        layer = vktrace.jit(lambda a, b, x: x + jnp.einsum(f"{spelling}->mn", a, b), device=sibling)
        assert [dispatch.choice[1] for dispatch in layer.lower(a, b, residual).dispatches] == [tile]
        expected = residual + np.einsum(f"{spelling}->mn", a.astype(np.float64), b)
        np.testing.assert_array_equal(layer(a, b, residual), expected)


def test_attention_may_take_one_fragment_of_keys_in_a_turn(tier):
    """Its weights and its factors then need more room than its scores did."""
    keys = max((shape.n for shape in tier.target.matrix_shapes), default=16)
    model = replace(tier.target.model, attention_on_subgroups=((2, keys),))
    arguments = [normal(1, n, 1, 32, dtype=FLOAT16) for n in (40, 70)]
    with contextlib.closing(tier.sibling(replace(tier.target, model=model))) as sibling:
        names = {x.kernel.name for x in vktrace.jit(attend, device=sibling).lower(*arguments).dispatches}
        assert ("attention_khr" in names) == (tier.target.preferred_matmul == "khr")
        assert_matches_numpy(attend, *arguments, device=sibling)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32, FLOAT64], ids=str)
def test_every_family_has_a_tile_within_vulkans_minimum_limits(family, dtype):
    assert ranked(Problem(1, 512, 512, 512, dtype, "highest"), Target(float64=True, model=FAMILIES[family]))


@pytest.mark.parametrize(("family", "is_cut"), [("nvidia", True), ("amd-rdna4", False)])
def test_float32_is_cut_into_pieces_only_where_the_family_has_tiles_for_them(family, is_cut):
    shapes = tuple(MatrixShape(16, 16, 16, dtype.name) for dtype in (FLOAT16, BFLOAT16))
    target = Target(1024, 48 << 10, subgroup_size=32, matrix_shapes=shapes, model=FAMILIES[family])
    multiply = functools.partial(jnp.matmul, precision="tensorfloat32")
    graph = vktrace.make_graph(multiply)(*[vktrace.ShapeDtypeStruct((2048, 2048), FLOAT32)] * 2)
    names = [dispatch.kernel.name for dispatch in compile_graph(graph, target).dispatches]
    assert (names != ["matmul_registers"]) == is_cut
