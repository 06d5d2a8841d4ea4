"""The benchmark programs and their variants: right when small, and few kernels when large."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import tritongrad
from support import kernel_audit, oracle, workloads
from support.samples.variants import VARIANTS
from support.targets import TRITON, Target, rand
from tritongrad.runtime.launch import Launcher

RESIDENT = "lstm", "norm_gru", "spiking", "selective_scan", "crf", "token_rnn"
STEPPED = "wave", "heat", "kepler"  # at their large sizes


def schedules(plan):
    return [s.schedule for s in plan.report.schedules]


def per_step(plan):
    return sum(launch.in_host_loop for launch in plan.report.launches)


def matches_eager(name, size, target="triton", compiled=None, watch=kernel_audit.watch):
    with watch() as audit:
        compile = (lambda _: compiled) if compiled else Target(target).compile
        oracle.agree(compile, *workloads.make(name, size))
    return audit


def loop_launches(audit):
    return sum("scan" in launch.name or "while" in launch.name for launch in audit.launches)


def audited_step(name, size="tiny", watch=kernel_audit.watch):
    fn, args = workloads.make(name, size)
    return workloads.audit_step(TRITON.compile(fn), args, watch)


@pytest.mark.parametrize(
    ("name", "target"),
    [(name, "triton") for name in (*workloads.NAMES, *VARIANTS)]
    + [(name, "cpu") for name in ("gru", "agents", "delta_rule", "advantages")],
)
def test_it_matches_eager(name, target):
    matches_eager(name, "tiny", target)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*workloads.NAMES, *VARIANTS])
def test_it_matches_eager_in_the_interpreter(name):
    matches_eager(name, "tiny", watch=kernel_audit.interpreting)


@pytest.mark.parametrize("name", RESIDENT)
def test_a_counted_loop_makes_the_same_few_calls_at_any_length(name):
    steps, *rest = workloads.sizes(name)["tiny"]
    short, long = (audited_step(name, (n, *rest)) for n in (3, steps))
    assert short.calls == long.calls <= 12 and short.syncs == long.syncs == 0


@pytest.mark.parametrize("name", workloads.WHILES)
def test_a_while_makes_few_calls_once_its_tape_has_its_size(name):
    audit = audited_step(name)
    assert audit.calls <= 12 and audit.syncs == 1


def test_a_stencil_makes_at_most_three_calls_a_step():
    audit, plan = audited_step("wave"), workloads.plan("wave")
    assert audit.calls <= 6 and audit.syncs == plan.report.host_reads == 0
    assert per_step(plan) == 2 and plan.calls - per_step(plan) <= 6


@pytest.mark.parametrize("size", ["tiny", (512, 256)], ids=str)
@pytest.mark.slow
def test_a_memory_bound_chain_moves_few_bytes(size):
    audit = audited_step("gated_norm", size, kernel_audit.interpreting)
    assert audit.calls <= 6 and audit.syncs == 0
    assert audit.bytes_moved <= 1.3 * workloads.least_bytes(*workloads.make("gated_norm", size))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*workloads.NAMES, *VARIANTS])
def test_the_counts_hold_at_the_large_size(name):
    plan = workloads.plan(name)
    has_while = any(s.kind == "while" for s in plan.report.schedules)
    # A loop that runs parallel in time is four kernels in the place of one.
    further = 3 * sum("parallel in time" in s.reason for s in plan.report.schedules)
    assert plan.calls - further <= (6 if name == "gated_norm" else 12) and not plan.report.externs
    assert plan.report.host_reads == has_while
    assert per_step(plan) == (2 if name in STEPPED else 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", RESIDENT)
def test_a_resident_loops_grid_grows_with_its_batch(name, dtype):
    steps, batch, *rest = workloads.sizes(name)["gpu"]
    batch *= 2 if name == "selective_scan" else 1  # up to there, its blocks grow instead
    small, large = (workloads.plan(name, (steps, n, *rest), dtype) for n in (batch, 4 * batch))
    assert schedules(small) == schedules(large) == ["resident"] * 2 and large.calls <= 12
    assert [4 * x.grid[0] for x in small.loops] == [x.grid[0] for x in large.loops]


@pytest.mark.parametrize("name", ["agents", "advantages"])
def test_symbolic_sizes_keep_a_loop_in_one_kernel(name):
    compiled = TRITON.compile(workloads.make(name, "tiny")[0], dynamic=True)
    assert loop_launches(matches_eager(name, "tiny", compiled=compiled)) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("crf", [(3, 2, n) for n in (5, 7, 8, 9)]),
        ("alignment", [(3, 2, n) for n in (5, 7, 8, 70)]),
        ("adaptive_ode", [(n, 0.05) for n in (5, 7, 8, 9)]),
    ],
)
def test_coupled_state_of_a_symbolic_size_stays_in_one_kernel(name, sizes):
    compiled, kernels = TRITON.compile(workloads.make(name, "tiny")[0]), []
    for size in sizes:
        audit = matches_eager(name, size, compiled=compiled)
        assert loop_launches(audit) == 2
        kernels.append({launch.ptx for launch in audit.launches})
    assert kernels[1] == kernels[2] != kernels[3]  # one plan for each power of two


def test_segments_save_a_tenth_of_the_state_in_one_kernel_each_way():
    steps, batch, channels, width = workloads.sizes("selective_scan")["gpu"]
    plan = workloads.plan("selective_scan", checkpoint="sqrt")
    assert plan.report.saved_bytes < steps * batch * channels * width * 4 / 10
    assert schedules(plan) == ["resident"] * 2 and len(plan.loops) == 2 and plan.calls <= 12


@pytest.mark.parametrize(
    ("name", "width", "dtype"),
    [("lstm", 256, torch.float32), ("norm_gru", 512, torch.bfloat16), ("gru", 1024, torch.float32)],
    ids=str,
)
def test_a_wide_cell_steps_over_one_matmul_and_one_kernel(name, width, dtype):
    plan = workloads.plan(name, (1024, 64, width), dtype)
    assert schedules(plan) == ["stepped"] * 2 and "weights" in plan.report.schedules[0].reason
    assert per_step(plan) == 2 and plan.report.host_reads == 0
    for host in plan.report.host.values():
        trip = [line for line in host.splitlines() if line.startswith(" " * 8)]
        assert sum("matmul" in line for line in trip) == 1


def test_a_cell_too_wide_to_hold_streams_its_weights():
    size = 2, 2, 128
    held, streamed = (workloads.plan("lstm", x) for x in ((2, 2, 64), size))
    assert schedules(held) == schedules(streamed) == ["resident"] * 2
    assert not any(x.scratch for x in held.kernels) and streamed.kernels[0].scratch
    matches_eager("lstm", size)


@pytest.mark.parametrize(("name", "size"), [("burgers", (3, 3, 200)), ("heat", (3, 40))])
def test_state_that_is_read_at_a_shift_goes_through_memory(name, size, audit):
    assert all(x.scratch for x in workloads.plan(name, size).kernels if "scan" in x.name)
    TRITON.agree(*workloads.make(name, size))


@pytest.mark.slow
def test_a_stepped_loops_carries_take_turns_in_a_few_buffers():
    """A field is read for two iterations after it is made, so the fourth can reuse it."""
    size = 4, 66
    assert "for _ in range(3))" in workloads.plan("wave", size).report.host["forward"]
    matches_eager("wave", size)


def test_a_field_and_its_interior_share_a_kernel(target):
    def fn(u):
        return u[1:-1, 1:-1].sin() * u[2:, 2:], u.cos(), (u[1:] - u[:-1]).square().sum(1)

    u = rand(35, 33)
    target.agree(fn, (u,))
    assert len(TRITON.explain(fn, torch.empty(512, 512)).launches) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "arch"),
    [
        ("lstm", torch.bfloat16, "sm_90"),
        ("sinkhorn", torch.float32, "sm_90"),
        ("token_rnn", torch.bfloat16, "gfx942"),
    ],
    ids=str,
)
def test_large_kernels_compile_and_fit(name, dtype, arch):
    """A sample. `make bench-kernels` checks them all."""
    plan = workloads.plan(name, dtype=dtype, arch=arch)
    assert not [*plan.faults(arch)]
    assert any(x.tensor_cores for x in plan.compile(arch)) == (arch == "gfx942")


@pytest.mark.parametrize(
    ("dtype", "precision", "option"),
    [
        (torch.float32, "highest", 'input_precision="ieee"'),
        (torch.float32, "high", 'input_precision="tf32"'),
        (torch.float64, "high", "out_dtype=tl.float64"),
    ],
    ids=str,
)
def test_tf32_is_used_only_where_torch_allows_it(dtype, precision, option):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        report = workloads.plan("lstm", (8, 4096, 32), dtype).report
    finally:
        torch.set_float32_matmul_precision(before)
    dots = [x for text in report.kernels.values() for x in text.splitlines() if "tl.dot(" in x]
    assert dots and all(option in line for line in dots)


def two_batch_axes(h, xs, w):
    def settle(change, h):
        following = torch.tanh(h @ w / 9 + xs[0]) - h.mean(-1, keepdim=True) / 4
        return (following - h).abs().amax().detach(), following

    h = tritongrad.while_loop(lambda change, h: change > 0.3, settle, (h.new_ones(()), h))[1]
    return tritongrad.scan(lambda h, x: ((h @ w).sin() + x, h.sum()), h, xs, reverse=True)


def small_matrices(h, xs, w):
    def step(s, x):
        s = torch.tanh(w[:3, :3] @ s + x[..., :2] @ x[..., :2].mT)
        return s, (s @ x[..., 5:6]).flip(0)

    return tritongrad.scan(step, h[..., :3], xs)[1].flip(0).transpose(0, 1)


def shifts_after_a_branch(h, xs, w):
    def step(u, x):
        u = tritongrad.cond(x.sum() > 0, lambda: u.sin(), lambda: u * 0.5 + x)
        return u.roll(2, 1) - u.flip(1) / 2, u[:, 1:]

    u, ys = tritongrad.scan(step, h.flatten(1), xs.flatten(2))
    return u.roll(1, 1), ys


@pytest.mark.parametrize("fn", [two_batch_axes, small_matrices, shifts_after_a_branch])
def test_reshaped_loops_match_eager(fn, target):
    order = 2 if target.name == "reference" else 1
    target.agree(fn, (rand(2, 3, 16), rand(3, 2, 3, 16), rand(16, 16)), order=order)


CHAINS = {  # a function of a [8192, 1024] tensor and two vectors, and its kernels each way
    "layer_norm": (lambda x, w, b: F.layer_norm(x.sin(), w.shape, w, b), 1, 2),
    "siblings": (lambda x, w, b: (x.mean(1), x.amax(1), x.var(1)), 1, 1),
    "loss": (lambda x, w, b: (x - w).square().mean(), 2, 2),
    "gates": (lambda x, w, b: F.silu(x[:, :512]) * x[:, 512:], 1, 1),
    "transposed": (lambda x, w, b: x.T.contiguous().softmax(1), 1, 1),
}


@pytest.mark.parametrize("name", CHAINS)
def test_straight_line_code_fuses(name):
    fn, *expected = CHAINS[name]
    shapes = (8192, 1024), (1024,), (1024,)
    report = TRITON.explain(fn, *(torch.empty(x, device="meta").requires_grad_() for x in shapes))
    ways = [launch.direction for launch in report.launches]
    assert [ways.count("forward"), ways.count("backward")] == expected


def test_a_launcher_takes_tritons_dispatch_once_for_each_alignment():
    plan = workloads.plan("spiking")
    launcher = Launcher(plan.kernels[0], plan.report.launches[0].source, torch.device("cpu"))
    launcher.function = jit = mock.MagicMock()
    first = jit.__getitem__.return_value
    again = first.return_value.__getitem__.return_value
    memory = torch.empty(8)
    for start in (0, 4, 1, 0, 2):
        launcher.dispatch(7, [*[memory[start:]] * launcher.pointers, 9])
    assert (first.call_count, again.call_count) == (2, 3)
    first.return_value.__getitem__.assert_called_with((7, 1, 1))
