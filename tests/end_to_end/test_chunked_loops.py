"""A large state is taped once for each chunk of steps, and a GPU takes a whole chunk at once."""

import math

import harder
import pytest
import torch

import programs
import tritongrad
from support import kernel_audit, machine_code, oracle
from support.samples import matrix_states as samples
from tritongrad.driver.compiled import CompiledFunction
from tritongrad.options import Options
from tritongrad.tuning import Tuning

# Loops of any size run in chunks, and short ones, which compile faster.
TUNING = Tuning(large_state_elements=0, gpu_chunked_bytes=0, cpu_chunked_bytes=0, chunk_steps=4)
REASON = "its state is much larger than its inputs"


def compiler(target="triton", tuning=TUNING, **options):
    return lambda fn: CompiledFunction(fn, Options(target, fullgraph=True, **options), tuning)


def explain(fn, sizes, target="triton", tuning=TUNING, requires_grad=True, **options):
    with torch.device("meta"):
        examples = samples.arguments(fn, sizes)
    args = [torch.empty(x.shape, requires_grad=requires_grad) for x in examples]
    return tritongrad.explain(compiler(target, tuning, **options)(fn), *args)


def in_chunks(report):
    return [x.direction for x in report.schedules if x.reason == REASON]


def agree_as_ptx(fn, *calls, order=1, directions=("forward", "backward"), **options):
    assert in_chunks(tritongrad.explain(compiler(**options)(fn), *calls[0])) == [*directions]
    with kernel_audit.executing() as launches:
        oracle.agree(compiler(**options), fn, *calls, order=order)
    assert launches


# What is taped


@pytest.mark.parametrize(
    ("name", "suite", "most"),
    [("selective_scan", programs, 150e6), ("linear_attention", harder, 600e6)],
)
def test_the_benchmarks_tape_only_the_boundaries_of_chunks(name, suite, most):
    with torch.device("meta"):
        fn, examples = suite.make(name, "gpu")
    args = [torch.empty(x.shape, requires_grad=True) for x in examples]
    report = tritongrad.explain(tritongrad.compile(fn, target="triton:sm_90"), *args)
    assert report.saved_bytes <= most
    assert in_chunks(report) == ["forward", "backward"]


@pytest.mark.parametrize(
    ("target", "sizes", "states"),
    [
        ("triton", (512, 8, 64, 64), 64),
        ("triton", (64, 8, 64, 64), 64),  # the tape is small anyway
        ("triton", (8192, 1, 64, 64), 8192),  # so is the state
        ("triton", (512, 512, 64, 2), 512),  # the inputs are half as large as the state
        ("cpu", (4096, 8, 64, 64), 4096),
        ("cpu", (8192, 8, 64, 64), 1024),
    ],
)
def test_only_a_large_tape_of_a_large_state_is_cut(target, sizes, states):
    report = explain(samples.channel_decay, sizes, target, Tuning())
    assert report.saved_bytes == states * 4 * math.prod(sizes[1:])


@pytest.mark.parametrize("fn", samples.SHAPES)
def test_variants_run_in_chunks_with_no_option(fn):
    """Their rows are too long for one program, so their sums over those must be split."""
    sizes = (512, 64, 64, 64) if fn is samples.delta_rule else (512, 8, 1024, 16)
    report = explain(fn, sizes, tuning=Tuning())
    assert in_chunks(report) == ["forward", "backward"]
    assert report.saved_bytes < 4 * math.prod(sizes) / 3


@pytest.mark.parametrize(("policy", "states"), [("state", 36), ("sqrt", 6), (5, 5)])
def test_a_checkpoint_policy_keeps_its_meaning(policy, states):
    report = explain(samples.channel_decay, (36, 2, 8, 8), "reference", checkpoint=policy)
    assert "chunk_tapes" not in report.stages
    assert report.saved_bytes // (4 * 2 * 8 * 8) == states


def stencil(h, xs):
    for x in xs:
        h = (h.roll(1, 1) + x[:, None]).tanh()
    return h


def cell(h, xs):
    for x in xs:
        h = (h @ h.new_ones(32, 32) + x[:, None]).tanh()
    return h


def ragged(h, xs):
    for t, x in enumerate(xs):
        h = (h + (x * torch.arange(t + 1).sum())[:, None]).tanh()
    return h


def pairs(h, xs):
    for x in xs:
        h = h + (h[:, :, None] - h[:, None]).sin().mean(2) * x[:, None]
    return h


@pytest.mark.parametrize("fn", [stencil, cell, ragged, pairs])
def test_a_step_that_is_costly_or_irregular_is_not_repeated(fn):
    args = torch.randn(4, 32, requires_grad=True), torch.randn(16, 4)
    report = tritongrad.explain(compiler()(fn), *args)
    assert "chunk_tapes" not in report.stages
    assert not in_chunks(report)


# Values


