"""Every threshold that the compiler chooses between correct programs by, in one frozen record.

Facts about hardware are not here: see passes/lower/machine/. Each field says where its default
came from. **No GPU threshold has ever been timed.** A benchmark varies one like this:

    compiled = CompiledFunction(fn, Options(target="cpu"), Tuning(cpu_tile_lanes=4096))

This is private, and fields come and go between releases. A *lane* is one element of a tile, and a
*program* is one instance of a kernel, which computes one block of the kernel's grid.
"""

from __future__ import annotations

import dataclasses
import enum
from typing import Any, TypeVar

T = TypeVar("T")

_LARGE = 2**14  # from here a threshold is a rough size, which a factor of 2 would seldom cross


class Origin(enum.Enum):
    """Where a default came from."""

    GUESS = "a guess, never measured"
    ESTIMATE = "estimated from the sizes and speeds of typical hardware, never timed"
    CPU_BENCH = (
        "adjusted for the programs of `make bench` as a whole, on two cores of one x86 machine;"
        " no timing of this value alone is on record"
    )


def _field(default: T, origin: Origin, meaning: str) -> T:
    return dataclasses.field(default=default, metadata={"origin": origin, "meaning": meaning})


def _guess(default: T, meaning: str) -> T:
    return _field(default, Origin.GUESS, meaning)


def _estimate(default: T, meaning: str) -> T:
    return _field(default, Origin.ESTIMATE, meaning)


