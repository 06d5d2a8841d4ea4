"""Kernels that are laid out by thread: who gets one, what it computes, and what its code holds."""

import math

import pytest
import torch

import tritongrad
from support import kernel_audit, machine_code, oracle, workloads
from support.targets import TRITON, allowing_tf32
from tritongrad.driver.compiled import CompiledFunction
from tritongrad.ir import kernel
from tritongrad.options import Options
from tritongrad.passes.lower.threads import team
from tritongrad.runtime import verdicts
from tritongrad.tuning import Tuning

slow = pytest.mark.slow


def compiler(target="triton:sm_90", dynamic=None, **tuning):
    options = Options(target=target, fullgraph=True, dynamic=dynamic)
    return lambda fn: CompiledFunction(fn, options, Tuning(gpu_min_thread_matrix_lanes=0, **tuning))


def loops_of(compiled, args):
    kernels = workloads.plan_of(compiled, args).kernels
    return [x for x in kernels if "scan" in x.name or "while" in x.name]


def rnn(xs, w):
    h = torch.zeros_like(xs[0])
    for x in xs:
        h = torch.tanh(x + h @ w)
    return h


def empty(*shapes, dtype=torch.float32):
    return [torch.empty(shape, dtype=dtype, requires_grad=True) for shape in shapes]


# Which loops


@pytest.mark.parametrize(
    ("rows", "width", "dtype", "programs"),
    [
        (64, 24, torch.float32, 64),
        (264, 64, torch.bfloat16, 264),
        (265, 64, torch.bfloat16, None),  # two rows for each multiprocessor, and one more
        (1000, 64, torch.float32, 1000),  # the usual tiles have a row a program too
        (64, 16, torch.float32, None),
    ],
    ids=str,
)
def test_each_row_gets_a_program_while_there_are_multiprocessors(rows, width, dtype, programs):
    args = empty((9, rows, width), (width, width), dtype=dtype)
    loops = loops_of(TRITON.compile(rnn), args)
    assert [x.is_by_thread for x in loops] == [bool(programs)] * 2
    assert not programs or all(x.grid == [(programs, 1)] for x in loops)


def test_allowing_tf32_does_not_leave_multiprocessors_idle():
    with allowing_tf32():
        report = TRITON.explain(rnn, *empty((9, 64, 64), (64, 64)))
    assert [x.grid for x in report.launches if "_scan_" in x.name] == [(64,), (64,)]


def test_a_loop_that_reads_a_matrix_on_each_iteration_is_not_offered_one():
    def chain(h, ws):
        for w in ws:
            h = torch.logsumexp(h[:, :, None] + w, 1)
        return h

    plan = workloads.plan_of(TRITON.compile(chain), empty((8, 32), (9, 8, 32, 32)))
    assert not plan.report.rejected and not any(x.is_by_thread for x in plan.kernels)


def test_an_output_that_the_state_does_not_reach_is_stored_by_its_own_row():
    """Backward stacks `f * h`, which it computes from tapes alone."""

    def gated(xs, w, u):
        h = torch.zeros_like(xs[0])
        for x in xs:
            f = torch.sigmoid(x + h @ w)
            h = torch.lerp(h, torch.tanh(x + (f * h) @ u), f)
        return h

    loops = loops_of(TRITON.compile(gated), empty((9, 48, 48), (48, 48), (48, 48)))
    assert [x.is_by_thread for x in loops] == [True, True]


# What they compute


def bottleneck(xs, down, up):
    """Vectors of two lengths, and reductions to a scalar."""
    h, hs = xs[0], []
    for x in xs.flip(0):
        a, b = (h @ down).chunk(2, 1)
        h = torch.tanh(x + (a.sigmoid() * b) @ up).softmax(1)
        hs.append(h)
    return torch.stack(hs)


def many_gates(xs, w):
    """More vectors cross between threads than an element has neighbours."""
    h = xs[0]
    for x in xs:
        a, b, c, d, e = (h @ w).chunk(5, 1)
        h = torch.tanh(a.sin() + b.cos() * c + d * e.tanh() + x)
    return h


def plastic(xs, w):
    """The matrix is a carry, is reduced both ways, and is a result. It is not taped."""
    xs, w = xs.detach(), w.detach()
    h = xs[0, 0]
    for x in xs[:, 0]:
        w = w + 0.1 * x[:, None] * h.tanh()
        if x.sum() > 0:
            w = w * 0.9
        h = (w * h).mean(1) + (w * x[:, None]).amax(0)
    return h, w


def best_paths(xs, w):
    """Integers and booleans cross between threads too, and so does a position."""
    score, states = xs[0], torch.zeros_like(xs[0], dtype=torch.int64)
    for x in xs:
        alive = score > -0.5
        score, best = torch.where(alive[:, :, None], score[:, :, None] + w, w).max(1)
        score, states = score + x, states.gather(1, best) * 3 + best
    return score, states


def growing_mask(xs, w):
    """A count that is reduced from positions alone masks a matrix."""
    h, i = xs[0], torch.arange(len(w))
    for t in range(len(xs)):
        counts = (i[:, None] + 2 * i < 9 * t + 20).sum(0)
        h = (torch.where(i < counts[:, None], w, 0.0) * h[:, :, None]).sum(1).tanh() + xs[t]
    return h


