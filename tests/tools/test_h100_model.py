"""The model of an H100 against published timings of like kernels, and against known answers."""

import catalog
import estimate
import kernel_table
import pytest
import torch
import triton
import triton.language as tl
from peers import torch_step

import faster_kernels
import h100
import ptx_run
from harness.gpu_judge import cotangent
from support import kernel_audit, machine_code


def meta(n, dtype=torch.float32):
    return torch.empty(n, dtype=dtype, device="meta")


@triton.jit
def gated(xs, gates, ys, steps, STAGES: tl.constexpr, UNROLL: tl.constexpr):
    at, h = tl.program_id(0) * steps * 32 + tl.arange(0, 32), tl.zeros([32], tl.float32)
    for t in tl.range(steps, num_stages=STAGES, loop_unroll_factor=UNROLL):
        h = tl.exp(tl.load(gates + at + t * 32)) * h + tl.load(xs + at + t * 32)
        tl.store(ys + at + t * 32, h)


def run_gated(steps=4096, stages=1, unroll=1):
    tensors = [meta(64 * 32 * steps) for _ in range(3)]
    return h100.launch(gated, 64, *tensors, steps, STAGES=stages, UNROLL=unroll, num_warps=1)


@triton.jit
def cell(xs, ws, tape, D: tl.constexpr):
    n: tl.constexpr = 16 * D
    j = tl.arange(0, D)
    tile, w = tl.arange(0, 16)[:, None] * D + j[None, :], ws + j[:, None] * D + j[None, :]
    wi, wf, wg, wo = tl.load(w), tl.load(w + D * D), tl.load(w + 2 * D * D), tl.load(w + 3 * D * D)
    h, c = tl.zeros([16, D], tl.bfloat16), tl.zeros([16, D], tl.float32)
    for t in range(1024):
        x, out = (
            xs + (tl.program_id(0) * 1024 + t) * 4 * n + tile,
            tape + (tl.program_id(0) * 1024 + t) * 6 * n + tile,
        )
        # The loads come first, as in the published kernel.
        i, f, g, o = tl.load(x), tl.load(x + n), tl.load(x + 2 * n), tl.load(x + 3 * n)
        i, f, g, o = i + tl.dot(h, wi), f + tl.dot(h, wf), g + tl.dot(h, wg), o + tl.dot(h, wo)
        i, f, g, o = tl.sigmoid(i), tl.sigmoid(f), 2 * tl.sigmoid(2 * g) - 1, tl.sigmoid(o)
        c = f * c + i * g
        h = (o * (2 * tl.sigmoid(2 * c) - 1)).to(tl.bfloat16)
        saved = h, c, i, f, g, o
        for k in tl.static_range(6):
            tl.store(out + k * n, saved[k].to(tl.bfloat16))


def near(found, published):
    assert 0.8 < published / found.microseconds < 2, found


def test_a_gated_recurrence_is_near_its_published_time():
    """flash-linear-attention's fla/ops/hgrn/chunk.py: H800, 16 x 128 channels, 4,096 steps."""
    near(run_gated(), 1886)


