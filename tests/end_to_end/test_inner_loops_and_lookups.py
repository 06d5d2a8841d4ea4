"""Inner `while` loops, lookups and tables of cells keep a loop one kernel each way."""

import math

import pytest
import torch

import tritongrad
from support import kernel_audit
from support.samples import nested_loops as samples
from support.targets import TRITON, Target, rand
from tritongrad import ir
from tritongrad.ir.analysis.in_place import find_in_place_buffers
from tritongrad.ir.nodes import walk
from tritongrad.runtime import buffers

ARGUMENTS = {
    **dict.fromkeys(samples.SOLVERS, samples.solver_arguments),
    **dict.fromkeys(samples.LOOKUPS, samples.lookup_arguments),
    **dict.fromkeys(samples.TABLES, samples.table_arguments),
}
# Between them, these take each way in which a kernel can hold a tape or a table.
EXECUTED = [
    *(samples.adaptive_steps, samples.dense_output, samples.three_deep),
    *(samples.by_repeated_rows, samples.resampled, samples.shuffled_columns),
    *(samples.lookup_in_inner_while, samples.banded, samples.two_rows),
]


def by_name(functions, quick=()):
    marks = {fn: [] if not quick or fn in quick else [pytest.mark.slow] for fn in functions}
    cases = [pytest.param(fn, marks=marks[fn], id=fn.__name__) for fn in functions]
    return pytest.mark.parametrize("fn", cases)


@by_name(ARGUMENTS, quick=[samples.newton, samples.by_row_and_label, samples.soft_dtw])
def test_one_kernel_each_way(fn):
    report = Target("triton:sm_90").explain(fn, *ARGUMENTS[fn](6))
    assert not report.unrolled and not report.externs
    assert [x.direction for x in report.schedules] == ["forward", "backward"]
    assert {x.schedule for x in report.schedules} <= {"resident", "single"}


@by_name(EXECUTED)
def test_kernels_agree_with_eager(target, fn):
    target.agree(fn, ARGUMENTS[fn](4), ARGUMENTS[fn](4))


@by_name([fn for fn in samples.TABLES if fn not in EXECUTED], quick=[samples.one_pair])
def test_cells_agree_with_eager(fn):
    Target("reference").agree(fn, samples.table_arguments(3))


@pytest.mark.slow
@by_name([samples.triangle, samples.shuffled_columns, samples.by_columns])
def test_second_derivatives_of_kernels(fn):
    Target("cpu").agree(fn, ARGUMENTS[fn](3), order=2)


@pytest.mark.slow_kernels
def test_programs_do_not_divide_an_axis_that_is_scattered_along(target):
    target.agree(samples.binned_inputs, (rand(3, 3, 600), None, torch.randint(600, (3, 3))))


@pytest.mark.slow_kernels
def test_a_matmul_over_the_inner_tape(target):
    target.agree(samples.fixed_point, samples.solver_arguments(3, 19, 17))


@by_name([samples.soft_dtw, samples.two_tables, samples.copied_row], quick=[samples.copied_row])
def test_cells_are_written_in_place(fn):
    stages = Target("reference").explain(fn, *samples.table_arguments(3)).stages
    ops = ir.parse(stages["scan_indexed"]).ops
    writes = [op for op in walk(ops) if op.name == "scatter"]
    assert writes and all(op.operands[1].shape == (samples.B,) for op in writes)
    assert all(op.result in find_in_place_buffers(ops) for op in writes)


def test_a_label_for_each_row_needs_no_atomics():
    report = Target("triton:sm_90").explain(samples.by_row_and_label, *samples.lookup_arguments(6))
    assert report.kernels and not any("atomic" in source for source in report.kernels.values())


def test_a_branch_that_only_reads_a_table_is_not_said_to_write():
    def fn(h, i):
        return torch.sin(h[i] * h[i.flip(0)]) if h.sum() > 0 else h[:4].cos()

    report = Target("triton:sm_90").explain(fn, rand(7, 3), torch.tensor([1, 1, 0, 5]))
    (reason,) = [x.reason for x in report.schedules if x.schedule == "stepped"]
    assert "the gradient of one that it reads" in reason


def repeated_sines(h, counts):
    for count in counts:
        for _ in range(count):
            h = h.sin()
    return h


def test_the_inner_tape_has_room_for_the_longest_run_and_no_more(monkeypatch):
    h, sizes, empty = torch.randn(8, dtype=torch.float64, requires_grad=True), [], buffers.empty

    def allocate(shape, dtype):
        sizes.append(math.prod(shape))
        return empty(shape, dtype)

    monkeypatch.setattr(buffers, "empty", allocate)
    compiled = Target("cpu").compile(repeated_sines, dynamic=True)
    for counts in ([2, 0, 3], [0, 0, 0], [1, 500, 2, 70], [1, 1]):
        loss = compiled(h, counts := torch.tensor(counts)).sum()
        sizes.clear()
        (gradient,) = torch.autograd.grad(loss, h)
        assert 0 <= sum(sizes) - int(counts.max()) * len(h) < 20
        (expected,) = torch.autograd.grad(repeated_sines(h, counts).sum(), h)
        torch.testing.assert_close(gradient, expected)


def test_backward_waits_once_for_the_longest_run():
    report = Target("triton:sm_90").explain(samples.newton, *samples.solver_arguments(6))
    assert [(x.direction, x.what) for x in report.waits if x.direction == "backward"] == [
        ("backward", "a size")
    ]


@pytest.mark.slow
def test_a_table_costs_the_same_for_each_cell():
    def bytes_moved(length):
        with kernel_audit.interpreting() as audit:
            TRITON.compile(samples.by_columns)(*samples.table_arguments(length)).sum().backward()
        return audit.bytes_moved / (length * (length + 1))

    assert bytes_moved(4) <= bytes_moved(2)


def test_the_tape_limit_stops_the_outer_loop(monkeypatch):
    def endless(x):
        while x.abs().max() < 2:
            x = x + 1
            while x.abs().max() > 0.5:
                x = x.sin() / 2
        return x

    monkeypatch.setenv("TRITONGRAD_TAPE_LIMIT", "100KB")
    with pytest.raises(tritongrad.TapeLimitError, match="< 2:"):
        Target("cpu").compile(endless)(torch.rand(8, requires_grad=True))