def _cpu_bench(default: T, meaning: str) -> T:
    return _field(default, Origin.CPU_BENCH, meaning)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuning:
    """`dataclasses.fields(Tuning)` has each field's "origin" and "meaning" in its metadata."""

    # Capture
    specializes_cell_widths: bool = _guess(True, "Compile a recurrent cell for each of its widths.")
    cudnn_min_weight_bytes: int = _estimate(2**19, "A layer with such weights is left to cuDNN.")
    cudnn_min_steps: int = _guess(8, "Fewer steps cost less than copying the weights for cuDNN.")

    # Tiles and loops, on any machine
    fused_tile_lanes: int = _guess(8192, "The largest tile of a straight-line kernel.")
    span_block: int = _guess(1024, "An axis too long for one tile is looped over in such blocks.")
    min_tape_block: int = _guess(32, "The least such block of a sum over an inner loop's tape.")
    transpose_block: int = _estimate(32, "The side of a block that is read across its rows.")
    max_row_work: int = _guess(65536, "Most elements of a value, per program and loop iteration.")
    launch_elements: int = _guess(8192, "Elements that a program computes in the time of a launch.")
    max_stacked_bytes: int = _guess(2**31, "The largest op to compute for all iterations at once.")
    max_masked_sum_lanes: int = _guess(2048, "A larger gather from registers goes through memory.")

    # The passes before lowering, which know nothing of the machine
    shifts_tapes: bool = _estimate(True, "Tape no carry that follows from the iteration before.")
    cpu_saves_results: bool = _guess(False, "A result may be a tape: see aliased_residuals.py.")
    min_spared_read_bytes: int = _guess(2**16, "In an iteration, to be worth more arithmetic.")
    gradient_terms: int = _guess(8, "Terms of a gradient that are kept, and then summed at once.")
    small_dot_side: int = _guess(8, "A loop's matmul by a matrix this small is done elementwise.")
    max_axis_pieces: int = _guess(8, "Most tiles that a chunked or concatenated axis is held as.")
    max_stencil_border: int = _guess(4, "Parts this thin in a concat are taken for a border.")

    # Loops with a large state, which run in chunks of steps
    chunk_steps: int = _guess(8, "The steps in a chunk. A GPU needs a power of two.")
    large_state_ratio: int = _guess(4, "A large state is this many times any row of xs or ys.")
    large_state_elements: int = _guess(2**14, "And it has at least so many elements.")
    max_chunked_ops: int = _guess(32, "Most ops in its recurrence, which a kernel unrolls.")
    max_chunked_sum_terms: int = _estimate(2048, "Most terms of a sum in such a loop.")
    gpu_chunked_bytes: int = _guess(32 << 20, "From here, all its states are too many to tape.")
    cpu_chunked_bytes: int = _guess(1 << 30, "The same on a CPU, where recomputing can be slower.")
    gpu_chunk_warps: int = _guess(4, "The warps of a program, unless its rows need more.")
    gpu_min_chunk_thread_lanes: int = _estimate(4, "Elements of such a state in one thread.")
    gpu_max_chunk_thread_lanes: int = _estimate(8, "Most of them: it holds a chunk's worth.")
    gpu_transpose_shuffles: int = _estimate(2, "A sum that takes more goes through shared memory.")
    gpu_chunk_waves: int = _estimate(2, "Programs that a multiprocessor has the registers for.")

    # Fusion
    max_fused_ops: int = _guess(256, "Most ops in one straight-line kernel.")
    max_reevaluations: int = _guess(4, "A value read at more shifts or slices is stored instead.")
    max_recomputed_ops: int = _guess(64, "Unless all its evaluations together take this few ops.")
    max_expression_ops: int = _guess(8, "Most ops of a value that each reader may compute anew.")
    max_extent_gap: float = _guess(0.125, "Sizes that differ by this share may have one grid.")
    siblings_tried: int = _guess(16, "How many earlier kernels an unrelated op tries to join.")
    reduction_kinds_tried: int = _guess(12, "How many kinds of reduction to try in two stages.")
    max_concat_parts: int = _guess(64, "Most parts in a concat, as each element tests them all.")
    max_view_chain: int = _guess(64, "Most views in a row. They are no ops, so need a bound.")

    # Compiling kernels
    max_kernel_ops: int = _guess(5000, "Most ops, or tiles, in a loop's kernel: compilers slow.")
    max_spill_bytes: int = _guess(1024, "Most bytes of registers that a GPU thread may spill.")
    compile_seconds: float = _guess(120.0, "The time limit of one run of a kernel compiler.")
    lines_per_time_limit: int = _guess(10_000, "A C file gets that time again for so many lines.")
    max_timeouts: int = _guess(2, "After so many, a loop's other kernels are not tried.")
    fallback_tile_lanes: int = _guess(256, "The tiles of a straight-line kernel that was refused.")
    min_broadcast_cotangent_bytes: int = _guess(16 << 20, "A smaller one is just copied.")

    # mode="max-autotune"
    autotune_seconds: float = _guess(120.0, "After this time, no further change is tried.")
    autotune_min_gain: float = _guess(1.03, "A change that is less clearly faster is not taken.")
    autotune_min_runs: int = _guess(5, "The fewest timed runs of a change, unless it is hopeless.")
    autotune_max_runs: int = _guess(200, "The most.")
    autotune_race_seconds: float = _guess(0.1, "Between those, runs go on for this long.")
    autotune_hopeless_ratio: float = _guess(2.0, "A change that is this much slower is hopeless.")
    autotune_max_saved_ratio: float = _guess(2.0, "A change may save this many times the bytes.")
    autotune_free_bytes: int = _guess(2**26, "Or else this many.")

    # Straight-line kernels on a GPU
    gpu_min_span_block: int = _guess(1024, "The least `span_block` of a symbolic axis.")
    gpu_min_fused_lanes: int = _guess(512, "The least work of a program, however idle the GPU is.")
    gpu_max_fused_lanes: int = _guess(2048, "The most work of a program, where it can be divided.")
    gpu_stencil_programs_per_multiprocessor: int = _estimate(4, "To aim at, for a small field.")
    gpu_coalesced_lanes: int = _estimate(32, "A sum down columns reads this much of each row.")
    gpu_launch_bytes: int = _estimate(2**23, "Bytes that memory moves in the time of a launch.")
    gpu_saturating_share: float = _guess(0.5, "The share of multiprocessors that saturates memory.")
    gpu_partials_per_multiprocessor: int = _guess(8, "Partial sums to aim at in a split reduction.")
    gpu_min_partial_rows: int = _guess(4, "Fewest rows to sum into one wide partial result.")
    gpu_max_partial_rows: int = _guess(16, "Most rows to sum into one just because it is wide.")

    # Loop kernels on a GPU
    gpu_loop_tile_lanes: int = _estimate(16384, "The largest tile of a loop's kernel.")
    gpu_loop_program_lanes: int = _guess(512, "Work per iteration that a program aims at.")
    gpu_max_loop_points: int = _guess(128, "Most points of the grid in one program of a loop.")
    gpu_crowded_lanes: int = _guess(2048, "More work per grid point needs a GPU full of programs.")
    gpu_min_row_weight_bytes: int = _guess(2**14, "From here, float32 cells get a program per row.")
    gpu_max_held_bytes: int = _estimate(2**19, "More weights than a multiprocessor could keep.")
    gpu_max_streamed_bytes: int = _estimate(2**20, "Weights that a program reads in two launches.")
    gpu_max_streamed_total: int = _estimate(2**25, "The same for all programs together.")
    gpu_streamed_rows: tuple[int, ...] = _guess((32, 16), "Rows of weights to stream at a time.")
    gpu_min_batched_side: int = _guess(16, "A thinner matmul stays in its loop, to save memory.")
    gpu_prefetch_depth: int = _guess(3, "Iterations to load ahead, in an elementwise loop.")
    gpu_long_prefetch_depth: int = _guess(2, "The same in any longer or unrolled loop.")
    gpu_max_prefetched_bytes: int = _guess(2**16, "Most bytes that a program loads ahead.")
    gpu_min_loaded_registers: int = _guess(16, "Registers that any thread can load ahead into.")
    gpu_max_loaded_registers: int = _guess(64, "The most, where a thread has them to spare.")
    gpu_function_instructions: int = _estimate(12, "Of a division or a function such as tanh.")
    gpu_max_selected_work: int = _guess(64, "Most instructions in a branch that becomes selects.")
    gpu_lone_warps: int = _estimate(4, "Warps that a multiprocessor runs with no taking turns.")
    gpu_max_unrolled: int = _estimate(8, "Most copies of the body of a short elementwise loop.")
    gpu_max_unrolled_work: int = _guess(1024, "Most instructions in all those copies.")
    gpu_max_unrolled_accesses: int = _guess(48, "Their loads and stores: Triton slows with more.")
    gpu_min_unrolled_trips: int = _estimate(64, "With fewer, the odd iterations cost the gain.")

    # Host loops that are replayed as CUDA graphs
    gpu_min_graph_launches: int = _guess(8, "A shorter loop saves less than its copies cost.")
    gpu_max_graph_launches: int = _guess(4096, "In one graph. A longer loop replays it again.")
    gpu_max_graph_bytes: int = _guess(2**27, "The most memory that one loop keeps for its graphs.")
    gpu_kept_graph_shapes: int = _guess(16, "The most shapes and streams that it keeps them for.")

    # Cooperative kernels, for wide cells
    gpu_min_cooperative_bytes: int = _estimate(2**19, "Fewer weights stream in a barrier's time.")
    gpu_max_grid_barriers: int = _estimate(2, "In one iteration. Each costs as much as a launch.")
    gpu_cooperative_warps: int = _estimate(4, "The warps of each program.")
    gpu_cooperative_rows: tuple[int, ...] = _guess((8, 16, 32, 64), "Blocks of rows to try.")
    gpu_cooperative_units: tuple[int, ...] = _guess((8, 16, 32, 64), "Blocks of units to try.")
    gpu_cooperative_weight_share: float = _guess(0.75, "Of shared memory, the most for weights.")
    gpu_max_cooperative_products: int = _guess(2**19, "Of one program in an iteration, in float32.")
    gpu_cooperative_few_rows: int = _estimate(32, "With n times as many, 1 / n of those products.")
    gpu_tensor_core_gain: int = _guess(16, "How many times more products tensor cores are given.")
    gpu_max_cooperative_depth: int = _estimate(16, "Of one dot, where there are no tensor cores.")
    gpu_exchanged_tile_lanes: int = _estimate(4096, "A matmul reads its operand in such tiles.")
    gpu_partial_product_lanes: int = _estimate(8192, "And makes its partial products in these.")

    # Loop kernels on a GPU that are laid out by thread
    gpu_min_thread_matrix_lanes: int = _guess(512, "A loop with smaller matrices has usual tiles.")
    gpu_thread_terms: int = _estimate(8, "A thread's terms of a sum, on up to `gpu_few_warps`.")
    gpu_rows_per_multiprocessor: int = _estimate(2, "Up to so many, each row gets its own program.")

    # Affine recurrences in chunks of time
    runs_parallel_in_time: bool = _guess(True, "`compile(parallel_in_time=False)` clears it.")
    max_chunked_order: int = _guess(16, "Most elements of the state that may depend on each other.")
    chunk_mismatch_ulps: int = _guess(1024, "How far a chunk may end from the next one's start.")
    max_chunk_mismatch: float = _guess(1 / 32, "The same as a share of the state, for half types.")
    max_chunk_amplification: int = _guess(16, "How much faster than the state its errors may grow.")
    gpu_min_chunked_trips: int = _estimate(1024, "Fewer take less time than four more launches.")
    gpu_max_chunked_share: float = _estimate(0.2, "Of the GPU. More programs beat reading twice.")
    cpu_min_chunked_trips: int = _guess(8192, "The same on a CPU.")
    cpu_min_chunked_threads: int = _estimate(4, "Threads for each program that pay for the chunks.")

    # Warps
    gpu_few_warps: int = _guess(4, "Small tiles are spread thinly over up to this many warps.")
    gpu_min_warp_lanes: int = _guess(64, "Lanes of the largest tile per warp, up to that many.")
    gpu_warp_lanes: int = _guess(512, "Lanes of the largest tile per warp, beyond that many.")

    # Tiles on a CPU
    cpu_tile_lanes: int = _estimate(2048, "A few tiles of this size fit the first-level cache.")
    cpu_loop_tile_lanes: int = _cpu_bench(2**22, "Large, so weights are packed before their loop.")
    cpu_min_span_block: int = _cpu_bench(32, "As on a GPU, but padded lanes cost as much as any.")
    cpu_min_thread_lanes: int = _guess(256, "Less work per iteration is not worth a thread.")
    cpu_max_serial_lanes: int = _guess(8192, "A larger coupled iteration is shared among threads.")
    cpu_max_stencil_lanes: int = _cpu_bench(4096, "A larger stencil is shared among threads.")
    cpu_column_lanes: int = _cpu_bench(64, "A sum down columns reads this much of each row.")
    cpu_partials_per_thread: int = _guess(4, "Partial sums to aim at in a split reduction.")
    cpu_few_results: int = _guess(128, "A reduction with fewer results may be split in two stages.")
    cpu_launch_bytes: int = _cpu_bench(32 << 10, "Bytes that memory moves in the time of a launch.")
    cpu_max_loop_statements: int = _guess(512, "A longer host loop would compile slowly as C.")

    # Vectorising C. A cost is in vector operations.
    c_max_inlined_nodes: int = _guess(512, "A larger index expression is stored, not recomputed.")
    c_max_inlined_depth: int = _guess(48, "So is a deeper one.")
    c_max_repeated_instructions: int = _guess(
        400, "In all copies of a loop's body that drop masks."
    )
    c_strided_element_cost: float = _guess(1.5, "Reading one lane that is apart from the others.")
    c_transposed_share: float = _guess(0.4, "The share of that which transposing the lane costs.")
    c_horizontal_total_cost: float = _guess(3.0, "Combining the lanes of one vector.")
    c_max_unpacked_stride: int = _guess(128, "A dot's operand with a longer one crowds the cache.")
    c_multiplies_in_flight: int = _estimate(8, "In one core. Each needs a sum of its own.")

    # Matmuls on a CPU
    cpu_min_dot_rows: int = _guess(4, "The fewest rows that share a load of the weights well.")
    cpu_max_dot_rows: int = _guess(16, "More rows of a cell in one program gain nothing.")
    cpu_max_weight_bytes: int = _cpu_bench(32 << 20, "Most weights that each thread may pack.")
    cpu_small_matrix: int = _estimate(256 * 256, "A matmul with a matrix this small gets a kernel.")
    cpu_matmul_block: int = _guess(64, "The side of a program's block of such a matmul.")
    cpu_min_matmul_rows: int = _guess(8, "Its fewest rows, where flatter blocks fill the threads.")
    cpu_thin_rows: int = _cpu_bench(2, "A matmul with so few rows per iteration is thin.")
    cpu_thin_weight_bytes: int = _cpu_bench(4096, "With such weights, a thin one leaves its loop.")
    cpu_cached_weight_bytes: int = _cpu_bench(512 << 10, "Larger weights miss a core's cache.")
    cpu_uncached_rows: int = _cpu_bench(8, "Rows per thread that pay for reading such weights.")


def other_values(default: Any) -> list[Any]:
    """What to try in place of a field's default."""
    values: list[Any]
    match default:
        case bool():
            values = [not default]
        case int():
            factor = 4 if default >= _LARGE else 2
            values = [max(default // factor, 1), default * factor]
        case float():
            values = [default / 2, default * 2]
        case tuple():
            values = [(x,) for x in default]
        case _:
            raise TypeError(f"there is no rule to vary {default!r}")
    return [x for x in dict.fromkeys(values) if x != default]


def watched(tuning: Tuning, read: set[str]) -> Tuning:
    """A copy of `tuning` that adds the name of each field that is read to `read`."""

    class Watched(Tuning):
        def __getattribute__(self, name: str) -> Any:
            read.add(name)
            return super().__getattribute__(name)

    return Watched(**vars(tuning))