@pytest.mark.slow
@pytest.mark.parametrize(("width", "published"), [(32, 1440), (64, 1990), (128, 3230)])
def test_an_lstm_is_near_its_published_time(width, published):
    """FlashRNN's Triton forward on an H100: 768 units in heads of D, batch 16, 1,024 steps."""
    tensors = [
        meta(n, torch.bfloat16) for n in (4 * 768 * 16 * 1024, 4 * width**2, 6 * 768 * 16 * 1024)
    ]
    near(h100.launch(cell, 768 // width, *tensors, D=width, num_warps=4, num_stages=1), published)


def test_loading_ahead_and_unrolling_show_in_the_counts():
    plain, ahead, unrolled = run_gated(), run_gated(stages=8), run_gated(stages=4, unroll=8)
    assert plain.bytes == ahead.bytes == 3 * 64 * 32 * 4096 * 4 and plain.trips == 4096
    assert 0.9 < plain.waits < 1.1 and plain.barriers == 0, plain
    assert plain.opcodes["LDG"] == 2 and plain.opcodes["STG"] == 1  # however far it is unrolled
    assert ahead.opcodes["LDG"] == 0 and ahead.opcodes["LDGSTS"] == 2
    assert ahead.waits < 0.1 and unrolled.microseconds < ahead.microseconds < plain.microseconds / 3
    assert 1.99 < run_gated(8192).microseconds / plain.microseconds < 2.01


@triton.jit
def nest(xs, ys, outer, inner):
    h = tl.zeros([32], tl.float32)
    for i in range(outer):
        for j in range(inner):
            h = tl.sigmoid(h + tl.load(xs + (i * inner + j) * 32 + tl.arange(0, 32)))
            tl.store(ys + (i * inner + j) * 32 + tl.arange(0, 32), h)
        h -= tl.sum(h)


@pytest.mark.slow
def test_the_trips_of_nested_loops_multiply():
    a, b = (
        h100.launch(nest, 1, meta(2**21), meta(2**21), *x, num_warps=1)
        for x in ((64, 1024), (1024, 64))
    )
    assert (
        a.trips == b.trips == 65536
        and 1 < b.microseconds / a.microseconds < 1.1
        and 0.9 < a.waits < 1.1
    ), (a, b)


@triton.jit
def meeting(xs, arrived, steps):
    at = tl.program_id(0) * 32 + tl.arange(0, 32)
    for t in range(steps):
        tl.store(xs + at, tl.load(xs + at) + 1)
        tl.atomic_add(arrived, 1, sem="release")
        while tl.atomic_add(arrived, 0, sem="acquire") < (t + 1) * tl.num_programs(0):
            pass


def test_a_spin_is_one_wait_for_the_grid():
    found = h100.launch(meeting, 96, meta(96 * 32), meta(1, torch.int32), 1000, num_warps=1)
    assert found.trips == 1000 and found.grid_barriers == pytest.approx(1, abs=0.01)
    assert 1 < found.cycles / h100.constants.GRID_BARRIER < 1.5


# A whole call


def projected(xs, w):
    h = torch.zeros_like(xs[0])
    for x in xs:
        h = torch.tanh(h + x @ w)
    return h


def test_a_call_is_listed_and_not_run():
    found = machine_code.of_call(projected, meta((2**8, 2**7, 2**9)), meta((2**9, 2**9)))
    [loop] = machine_code.loops(found)
    assert len(found) == 2 and loop.trips == 2**8
    matmul = 2 * 2**33 / h100.constants.FLOPS_PER_US[4]
    expected = matmul + loop.microseconds + 2 * h100.constants.GAP_US
    assert found.device_microseconds == pytest.approx(expected)
    assert found.microseconds == pytest.approx(expected + h100.constants.HOST_US)


@pytest.mark.slow
def test_a_while_is_given_its_trips():
    """The host reads its trip count together with which inputs get a gradient."""
    found = machine_code.of_benchmark("adaptive_ode", (64, 1.0))
    forward, backward = machine_code.loops(found)
    assert forward.trips == 1650
    assert backward.trips in [1650 // unrolled for unrolled in (1, 2, 4, 8)]
    assert sum(x.is_host_read for x in found) == 1


@pytest.mark.slow
def test_launches_of_one_function_with_other_constants_are_estimated_apart():
    found = faster_kernels.estimated("long_gate", faster_kernels.SMALL["long_gate"])
    assert len({x.instructions for x in found.kernels if x.name == "gate_chunks"}) == 4


def test_a_missed_target_is_named():
    times = {"lstm": 1.41, "crf": 0.32, "hmm": 99}
    assert estimate.misses(times) == ["lstm is estimated at 1.41 ms, and its target is 1.4."]


def test_a_label_gives_sizes_a_type_and_a_mode():
    work = catalog.Workload.named("gru:9x2x48:bf16:reduce-overhead")
    xs = work.arguments()[0]
    assert (xs.shape, xs.dtype, xs.requires_grad) == ((2, 9, 48), torch.bfloat16, True)
    assert work.options == {"mode": "reduce-overhead"}
    for label in [*estimate.TARGETS, *estimate.OTHERS]:
        catalog.Workload.named(label)


@pytest.mark.parametrize("label", ["lsmt", "lstm:fp8", "lstm:64x64"])
def test_a_wrong_label_is_refused(label):
    with pytest.raises(ValueError, match=label.split(":")[-1]):
        catalog.Workload.named(label)


def test_the_manual_has_a_place_for_each_table():
    page = kernel_table.PAGE.read_text()
    for name in kernel_table.PARTS:
        changed = kernel_table.with_part(page, name, r"| new \1 |")
        assert changed.count(r"| new \1 |") == 1 and changed.count("<!--") == page.count("<!--")


@pytest.mark.slow
@pytest.mark.parametrize("name", faster_kernels.SMALL)
def test_a_custom_kernel_agrees_with_eager(name):
    work = catalog.Workload.named(name)
    args = work.arguments(faster_kernels.SMALL[name], "cpu")
    seed = cotangent(work.fn(*args))
    # One order of threads: with fused multiply-adds, copies of a sum differ in their last bit.
    with kernel_audit.executing(schedules=ptx_run.SCHEDULES[:1]) as launches:
        found = faster_kernels.step(name, args, seed)()
    torch.testing.assert_close(found, torch_step(work.fn, args, seed)(), rtol=1e-4, atol=1e-4)
    assert launches