def test_odd_widths_and_left_over_steps():
    agree_as_ptx(samples.channel_decay, samples.arguments(samples.channel_decay, (11, 2, 40, 24)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "sizes", "dtype"),
    [
        (samples.mamba, (8, 2, 70, 16), torch.bfloat16),
        (samples.rwkv, (8, 2, 64, 64), torch.float32),
        (samples.delta_rule, (8, 3, 24, 12), torch.float32),
        (samples.normalized_attention, (8, 3, 16, 16), torch.float64),
        (samples.projected, (8, 2, 48, 8), torch.float16),
        (samples.oscillators, (8, 3, 20, 6), torch.float32),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_variants_match_eager(fn, sizes, dtype):
    agree_as_ptx(fn, samples.arguments(fn, sizes, dtype))


@pytest.mark.parametrize("fn", samples.SHAPES)
@pytest.mark.slow
def test_second_derivatives(fn):
    args = samples.arguments(fn, (9, 2, 5, 4), torch.float64)
    assert "chunk_tapes" in tritongrad.explain(compiler("reference")(fn), *args).stages
    oracle.agree(compiler("reference"), fn, args, order=2)


def decay(xs, bs, rates):
    h, ys = xs.new_zeros(rates.shape), []
    for x, b in zip(xs, bs, strict=True):
        h = rates * h + x[:, None] * b
        ys.append(h.sum(1))
    return torch.stack(ys)


def decay_backwards(xs, bs, rates):
    def step(h, row):
        h = rates * h + row[0][:, None] * row[1]
        return h, h.sum(1)

    return tritongrad.scan(step, xs.new_zeros(rates.shape), (xs, bs), reverse=True)


def decay_arguments(steps, width=24, requires_grad=True):
    shapes = (steps, width), (steps, 8), (width, 8)
    return [torch.rand(shape, requires_grad=requires_grad) for shape in shapes]


@pytest.mark.slow
def test_second_derivatives_as_ptx():
    agree_as_ptx(decay, decay_arguments(8), order=2)


@pytest.mark.slow
def test_backward_finds_the_maximum_of_a_sum_that_it_computes_again():
    def centred(xs, bs, rates):
        h, ys = rates.cos(), []
        for x, b in zip(xs, bs, strict=True):
            h = rates * h + 0.1 * (h * b).sum(1, keepdim=True) + x[:, None] * b
            h = h - 0.3 * h.amax(1, keepdim=True)
            ys.append(h.sum(1))
        return torch.stack(ys)

    agree_as_ptx(centred, decay_arguments(8))


@pytest.mark.slow
def test_a_reversed_loop():
    agree_as_ptx(decay_backwards, decay_arguments(10))


@pytest.mark.slow
def test_symbolic_sizes():
    calls = [decay_arguments(*sizes) for sizes in [(13, 24), (12, 30), (3, 24)]]
    agree_as_ptx(decay, *calls, dynamic=True)


def test_a_check_of_an_index_leaves_a_loop_that_is_cut_into_chunks():
    """With symbolic sizes, nothing says that `unused` is as long as `xs`."""

    def fn(xs, unused, start):
        state, ys = start, []
        for t in range(len(xs)):
            x, _ = xs[t], unused[t]  # only the check of its index is left
            state = 0.7 * state + x[:, :, None]
            ys.append(state.mean(2).softmax(1))
        return torch.stack(ys)

    xs, start = torch.randn(9, 5, 6, requires_grad=True), torch.randn(5, 6, 8, requires_grad=True)
    unused, compile = torch.rand(11, 5), compiler("reference", dynamic=True)
    assert "chunk_tapes" in tritongrad.explain(compile(fn), xs, unused, start).stages
    oracle.agree(compile, fn, (xs, unused, start))
    with pytest.raises(IndexError):
        compile(fn)(xs, unused[:7], start)


@pytest.mark.slow_kernels
@pytest.mark.parametrize("fn", [decay, decay_backwards])
@pytest.mark.slow
def test_symbolic_lengths_on_a_cpu(fn):
    calls = [decay_arguments(steps) for steps in (13, 12, 3)]
    compile = compiler("cpu", dynamic=True)
    assert "chunk_tapes" in tritongrad.explain(compile(fn), *calls[0]).stages
    oracle.agree(compile, fn, *calls)


def test_a_loop_with_no_gradient_keeps_the_order_of_its_sums():
    """Any other order of these terms overflows. An infinity and a NaN stay in their own rows."""
    xs, bs, rates = decay_arguments(9, requires_grad=False)
    bs[:], rates[:] = torch.eye(8)[0], 1
    xs[:, 0] = 3e38 * torch.tensor([-1, 0, 0, 0, 1, 1, -1, -1, 1])
    xs[5, 1], xs[2, 2] = math.inf, math.nan
    agree_as_ptx(decay, (xs, bs, rates), directions=["forward"])


# Machine code


@pytest.mark.slow
@pytest.mark.parametrize(("name", "target"), [("selective_scan", 1100), ("linear_attention", 2600)])
def test_a_step_has_few_barriers(name, target):
    timeline = machine_code.of_benchmark(name)
    assert timeline.device_microseconds <= target
    for kernel in machine_code.loops(timeline):
        assert kernel.opcodes["BAR"] <= 6 * Tuning().chunk_steps
        assert not kernel.spilled
    assert max(x.programs for x in timeline.kernels) <= 2**15  # those that sum the partial results


@pytest.mark.slow
def test_half_types_compile_for_amd(checked_kernels):
    args = [x.bfloat16() for x in decay_arguments(8, width=64)]
    report = tritongrad.explain(compiler("triton:gfx942")(decay), *args)
    assert in_chunks(report) == ["forward", "backward"]