CASES = {
    growing_mask: lambda n: [(3, 2, n), (n, n)],
    bottleneck: lambda n: [(3, 2, n), (n, 6), (3, n)],
    many_gates: lambda n: [(3, 2, n), (n, 5 * n)],
    plastic: lambda n: [(4, 1, n), (n, n)],
    best_paths: lambda n: [(3, 2, n), (n, n)],
}


def arguments(fn, width, dtype=torch.float32):
    first, *weights = (torch.randn(shape) for shape in CASES[fn](width))
    return [x.to(dtype).requires_grad_() for x in (first, *(w / len(w) ** 0.5 for w in weights))]


@pytest.mark.parametrize(
    ("fn", "width", "dtype"),
    [
        (many_gates, 21, torch.float32),
        pytest.param(bottleneck, 100, torch.float32, marks=slow),
        pytest.param(bottleneck, 3, torch.float64, marks=slow),
        pytest.param(plastic, 33, torch.float32, marks=slow),
        pytest.param(growing_mask, 24, torch.float32, marks=slow),
        pytest.param(best_paths, 12, torch.float32, marks=slow),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_it_matches_eager(fn, width, dtype, audit):
    args = arguments(fn, width, dtype)
    compiled = compiler()(fn)
    oracle.agree(lambda _: compiled, fn, args)
    assert loops_of(compiled, args)[0].is_by_thread


@slow
@pytest.mark.parametrize(
    ("width", "stride", "pairs"), [(22, 22, True), (21, 22, False), (22, 23, False)]
)
def test_half_types_are_loaded_in_pairs_where_those_are_whole(width, stride, pairs, audit):
    def fn(xs, w):
        return rnn(xs[:, :, :width], w)

    args = torch.randn(3, 2, stride).half(), (torch.randn(width, width) / 5).half()
    compiled = compiler()(fn)
    oracle.agree(lambda _: compiled, fn, args)
    (loop,) = loops_of(compiled, args)
    assert loop.is_by_thread and ("%side" in kernel.to_text(loop)) == pairs


@slow
def test_second_derivatives_and_any_length(audit):
    def call(steps, rows):
        return [(torch.randn(x) / 5).requires_grad_() for x in ((steps, rows, 24), (24, 24))]

    oracle.agree(compiler(), rnn, call(3, 2), order=2)
    oracle.agree(compiler(dynamic=True), rnn, call(3, 2), call(1, 5))


def test_padding_and_other_rows_stay_clear_of_nan_and_infinity(audit):
    def scores(xs, w):
        alpha = xs[0]
        for x in xs:
            alpha = torch.logsumexp(alpha[:, :, None] + w, 1) + x
        return alpha

    xs, w = torch.randn(3, 4, 23), torch.randn(23, 23)
    xs[1, 0, 22], xs[0, 1], xs[1, 2, 0], w[:, 5] = math.nan, -math.inf, math.inf, -math.inf
    compiled = compiler()(scores)
    torch.testing.assert_close(compiled(xs, w), scores(xs, w), equal_nan=True)
    assert loops_of(compiled, (xs, w))[0].is_by_thread


def test_the_interpreter_runs_it():
    args = arguments(many_gates, 5)
    with kernel_audit.interpreting():
        oracle.agree(compiler("triton"), many_gates, args)


# What their code holds


@pytest.mark.parametrize(
    "label", ["crf", *(pytest.param(x, marks=slow) for x in ("lstm", "lstm:bf16", "token_rnn"))]
)
def test_an_iteration_has_few_barriers_and_shuffles(label):
    loops = machine_code.loops(machine_code.of_benchmark(label))
    assert len(loops) == 2
    for x in loops:
        assert x.opcodes["BAR"] <= 4 and x.opcodes["SHFL"] <= 10
        assert x.programs >= 64 and not x.spilled and not x.opcodes["LDG"]
        assert label != "lstm" or x.opcodes["BRA"] == 1


@slow
def test_barriers_do_not_grow_with_the_tapes():
    def barriers(count):
        def fn(xs, w):
            h, tapes = xs[0], []
            for x in xs:
                h = torch.tanh(x + h @ w)
                tapes.append(torch.cat([h * (i + 2) for i in range(count)], 1))
            return torch.stack(tapes)

        forward, _ = machine_code.loops(machine_code.of_call(fn, *empty((200, 8, 48), (48, 48))))
        assert forward.opcodes["STG"] >= count
        return forward.opcodes["BAR"]

    assert barriers(2) == barriers(8) <= 4


@slow
@pytest.mark.usefixtures("checked_kernels")
def test_a_layout_that_triton_does_not_keep_is_rejected(monkeypatch, tmp_path):
    """A sum across warps stands for a Triton that has put an element's neighbours there."""
    monkeypatch.setenv("TRITONGRAD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(verdicts, "_known", {})
    for width in (16, 48):  # one warp, and several
        args = torch.empty(9, 8, width), torch.empty(width, width)
        assert not tritongrad.explain(compiler()(rnn), *args).rejected

    def across_warps(self, kind, x, count, apart):
        groups = [*map(self._axis, (count, self.threads.count // count))]
        total = self.tiles.reduce(kind, self.reshape(x, groups), groups[0])
        return self.reshape(self.tiles.expand(total, groups), x.axes)

    monkeypatch.setattr(team.Team, "_reduce_in_warp", across_warps)
    report = tritongrad.explain(compiler()(rnn), *args)
    (rejected,) = report.rejected
    assert "within threads" in rejected.plan and "barriers" in rejected.reason
    assert [x.schedule for x in report.schedules] == ["resident"]
