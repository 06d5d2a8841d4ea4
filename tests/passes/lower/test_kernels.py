"""What the kernels are: their schedules, their counts, and sizes that need many programs."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritongrad
from support import kernel_audit, oracle, workloads
from support.samples import programs
from support.samples.programs import arguments
from support.targets import NOT_BY_THREAD, TRITON, leaf, rand
from support.workloads import audit_step
from tritongrad.driver.compiled import CompiledFunction
from tritongrad.ir import kernel
from tritongrad.options import Options


def name_of(program):
    return program.__name__


@pytest.mark.parametrize("size", [(4, 3, 5), (3, 37, 20)], ids=str)
@pytest.mark.parametrize("program", programs.ALL, ids=name_of)
def test_programs_match_eager(target, program, size):
    target.agree(program, arguments(program, *size))


@pytest.mark.parametrize("program", programs.ROW_WISE, ids=name_of)
def test_a_loop_over_independent_rows_is_one_kernel_each_way(program):
    report = TRITON.explain(program, *arguments(program, 6, 256, 32, torch.float32))
    assert [(s.direction, s.schedule) for s in report.schedules] == [
        ("forward", "resident"),
        ("backward", "resident"),
    ]
    loops = [x for x in report.launches if re.search("scan|while", x.name)]
    assert len(loops) == 2 and all(x.grid[0] > 1 for x in loops)
    assert not any(x.in_host_loop for x in report.launches) and not report.externs


@pytest.mark.slow
@pytest.mark.parametrize("program", programs.ROW_WISE[:-1], ids=name_of)
def test_a_scan_costs_the_same_few_calls_at_every_length(program):
    compiled, counts = TRITON.compile(program), set()
    # The host must learn whether that one skipped every step, as its weights then get None.
    waits = 1 if program is programs.joined_rnn else 0
    for steps in (3, 16, 33):
        audit = audit_step(compiled, arguments(program, steps, 4, 16, torch.float32))
        counts.add(len(audit.launches) + audit.torch_ops.total())
        assert audit.syncs == waits
    assert len(counts) == 1 and counts.pop() <= 12


def unbound_gates(layer, state, x):
    a, b, c = (layer(state) + x.repeat(1, 3)).view(-1, 3, 32).unbind(1)
    return torch.lerp(state, (c * a.sigmoid()).tanh(), b.sigmoid())


CELLS = {  # a layer, the shape of the state, and a step
    "GRUCell": (lambda: nn.GRUCell(32, 64), (20, 64), lambda cell, h, x: cell(x, h)),
    "unbind": (lambda: nn.Linear(32, 96), (20, 32), unbound_gates),
    "cat": (
        lambda: nn.LSTMCell(32, 32),
        (20, 64),
        lambda cell, s, x: torch.cat(cell(x, s.chunk(2, 1)), 1),
    ),
    "stack": (
        lambda: nn.LSTMCell(32, 32),
        (2, 20, 32),
        lambda cell, s, x: torch.stack(cell(x, tuple(s))),
    ),
}


@pytest.mark.parametrize("style", CELLS)
def test_a_cell_is_one_kernel_however_its_gates_are_split(target, style):
    make, shape, step = CELLS[style]
    layer, args = make(), (torch.randn(shape), rand(2, 20, 32, dtype=torch.float32))

    def fn(state, xs):
        return tritongrad.scan(lambda state, x: (step(layer, state, x), None), state, xs)[0]

    target.agree(fn, args)
    assert [s.schedule for s in TRITON.explain(fn, *args).schedules] == ["resident"] * 2


def test_the_trip_count_is_a_run_time_value():
    reports = [TRITON.explain(programs.lstm, *arguments(programs.lstm, n, 4, 16)) for n in (4, 999)]
    short, long = ({k: v for k, v in x.kernels.items() if "_scan_" in k} for x in reports)
    assert len(short) == 2 and short == long


@pytest.mark.parametrize(
    "program", [programs.newton, programs.adaptive_ode, programs.sinkhorn], ids=name_of
)
def test_a_while_reads_the_host_once(program):
    audit = audit_step(TRITON.compile(program), arguments(program, 5, 4, 6))
    assert audit.syncs == 1 and len(audit.launches) + audit.torch_ops.total() <= 12


@pytest.mark.parametrize("sign", [1, -1])
def test_which_inputs_a_while_has_used_is_read_with_its_count(sign, audit):
    def fn(x, w):
        while x.abs().max() > 0.1:
            x = x * w if x.sum() > 0 else x / 2
        return x

    x, w = leaf([sign, 2 * sign]), leaf([0.5, 0.25])
    TRITON.compile(fn)(x, w).sum().backward()
    assert audit.syncs == 1 and (w.grad is None) == (sign < 0)


def test_a_while_with_no_gradient_never_reads_the_host():
    with torch.no_grad():
        assert TRITON.explain(programs.newton, *arguments(programs.newton, 5, 4, 6)).host_reads == 0


@pytest.mark.slow_kernels
@pytest.mark.parametrize(
    ("program", "size", "schedule", "reason"),
    [
        (programs.sinkhorn, (3, 64, 64), "single", "coupled"),
        (programs.sinkhorn, (3, 300, 300), "stepped", "too many for one program"),
        (programs.wave, (3, 70, 70), "stepped", "registers"),
        (programs.lstm, (2, 3, 256), "stepped", "on chip"),
        (programs.substeps, (2, 300, 300), "resident", "independent"),
    ],
)
def test_other_schedules(target, program, size, schedule, reason):
    args = arguments(program, *size)
    first = TRITON.explain(program, *args).schedules[0]
    assert first.schedule == schedule and reason in first.reason
    target.agree(program, args)


def test_a_lookups_gradient_does_not_cost_its_table_on_each_trip():
    def loop_bytes(rows):
        tokens, _, wh = arguments(programs.token_rnn, 8, 4, 16)
        args = tokens, rand(rows, 16), wh
        audit = audit_step(TRITON.compile(programs.token_rnn), args, kernel_audit.interpreting)
        return [x.bytes_loaded + x.bytes_stored for x in audit.launches if "map" not in x.name]

    assert loop_bytes(50) == loop_bytes(5000)


LARGE = {
    "rows": (lambda x: F.layer_norm(x.softmax(1), x.shape[1:]), (70, 100)),
    "long_rows": (lambda x: x.log_softmax(1), (2, 9000)),
    "columns": (lambda x: x - x.mean(0), (300, 70)),
    "everything": (lambda x: (x * x).sum() + x.amax(), (3, 70, 50)),
    "shifts": (lambda x: torch.cat([x[:, 1:], x[:, :7].exp()], 1).flip(0), (40, 1100)),
    "reshapes": (lambda x: x.transpose(0, 2).reshape(-1, 35).sin().sum(1), (10, 7, 50)),
    "lookups": (lambda x: x[torch.arange(3000) % 7].sin(), (9, 3)),
    "loss": (lambda x: F.cross_entropy(x, torch.arange(100) % 70), (100, 70)),
}


@pytest.mark.parametrize("name", LARGE)
def test_tensors_that_take_several_programs_or_blocks(target, name):
    fn, shape = LARGE[name]
    target.agree(fn, (rand(*shape),))


def test_a_chain_with_row_reductions_is_one_kernel():
    def fn(x, gate):
        y = x * F.silu(gate)
        return (y * torch.rsqrt(y.square().mean(-1, keepdim=True) + 1e-6)).softmax(-1)

    assert len(TRITON.explain(fn, torch.randn(64, 512), torch.randn(64, 512)).launches) == 1


def test_offsets_past_two_billion_are_64_bit():
    x = torch.empty(2**20, 2**12, device="meta")
    (source,) = tritongrad.explain(
        tritongrad.compile(torch.sin, target="triton"), x
    ).kernels.values()
    assert "tl.int64" in source


def test_the_source_names_the_users_values_and_lines():
    report = TRITON.explain(programs.gated, *arguments(programs.gated, 3, 2, 4))
    source = report.kernels["forward_scan_0"]
    assert re.search(r"# programs.py:\d+: gate = torch.sigmoid\(x \* gain \+ h\)\n", source)
    assert "gate = tl.sigmoid(" in source and "decay = tl.load(decay_ptr" in source


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_matmuls_in_a_loop_use_tl_dot(dtype):
    args = arguments(programs.lstm, 2, 20, 64, dtype)
    audit = audit_step(
        CompiledFunction(programs.lstm, Options(target="triton"), NOT_BY_THREAD), args
    )
    loops = [launch for launch in audit.launches if "scan" in launch.name]
    # Full float32 is owed unless torch allows TF32, and that rules out tensor cores.
    assert [launch.longest_warp.mma > 0 for launch in loops] == [dtype == torch.bfloat16] * 2


@pytest.mark.parametrize("arch", ["sm_80", "gfx942", "gfx1100"])
def test_other_architectures(arch):
    compiled = tritongrad.compile(programs.norm_gru, target=f"triton:{arch}")
    args = arguments(programs.norm_gru, 2, 20, 16, torch.float32)
    launches = audit_step(compiled, args, kernel_audit.interpreting).launches
    assert len(workloads.plan_of(compiled, args).compile(arch)) == len(launches)


@pytest.mark.parametrize("size", [3, 32])
def test_a_carry_that_is_transposed_on_every_trip(target, size):
    def fn(covariance, noise):
        return tritongrad.scan(lambda c, q: ((c + c.T.sin()) / 2 + q, None), covariance, noise)[0]

    target.agree(fn, (rand(size, size), rand(3, size, size)))


@pytest.mark.parametrize("watch", [kernel_audit.watch, kernel_audit.interpreting])
def test_a_transposed_carry_that_starts_from_no_load(watch):
    def fn(xs):
        c, seen = torch.eye(32), torch.eye(32) > 0
        for x in xs:
            c, seen = (c.T + x[:, None] * x).sin(), seen.T | (x > 1)
        return c, seen

    def mixed(xs):
        c = torch.eye(32)
        for _ in xs:
            c = 0.5 * c + c.T.sin()
        return c * xs[0]

    with watch():
        for program in (fn, mixed):
            TRITON.agree(program, (rand(3, 32, dtype=torch.float32),), order=1)


@pytest.mark.parametrize("kind", ["outer", "constant", "counter"])
def test_an_output_of_the_loop_also_feeds_a_matmul_that_moves_before_it(target, kind):
    def fn(xs, start, w):
        h, ys = start, []
        for t, x in enumerate(xs):
            if kind == "counter":
                y = torch.as_tensor(t)
            else:
                y = start if kind == "outer" else torch.ones_like(x)
            ys.append(y)
            h = (torch.cat([y.to(x).expand_as(x), x], 1) @ w / 16 + h).sin()
        return torch.stack(ys), h

    args = (rand(*shape, dtype=torch.float32) for shape in [(4, 16, 65), (16, 65), (130, 65)])
    target.agree(fn, tuple(args), order=1)


def test_a_state_that_all_rows_share_is_not_computed_once_for_each_element():
    def fn(shared, xs):
        return tritongrad.scan(lambda c, x: (c / 2 + c.T.sin(), x.relu()), shared, xs)

    args = torch.randn(32, 32), torch.randn(3, 32, 64)
    with kernel_audit.executing() as launches:
        torch.testing.assert_close(TRITON.compile(fn)(*args), fn(*args))
    assert [launch.grid for launch in launches] == [(2, 1, 1)]


def test_an_inner_loops_tape_is_written_between_two_barriers():
    """Without the first, a warp could overwrite what another still reads from the last step."""

    def fn(xs):
        h = xs[0]
        for x in xs:
            for _ in range(9):
                h = (h + x).sin()
        return h

    kernels = workloads.plan_of(TRITON.compile(fn, checkpoint="state"), (rand(20, 4, 64),)).kernels
    (backward,) = (x for x in kernels if x.scratch)
    (outer,) = (s for s in backward.body if isinstance(s, kernel.Repeat))
    order = [type(s) for s in outer.body if isinstance(s, kernel.Barrier | kernel.Repeat)]
    assert order == [kernel.Barrier, kernel.Repeat, kernel.Barrier, kernel.Repeat]


def mixed_both_ways(xs, bs, h):
    ys = []
    for x, b in zip(xs, bs, strict=True):
        columns, rows = h.sum(1, keepdim=True), h.sum(2, keepdim=True)
        h = 0.9 * h + x[:, :, None] * (b[:, None] - 0.01 * columns) - 0.01 * rows * b[:, None]
        ys.append((h * b[:, None]).sum(2))
    return torch.stack(ys)


@pytest.mark.slow
def test_outputs_that_are_computed_from_tapes_alone_do_not_multiply_the_grid(target):
    """Each further program would repeat the whole recurrence."""
    args = rand(5, 3, 12), rand(5, 3, 12), rand(3, 12, 12)
    oracle.agree(lambda fn: target.compile(fn, checkpoint="state"), mixed_both_ways, args)
    compiled = tritongrad.compile(mixed_both_ways, target="triton", checkpoint="state")
    report = tritongrad.explain(compiled, rand(5, 64, 64), rand(5, 64, 64), rand(64, 64, 64))
    assert [x.grid for x in report.launches if "_scan_" in x.name] == [(64,), (64,)]
