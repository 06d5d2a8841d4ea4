"""Which ops share a kernel, and what the host does between kernels, on IR text."""

import dataclasses

import pytest

from support.ir_text import MACHINE, PASSES, op_names, parse
from tritongrad.ir import host
from tritongrad.passes.lower.analysis.axes import AxisClasses
from tritongrad.passes.lower.fuse.fusion import Placement, fuse
from tritongrad.passes.lower.lowering import lower

SOFTMAX = """func @f(%x: f32[512, 64]) {
  %e = exp %x : f32[512, 64]
  %s = reduce %e <kind = "sum", axes = [1]> : f32[512]
  %b = broadcast %s <axes = [0]> : f32[512, 64]
  %y = div %e, %b : f32[512, 64]
  return %y
}"""


def groups(text, pinned=(), **tuning):
    function = parse(text)
    found = fuse(
        function.ops,
        function.results,
        lambda op: Placement.PINNED if op.name in pinned else Placement.FUSIBLE,
        dataclasses.replace(MACHINE.tuning, **tuning),
        launch_elements=0,
    )
    return [op_names(reversed(group.ops)) for group in found], found


def program(text, kinds=None):
    function = parse(text)
    return lower(function, kinds or ["dense"] * len(function.params), MACHINE, PASSES.after)


def statements(program, kind):
    return [s for s, _ in host.walk(program.body) if isinstance(s, kind)]


def test_a_row_sum_joins_its_reader_and_takes_its_axis_off_the_grid():
    names, (group,) = groups(SOFTMAX)
    assert names == [["exp", "reduce", "div"]] and group.grid == {0}


def test_a_cheap_value_is_computed_again_and_not_stored():
    assert groups(SOFTMAX, pinned=["reduce"])[0] == [["exp", "reduce"], ["exp", "div"]]


def test_a_pinned_op_is_stored_by_a_kernel_of_its_own():
    names, (first, _) = groups(SOFTMAX, pinned=["exp"])
    assert names == [["exp"], ["reduce", "div"]] and [x.name for x in first.stores] == ["e"]


def test_a_kernel_has_a_limited_number_of_ops():
    assert all(len(names) == 1 for names in groups(SOFTMAX, max_fused_ops=1)[0])


def test_a_reduction_couples_the_axis_that_it_sums_and_no_other():
    function = parse(SOFTMAX)
    classes = AxisClasses(function.ops, MACHINE.tuning)
    rows, columns = classes.of(function.ops[0].result)
    assert classes.coupled == {columns} and classes.of(function.results[0]) == [rows, columns]


@pytest.mark.parametrize(("rows", "kernels"), [(16, 1), (1_000_000, 2)])
def test_a_column_sum_is_split_only_if_it_is_long(rows, kernels):
    text = f"""func @f(%x: f32[{rows}, 8]) {{
      %y = reduce %x <kind = "sum", axes = [0]> : f32[8]
      return %y
    }}"""
    assert len(program(text).kernels) == kernels


@pytest.mark.parametrize(
    ("view", "copies"), [("transpose %x <order = [1, 0]>", 0), ("flip %x <axis = 0>", 1)]
)
def test_a_library_call_gets_a_copy_only_of_a_view_that_strides_cannot_express(view, copies):
    lowered = program(f"""func @f(%x: f32[8, 8]) {{
      %v = {view} : f32[8, 8]
      %y = dot %v, %x : f32[8, 8]
      return %y
    }}""")
    (call,) = statements(lowered, host.Call)
    assert len(lowered.kernels) == copies
    assert call.operands[0].strides == ((8, 1) if copies else (1, 8))


@pytest.mark.parametrize(("kind", "reads"), [("int", 0), ("dense", 1)])
def test_the_host_computes_a_size_from_its_own_integers_without_a_read(kind, reads):
    text = """func @f(%n: i64[]) {
      %m = add %n, %n : i64[]
      %y = iota : i64[%m]
      return %m, %y
    }"""
    assert len(statements(program(text, [kind]), host.Read)) == reads
