"""What work costs on a family of devices, and the H100's measured figures. `families/` has the others.

A `Target` says what a device *can* do, and its model what is *worth* doing. No choice that is made from a
model changes more than the order of a sum, or the rounding that a product's precision allows.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


class Tile(NamedTuple):
    """A workgroup's share of a product, and the share of each invocation or subgroup within it."""

    template: str
    m: int
    n: int
    k: int
    part_m: int
    part_n: int
    # For workgroup matrices: how many slices of the depth make one unrolled round.
    stages: int = 1

    @property
    def part_size(self) -> int:
        return self.part_m * self.part_n

    @property
    def parts(self) -> int:
        return self.m * self.n // self.part_size

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}/{self.part_m}x{self.part_n}"


class Speed(NamedTuple):
    """How a tile runs."""

    # TFLOP/s on a device that is full. Larger tiles load less for each multiplication.
    rate: float
    # How many such workgroups a core holds, by registers and shared memory. They hide each other's waits.
    resident: int


@dataclass(frozen=True, eq=False, repr=False)
class DeviceModel:
    """Times are in microseconds. Rates are those of the measured device, which had `cores` cores."""

    name: str
    cores: int

    # --- Time
    bytes_per_microsecond: float
    # The bytes that could be moved in the time of one addition, as `Elementwise.cost` counts them.
    bytes_per_addition: float
    # Memory comes in sectors, and a read against its order uses one element of each.
    sector_bytes: int
    # A small kernel and the barrier after it.
    dispatch_time: float
    # A workgroup's wait for memory, and the part of its multiplications that the wait does not hide.
    memory_wait: float
    unhidden_share: float
    # What a workgroup needs to begin and end, and the results that a core stores in a microsecond.
    workgroup_time: float
    results_per_microsecond: int

    # What a product is charged for each element of an operand that it scales to float16. Six bytes move,
    # but a copy often serves two products.
    bytes_to_scale: float

    # --- Tiles
    tiles: Mapping[Tile, Speed]
    # A workgroup's loads of one operand serve about this many lines of the other.
    usual_tile_lines: int
    # (own rows, other rows in a turn, invocations)
    attention_on_workgroups: tuple[int, int, int]
    # (subgroups, other rows in a turn), best first.
    attention_on_subgroups: tuple[tuple[int, int], ...]
    # (the most rows of scores, invocations)
    portable_attention: tuple[int, int]
    # For one invocation of a depthwise convolution: (the most channels, the most results over all of them)
    depthwise_strip: tuple[int, int]

    # --- Occupancy
    invocations_per_core: int
    usual_workgroup: int
    # Workgroups for each core, where each folds a row, and where each multiplies.
    folding_groups_per_core: int
    multiplying_groups_per_core: int
    # Neighbouring invocations that read whole cache lines, and that fold with no barrier.
    lanes: int

    # --- Registers, as the numbers that one invocation can hold
    most_totals: int
    # Where it holds much else beside them.
    usual_totals: int
    # More features leave attention no registers for matrices of them.
    most_matrix_features: int
    most_row_elements: int
    # With this many, a core has room for more invocations.
    usual_row_elements: int

    # --- Sizes at which one way overtakes another
    # Work on this many elements takes less time than the barrier after it, however it reads them.
    small_size: int
    # A larger map takes longer than a dispatch does.
    largest_sibling: int
    # Below this many elements, more invocations beat wider loads.
    smallest_vector_map: int
    # A formula that costs more is stored, if each of its elements is read many times.
    most_cost_to_stretch: int
    # Up to here, staging a product's tiles in shared memory does not pay.
    most_thin_flops: int
    # A shallower product is over before a second dispatch could add up its parts.
    shallowest_split: int
    # The fewest elements that repay a workgroup of their own, when a long sum is split.
    shortest_part: int
    # A product with more outputs for each core runs in several waves.
    thin_outputs_per_core: int
    # With this many lines, tensor cores read each element so often that a pass to prepare the operands pays.
    many_lines: int
    # A shorter row is not copied to align it.
    shortest_realigned_row: int
    # The fewest keys that repay a workgroup of their own, in attention and in decoding.
    shortest_attention_part: int
    shortest_decoding_part: int
    # With fewer queries or keys, proving that keys may be skipped takes longer than skipping saves.
    least_queries_to_skip: int
    least_keys_to_skip: int
    # Past this many multiplications in a workgroup, splitting attention's keys pays for the merge.
    most_unsplit_attention: int
    # The multiplications that repay a kernel for each phase of a dilated convolution.
    least_phased_multiplications: int
    # And those that repay a copy of an image with few channels, from which a product can load vectors.
    least_unfolded_multiplications: int

    # --- Within the kernel for a whole loop, where an operation is an addition's worth
    # A core's rate, and the fewest invocations that reach it.
    operations_per_microsecond: float
    busy_invocations: int
    # What one takes in an invocation that has its core to itself, and what a barrier takes there.
    operation_latency: float
    barrier_time: float
    operations_per_barrier: int
    # For a word from a core's cache, and how many times more it costs once the weights outgrow that.
    operations_per_load: int
    cache_bytes: int
    cache_miss_factor: float
    registers_per_core: int

    # --- Sorting, scans and scatters
    # Up to this length, a network of comparisons sorts a row sooner than a radix sort.
    longest_network_sort: int
    # (the most subgroups, the most keys for each invocation) in a tile of a radix sort.
    radix_tile: tuple[int, int]
    # Up to this many keys in all, rounds of merging beat the dozen dispatches of a radix sort.
    most_merged_keys: int
    # Selecting this many ranks of a row takes about as long as sorting it.
    most_selected_ranks: int
    # The neighbouring elements that an invocation has in hand, in a scan and in a scatter.
    scanned_run: int
    scattered_run: int
    # The places of a large table for which a workgroup collects updates in shared memory.
    collected_places: int
    # From this length of a row, and this many elements in all, sorting saves more atomics than it costs.
    shortest_sorted_row: int
    smallest_sorted_scatter: int

    # --- What to ask of the device
    # Where kernels may choose, they take the size nearest to this.
    subgroup_size: int = 32
    # Some drivers advertise cooperative matrices that are emulated, or slower than registers.
    uses_matrices: bool = True
    # The invocations of a larger one would each get too few registers.
    largest_workgroup: int = 1024
    # The slices that a product on matrices unrolls together. Two overlap better, and take more registers.
    slices_per_round: int = 2
    # In decoding: (a workgroup's queries, the keys that an invocation has in flight, the most invocations)
    decoding: tuple[int, int, int] = (4, 4, 1024)
    # The share of its registers in which the kernel for a whole loop keeps weights.
    share_for_weights: float = 5 / 8
    # And the operations of a fold that it unrolls. A compiler may start all of their loads at once.
    most_unrolled_nodes: int = 1200
    # For a device that does not say how many it has.
    assumed_cores: int = 16

    # --- Loops: estimated from the time of a dispatch and the speed of memory
    # The bytes that a step may stack, so that a product, or a sum, is done for all steps at once.
    bytes_per_moved_product: int = 1 << 22
    bytes_per_moved_sum: int = 1 << 20
    # A shallower product is quicker to compute than its result is to load: a small one, and a large one.
    shallowest_moved: int = 8
    shallowest_saved: int = 64
    # The work that a `while_loop` may do once too often, to save a barrier in each run.
    most_wasted_bytes: int = 1 << 27
    most_wasted_flops: int = 1 << 30
    # Up to this many workgroups, a kernel that tests its gate beats an indirect dispatch, open or shut.
    most_idle_groups_per_core: int = 32
    # Passing a shut gate's barriers takes longer than the host does to look at it, if there are this many.
    least_barriers_to_skip: int = 128

    # --- Short axes
    # An invocation folds an axis of this length alone, and one of twice that if there are many to fold.
    longest_short_axis: int = 16
    # With fewer to fold, it takes only those of half that length.
    fewest_serial_rows: int = 4096
    # The most elements of one array that an invocation owns.
    largest_bundle: int = 36
    # The additions that one invocation makes in about the time of a dispatch, where few are running.
    most_serial_cost: int = 400
    # No product of this depth gains from tiles. Nor does one with so few multiplications for each long line.
    deepest_serial_product: int = 4
    most_serial_products: int = 256
    most_serial_half_products: int = 64

    # --- All pairs of two sets
    # Fewer pairs are stored, which takes fewer dispatches.
    fewest_pairs: int = 1 << 19
    # The most coordinates of a pair that are folded in registers, by any reduction and by a matrix product.
    deepest_pair_fold: int = 1024
    deepest_pair_product: int = 64
    # With this many rows, it pays to copy the columns' coordinates into the order in which they are read.
    least_rows_to_transpose: int = 64
    # Like `bytes_per_addition`, for a kernel that hardly touches memory.
    bytes_per_pair_addition: float = 0.1

    # --- Fourier transforms and small matrices. Only the first is fitted, and the rest follow from limits
    # The points that a workgroup transforms where lines are short, and its most invocations.
    fourier_points: int = 1024
    largest_fourier_workgroup: int = 512
    # One invocation factors a matrix of this order, and finds the eigenvalues of one of this order.
    largest_tiny_matrix: int = 6
    largest_rotated_matrix: int = 4
    # The most columns that are eliminated one at a time, between matrix products.
    widest_panel: int = 64

    # --- What one submission may hold: about half a second on a slow GPU, whose watchdog allows two
    submission_flops_per_core: float = 6e9
    submission_bytes_per_core: float = 5e8
    submission_dispatches: int = 16384
    # A dispatch with more submissions' worth of work than this is cut into pieces.
    largest_dispatch_load: float = 1
    # How many times longer arithmetic may take in float64.
    float64_slowdown: int = 16

    def __repr__(self) -> str:
        return self.name

    @functools.cached_property
    def cuts_float32(self) -> bool:
        """Whether float32 is ever worth multiplying as pieces of bfloat16."""
        return any(tile.template == _PIECES for tile in self.tiles)

    def is_short(self, length: int, count: int) -> bool:
        """Whether each of `count` axes of this length is best left to one invocation."""
        is_awkward = length % 8 > 0 and count >= self.small_size
        return 1 < length <= self.longest_short_axis * (1 + is_awkward)


