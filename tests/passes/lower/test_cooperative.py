"""The cooperative kernel of a wide cell: when it is planned, and that its programs stay in step."""

import dataclasses
import re
import threading

import pytest
import torch

import ptx_run
import tritongrad
from support import kernel_audit, machine_code, oracle
from support.samples import cooperative_cells as cells
from support.targets import NEEDS_GPU, allowing_tf32
from tritongrad.codegen.triton import ops
from tritongrad.ir import kernel
from tritongrad.ir.errors import VerifyError
from tritongrad.passes.lower.kernels.cooperative.exchanges import Exchanges
from tritongrad.passes.lower.kernels.indexing import Coordinate
from tritongrad.passes.lower.machine.gpu import GpuFacts
from tritongrad.targets import triton_checks
from tritongrad.tuning import Tuning

CELLS = [
    *(cells.rnn, cells.lstm, cells.reversed_gru, cells.reset_first_gru, cells.projected),
    *(cells.columns, cells.vector, cells.joined, cells.scored),
]
BOTH = ["cooperative"] * 2


def explain(fn, *size, dtype=torch.float32, tuning=Tuning(), **options):  # noqa: B008
    return tritongrad.explain(cells.compile(fn, tuning, **options), *cells.arguments(*size, dtype))


def schedules(report):
    return [x.schedule for x in report.schedules]


def cooperative_kernels(report):
    programs = report._compilation.programs.values()
    return [x for program in programs for x in program.lowered.kernels if x.cooperation]


def agrees(fn, *size, dtype=torch.float32, arch="sm_90", tuning=cells.EVERY_WIDTH, **options):
    """Returns the cooperative launches."""
    compiled = cells.compile(fn, tuning, target=f"triton:{arch}")
    with kernel_audit.executing(arch) as launches:
        oracle.agree(lambda _: compiled, fn, cells.arguments(*size, dtype), **options)
    found = [x for x in launches if x.is_cooperative]
    assert len(found) >= 2
    return found


# Planning


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "cooperative"), ({"mode": None}, "stepped"), ({"target": "triton:gfx942"}, "stepped")],
)
def test_only_a_mode_offers_it_and_only_on_nvidia(options, expected):
    assert schedules(explain(cells.rnn, 3, 16, 768, **options)) == [expected] * 2


def test_a_narrow_cell_keeps_its_own_kernel():
    assert schedules(explain(cells.rnn, 3, 16, 64)) == ["resident"] * 2


@pytest.mark.parametrize(("gpu", "room"), [("sm_90", 132), ("sm_75", 40)])
def test_no_more_programs_are_planned_than_the_gpu_holds(gpu, room):
    report = explain(cells.rnn, 2, 32, 600, dtype=torch.float16, target=f"triton:{gpu}")
    forward, backward = (x.cooperation.programs for x in cooperative_kernels(report))
    assert room // 2 < forward == backward <= room


@pytest.mark.parametrize("size", [(2, 1024, 512), (2, 16, 1200)], ids=["rows", "weights"])
def test_a_cell_that_is_too_large_for_the_whole_gpu_is_stepped(size):
    assert schedules(explain(cells.lstm, *size)) == ["stepped"] * 2


@pytest.mark.parametrize(
    ("rows", "width", "expected"), [(16, 1024, "cooperative"), (64, 512, "stepped")]
)
def test_the_same_products_are_left_to_the_library_if_they_are_of_many_rows(rows, width, expected):
    assert schedules(explain(cells.lstm, 2, rows, width))[0] == expected


@pytest.mark.usefixtures("checked_kernels")
def test_a_smaller_gpu_than_was_planned_for_rejects_it():
    forward, _ = cooperative_kernels(explain(cells.rnn, 2, 16, 768))
    small = dataclasses.replace(GpuFacts.named("sm_90"), multiprocessors=95)
    assert "its 96 programs wait" in triton_checks.check(forward, "", small, Tuning()).reason


@pytest.mark.parametrize("mix", [lambda h: h.roll(1, 1), lambda h: h.flip(0), torch.nn.Softmax(1)])
def test_a_cell_that_mixes_its_state_in_another_way_takes_another_plan(mix):
    def cell(xs, w):
        h = xs[0].cos()
        for x in xs:
            h = torch.tanh(x + h @ w[:, : len(w)]) + mix(h)
        return h

    assert "cooperative" not in schedules(explain(cell, 3, 20, 24, tuning=cells.EVERY_WIDTH))


@pytest.mark.parametrize("cell", CELLS)
def test_the_grid_barriers_of_an_iteration(cell):
    report = explain(cell, 3, 5, 20, tuning=cells.EVERY_WIDTH)
    assert schedules(report) == BOTH and not report.rejected
    for x in cooperative_kernels(report):
        count = sum(isinstance(s, kernel.GridBarrier) for s in kernel.walk(x.body))
        assert count == 1 + (cell in (cells.reset_first_gru, cells.projected))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "target"), [("", 16), (":bf16", 8)])
def test_the_wide_lstm_is_within_its_counts_and_its_estimate(dtype, target):
    timeline = machine_code.of_benchmark(f"wide_lstm{dtype}:reduce-overhead")
    assert len(timeline) <= 12 and timeline.device_microseconds <= 1000 * target
    found = [(x.programs, round(x.grid_barriers), x.spilled) for x in machine_code.loops(timeline)]
    assert found == [(96, 1, 0)] * 2


# Values