_REGISTERS, _KHR, _NV2 = "matmul_registers", "matmul_khr", "matmul_nv2"
_PIECES, _SCALED = "matmul_pieces", "matmul_scaled"

# Fitted to kernel times of the benchmark's models. NVIDIA's other GPUs differ mostly in scale.
H100 = DeviceModel(
    name="nvidia",
    cores=132,
    bytes_per_microsecond=3e6,
    bytes_per_addition=0.25,
    sector_bytes=32,
    dispatch_time=3.5,
    memory_wait=0.52,
    unhidden_share=0.9,
    workgroup_time=1.0,
    results_per_microsecond=16384,
    bytes_to_scale=4,
    tiles={
        Tile(_KHR, 128, 128, 64, 64, 64): Speed(360, 2),
        Tile(_KHR, 128, 128, 32, 64, 64): Speed(315, 2),
        Tile(_KHR, 128, 256, 32, 64, 64): Speed(400, 1),
        # Sides of 96 fill the cores more evenly where a product has only a few tiles for each.
        Tile(_KHR, 96, 128, 64, 48, 64): Speed(320, 2),
        Tile(_KHR, 128, 96, 64, 64, 48): Speed(305, 2),
        Tile(_KHR, 96, 64, 64, 48, 32): Speed(220, 3),
        Tile(_KHR, 128, 64, 64, 64, 32): Speed(245, 3),
        Tile(_KHR, 64, 128, 64, 32, 64): Speed(240, 3),
        Tile(_KHR, 64, 64, 64, 32, 32): Speed(205, 5),
        Tile(_KHR, 64, 64, 32, 32, 32): Speed(175, 5),
        Tile(_KHR, 32, 128, 32, 32, 32): Speed(140, 5),
        Tile(_KHR, 32, 32, 128, 16, 16): Speed(95, 5),
        Tile(_KHR, 32, 32, 64, 16, 16): Speed(90, 8),
        Tile(_KHR, 32, 32, 32, 16, 16): Speed(70, 8),
        # Of float32, at the precision "tensorfloat32".
        Tile(_PIECES, 128, 128, 32, 64, 64): Speed(140, 2),
        Tile(_PIECES, 128, 128, 16, 64, 64): Speed(120, 2),
        Tile(_PIECES, 128, 64, 32, 64, 32): Speed(105, 3),
        Tile(_PIECES, 64, 128, 32, 32, 64): Speed(103, 3),
        Tile(_PIECES, 64, 64, 32, 32, 32): Speed(88, 5),
        Tile(_PIECES, 64, 64, 64, 32, 32): Speed(80, 3),
        Tile(_PIECES, 32, 32, 64, 16, 16): Speed(42, 5),
        Tile(_PIECES, 32, 32, 32, 16, 16): Speed(40, 8),
        Tile(_PIECES, 32, 32, 16, 16, 16): Speed(32, 8),
        Tile(_SCALED, 128, 128, 64, 64, 64): Speed(310, 2),
        Tile(_SCALED, 128, 64, 64, 64, 32): Speed(230, 3),
        Tile(_SCALED, 64, 64, 64, 32, 32): Speed(180, 5),
        Tile(_SCALED, 32, 32, 32, 16, 16): Speed(65, 8),
        Tile(_NV2, 128, 128, 64, 64, 64, 8): Speed(290, 2),
        Tile(_NV2, 128, 256, 32, 64, 64, 16): Speed(300, 1),
        Tile(_REGISTERS, 128, 128, 8, 16, 8): Speed(44, 2),
        Tile(_REGISTERS, 128, 128, 8, 8, 8): Speed(41, 2),
        Tile(_REGISTERS, 128, 64, 8, 8, 8): Speed(32, 4),
        Tile(_REGISTERS, 64, 64, 16, 4, 4): Speed(25, 4),
        Tile(_REGISTERS, 64, 64, 8, 8, 4): Speed(24, 6),
        Tile(_REGISTERS, 32, 32, 16, 4, 4): Speed(16, 10),
        Tile(_REGISTERS, 32, 32, 8, 4, 4): Speed(12, 12),
    },
    usual_tile_lines=128,
    attention_on_workgroups=(64, 32, 128),
    attention_on_subgroups=((4, 64), (4, 32), (2, 32), (4, 16)),
    portable_attention=(16, 128),
    depthwise_strip=(4, 32),
    invocations_per_core=1024,
    usual_workgroup=256,
    folding_groups_per_core=8,
    multiplying_groups_per_core=2,
    lanes=32,
    most_totals=128,
    usual_totals=64,
    most_matrix_features=128,
    most_row_elements=32,
    usual_row_elements=16,
    small_size=1 << 16,
    largest_sibling=1 << 18,
    smallest_vector_map=1 << 14,
    most_cost_to_stretch=12,
    most_thin_flops=1 << 25,
    shallowest_split=1024,
    shortest_part=4096,
    thin_outputs_per_core=128,
    many_lines=256,
    shortest_realigned_row=1024,
    shortest_attention_part=1024,
    shortest_decoding_part=128,
    least_queries_to_skip=64,
    least_keys_to_skip=256,
    most_unsplit_attention=1 << 16,
    least_phased_multiplications=1 << 29,
    least_unfolded_multiplications=1 << 28,
    longest_network_sort=128,
    radix_tile=(8, 16),
    most_merged_keys=1 << 18,
    most_selected_ranks=6,
    scanned_run=8,
    scattered_run=8,
    collected_places=2048,
    shortest_sorted_row=64,
    smallest_sorted_scatter=1 << 25,
    operations_per_microsecond=2.2e5,
    busy_invocations=128,
    operation_latency=0.001,
    barrier_time=0.04,
    operations_per_barrier=40,
    operations_per_load=3,
    cache_bytes=200 << 10,
    cache_miss_factor=3,
    registers_per_core=1 << 16,
    # The slowest of NVIDIA's cores does over 200 GFLOP/s, and each cut leaves a fast one idle for a wave.
    largest_dispatch_load=8,
)