def test_an_lstm_matches_eager_and_orders_its_memory():
    for launch in agrees(cells.lstm, 3, 3, 12):
        order = re.findall(r"bar(?:rier)?\.(?:cta\.)?sync|\.release|\.acquire", launch.ptx)
        release, acquire = order.index(".release"), order.index(".acquire")
        assert "sync" in order[release - 1] and "sync" in order[acquire + 1] and release < acquire
        assert "ld.global.cg" in launch.ptx


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "size", "dtype", "arch"),
    [
        (cells.rnn, (3, 19, 20), torch.bfloat16, "sm_80"),
        (cells.reversed_gru, (4, 3, 20), torch.float32, "sm_90"),
        (cells.reset_first_gru, (3, 17, 12), torch.float16, "sm_90"),
        (cells.projected, (2, 4, 12), torch.float64, "sm_90"),
        (cells.columns, (3, 5, 20), torch.float32, "sm_80"),
        (cells.vector, (2, 1, 70), torch.bfloat16, "sm_90"),
        (cells.joined, (3, 2, 20), torch.float32, "sm_90"),
    ],
)
def test_a_cell_matches_eager(cell, size, dtype, arch):
    agrees(cell, *size, dtype=dtype, arch=arch)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_lstm_matches_eager_at_full_width(dtype):
    launches = agrees(cells.lstm, 2, 16, 768, dtype=dtype, tuning=Tuning())
    assert [x.grid for x in launches] == [(96, 1, 1)] * 2


@pytest.mark.slow
def test_tf32():
    with allowing_tf32():
        assert all("tf32" in x.ptx for x in agrees(cells.rnn, 3, 5, 40, tol=4e-3))


@pytest.mark.slow
def test_second_derivatives():
    assert len(agrees(cells.rnn, 3, 2, 12, order=2)) > 2


def test_the_interpreter_runs_the_programs_in_turn_and_leaves_no_thread():
    """Its calls change the length, to none at all, and the batch, past a block of rows."""

    def cell(xs, h, w):
        for x in xs:
            h = torch.tanh(x + h @ w)
        return h

    def args(steps, rows):
        xs, w = cells.arguments(steps, rows, 12)
        h = torch.randn(rows, 12)
        h[0, 0], h[1, 1] = torch.nan, torch.inf  # they must stay in their own rows
        return xs, h, w[:, :12].detach()

    compiled, threads = cells.compile(cell), threading.active_count()
    oracle.agree(lambda _: compiled, cell, args(2, 3), args(3, 4), args(2, 19), args(0, 4))
    assert schedules(tritongrad.explain(compiled, *args(5, 21))) == BOTH
    assert threading.active_count() <= threads


# Planted faults


def test_a_missing_grid_barrier_is_seen_by_the_verifier(monkeypatch):
    forward, _ = cooperative_kernels(explain(cells.rnn, 3, 2, 20, tuning=cells.EVERY_WIDTH))
    (loop,) = (s for s in forward.body if isinstance(s, kernel.Repeat))
    loop.body = [kernel.Barrier() if isinstance(s, kernel.Barrier) else s for s in loop.body]
    with pytest.raises(VerifyError, match="with no grid barrier since"):
        kernel.verify(forward)


def run_forward(orders=ptx_run.SCHEDULES):
    with kernel_audit.executing(schedules=orders), torch.no_grad():
        cells.compile(cells.rnn)(*cells.arguments(4, 2, 20))


def test_a_grid_barrier_that_does_not_wait_is_seen_by_the_executor(monkeypatch):
    hasty = ops.HELPERS["grid_barrier"].replace("< everyone", "< 0")
    monkeypatch.setitem(ops.HELPERS, "grid_barrier", hasty)
    with pytest.raises(ptx_run.OrderDependence):
        run_forward()


def test_one_slot_in_the_place_of_two_is_seen_by_the_executor(monkeypatch):
    stage = Exchanges.stage
    monkeypatch.setattr(Exchanges, "stage", lambda x, y, _, z: stage(x, y, Coordinate(), z))
    with pytest.raises(ptx_run.OrderDependence):
        run_forward()


def test_the_executor_refuses_more_programs_than_it_holds():
    with pytest.raises(ptx_run.OutOfResources):
        run_forward([ptx_run.Schedule(resident=2)])


# On a GPU


@NEEDS_GPU
@pytest.mark.usefixtures("interruptible")  # it ends the process if a kernel hangs
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("cell", CELLS)
def test_a_wide_cell_on_cuda(cell, dtype):
    with torch.device("cuda"):
        args, compiled = cells.arguments(9, 19, 300, dtype), cells.compile(cell)
    tolerance = 4 * oracle.TOLERANCE[dtype]  # eager rounds elsewhere, in each of nine steps
    oracle.agree(lambda _: compiled, cell, args, tol=tolerance)
    assert schedules(tritongrad.explain(compiled, *args)) == BOTH


@NEEDS_GPU
@pytest.mark.usefixtures("interruptible")
def test_a_long_run_on_cuda_gives_the_same_bits_every_time():
    """A stale read would be rare, and so would not repeat."""
    with torch.device("cuda"):
        args, compiled = cells.arguments(2000, 16, 256), cells.compile(cells.lstm)
    runs = [torch.autograd.grad(compiled(*args)[0].sum(), args) for _ in range(10)]
    assert all(torch.equal(a, b) for run in runs for a, b in zip(run, runs[0], strict=True))
