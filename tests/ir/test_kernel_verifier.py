"""Each test plants one fault in a kernel that the builder made, and that verifies as it is."""

import dataclasses

import pytest
import torch

from support.low_irs import CPU, kernel_statements, lets, lowered, only_kernel, position_of
from tritongrad.ir import host, kernel
from tritongrad.ir.errors import VerifyError
from tritongrad.ir.kernel import Assert, Axis, Barrier, Branch, Load, Repeat, Store, Tile, Variable
from tritongrad.passes.lower.kernels.builder import TileBuilder
from tritongrad.passes.lower.kernels.indexing import IndexBuilder

# Rows of 5 are padded to 8 lanes.
NORMALIZED = """func @f(%xs: f32[9, 300, 5], %h0: f32[300, 5]) {
  %last = scan %t in 9 carries(%h = %h0) xs(%x = %xs) {
    %y = add %h, %x : f32[300, 5]
    %total = reduce %y <kind = "sum", axes = [1]> : f32[300]
    %totals = broadcast %total <axes = [0]> : f32[300, 5]
    %next = div %y, %totals : f32[300, 5]
    yield carries(%next)
  } : f32[300, 5]
  return %last
}"""
CELL = """func @f(%w: f32[20, 20], %h0: f32[64, 20]) {
  %last = scan %t in 9 carries(%h = %h0) {
    %next = dot %h, %w : f32[64, 20]
    yield carries(%next)
  } : f32[64, 20]
  return %last
}"""
CHECKED = """func @f(%ok: bool[5]) {
  check %ok <error = "ValueError", message = "no">
  return
}"""
BRANCH = """func @f(%p: bool, %x: f32[4]) {
  %y = cond %p {
    %a = exp %x : f32[4]
    yield %a
  } {
    %b = neg %x : f32[4]
    yield %b
  } : f32[4]
  return %y
}"""
# Its state is too large to flip in registers, so it is spilled on each iteration.
SPILLED = """func @f(%h0: f32[256]) {
  %last = scan %t in 9 carries(%h = %h0) {
    %next = flip %h <axis = 0> : f32[256]
    yield carries(%next)
  } : f32[256]
  return %last
}"""
SHIFTED = """func @f(%x: f32[63], %edge: f32[1]) {
  %y = concat %edge, %x <axis = 0> : f32[64]
  return %y
}"""


def rejects(found, cause):
    with pytest.raises(VerifyError, match=cause):
        kernel.verify(found)


def remove(found, statement):
    body, i = position_of(statement, found.body, kernel.blocks)
    del body[i]


def first(found, kind):
    return kernel_statements(found, kind)[0]


# Scoping


def test_a_use_before_the_definition():
    found = only_kernel(NORMALIZED)
    first(found, Repeat).body.reverse()
    rejects(found, "used where it is not defined")


@pytest.mark.parametrize("text, op", [(NORMALIZED, "div"), (BRANCH, "exp")])
def test_a_variable_that_escapes_its_loop_or_branch(text, op):
    found = only_kernel(text)
    first(found, Store).value = lets(found, op)[0].result
    rejects(found, "used where it is not defined")


def test_a_variable_of_the_other_branch():
    found = only_kernel(BRANCH)
    branch = first(found, Branch)
    branch.yields = [branch.yields[0]] * 2
    rejects(found, "used where it is not defined")


def test_a_second_definition():
    found = only_kernel(NORMALIZED)
    found.body.insert(1, found.body[0])
    rejects(found, "defined twice")


def test_a_buffer_that_is_no_parameter():
    found = only_kernel(NORMALIZED)
    found.buffers = found.buffers[1:]
    rejects(found, "not a parameter")


# Ops, types and axes


def test_the_error_names_the_kernel_and_quotes_the_statement():
    found = only_kernel(NORMALIZED)
    lets(found, "div")[0].op = "divide"
    rejects(found, r"kernel f_scan_0: the kernel IR has no op 'divide'\n +%next\[a\d, a\d\]: f32 =")


@pytest.mark.parametrize(
    "op, change, cause",
    [
        ("div", {"op": "exp"}, "takes 1 operands"),
        ("div", {"op": "xor"}, "not defined on this dtype"),
        ("div", {"op": "lt"}, "must be torch.bool"),
        ("div", {"attrs": {"fast": True}}, "takes attributes"),
        ("reduce", {"attrs": {"kind": "sum"}}, "takes attributes"),
        ("reduce", {"attrs": {"kind": "mean", "position": 1}}, "no reduction of this kind"),
        ("reduce", {"attrs": {"kind": "sum", "position": 0}}, "axes do not follow"),
    ],
)
def test_a_wrong_op_or_attribute(op, change, cause):
    found = only_kernel(NORMALIZED)
    vars(lets(found, op)[0]).update(change)
    rejects(found, cause)


def test_operands_of_two_dtypes():
    found = only_kernel(NORMALIZED)
    div = lets(found, "div")[0]
    div.operands = [div.operands[0], lets(found, "arange")[0].result]
    rejects(found, "different dtypes")


def test_a_store_of_another_dtype():
    found = only_kernel(NORMALIZED)
    first(found, Store).value = lets(found, "program_id")[0].result
    rejects(found, "holds torch.float32, not torch.int32")


@pytest.mark.parametrize(
    "rename, cause",
    [
        (lambda rows, columns: (rows, Axis(16, 9, 16)), "axes of other sizes"),
        (lambda rows, columns: (rows,), "axes of other sizes"),
        (lambda rows, columns: (rows, dataclasses.replace(columns)), "axes do not follow"),
    ],
)
def test_an_operand_with_wrong_axes(rename, cause):
    found = only_kernel(NORMALIZED)
    div = lets(found, "div")[0]
    y, total = div.operands
    div.operands = [Tile(y.variable, rename(*y.axes)), total]
    rejects(found, cause)


def test_a_dot_with_no_axis_in_common():
    found = only_kernel(CELL)
    dot = lets(found, "dot")[0]
    a, b = dot.operands
    dot.operands = [a, Tile(b.variable, tuple(map(dataclasses.replace, b.axes)))]
    rejects(found, "share exactly one axis")


def test_state_that_changes_its_axes():
    found = only_kernel(NORMALIZED)
    loop = first(found, Repeat)
    loop.state = [loop.state[0]._replace(next=lets(found, "reduce")[0].result)]
    rejects(found, "changes its dtype or its axes")


def test_a_loop_with_neither_a_length_nor_a_condition():
    found = only_kernel(NORMALIZED)
    loop = first(found, Repeat)
    loop.index = loop.length = None
    rejects(found, "condition must be a scalar")


def test_a_scalar_that_the_host_does_not_pass():
    found = only_kernel(NORMALIZED)
    first(found, Repeat).length = Tile(Variable(torch.int64))
    rejects(found, "used where it is not defined")


# Masks


@pytest.mark.parametrize("kind", [Load, Store])
@pytest.mark.parametrize("dropped", [0, 1], ids=["rows", "columns"])
def test_an_access_without_one_of_its_masks(kind, dropped):
    found = only_kernel(NORMALIZED)
    access = first(found, kind)
    masks = access.address.masks
    assert len(masks) == 2
    access.address = access.address._replace(masks=(masks[1 - dropped],))
    rejects(found, "no mask for a padded axis")


@pytest.mark.parametrize(
    "text, cause",
    [
        (NORMALIZED, "reduces over padding"),
        (CELL, "reduces over padding"),
        (CHECKED, "tests padding"),
    ],
    ids=["reduce", "dot", "assert"],
)
def test_a_builder_that_forgets_to_replace_padding(text, cause, monkeypatch):
    assert kernel_statements(only_kernel(text), Assert | Repeat)
    monkeypatch.setattr(TileBuilder, "masked", lambda self, masks, x, otherwise: x)
    with pytest.raises(VerifyError, match=cause):
        lowered(text)


def test_arithmetic_between_a_mask_and_its_reduction():
    found = only_kernel(NORMALIZED)
    total = lets(found, "reduce")[0]
    body, i = position_of(total, found.body, kernel.blocks)
    (masked,) = total.operands
    total.operands = [Tile(Variable(masked.dtype), masked.axes)]
    body.insert(i, kernel.Let(total.operands[0], "exp", [masked], {}, None))
    rejects(found, "reduces over padding")


@pytest.mark.parametrize("machine", [{}, {"machine": CPU}], ids=["gpu", "cpu"])
def test_a_builder_that_forgets_to_guard_a_shifted_read(machine, monkeypatch):
    lowered(SHIFTED, **machine)
    monkeypatch.setattr(IndexBuilder, "guarded", lambda self, x, size: x)
    with pytest.raises(VerifyError, match=r"reaches element -1 of a buffer of 63, with no mask"):
        lowered(SHIFTED, **machine)


def test_a_loop_that_runs_past_the_end_of_its_input():
    program = lowered(NORMALIZED)
    (found,) = program.kernels
    found.scalars = dict.fromkeys(found.scalars, 10)
    with pytest.raises(VerifyError, match="reaches element"):
        host.verify(program)


# Barriers


def test_a_read_of_scratch_with_no_barrier_after_its_store():
    found = only_kernel(SPILLED)
    remove(found, kernel_statements(found, Barrier)[1])
    rejects(found, "reads scratch memory with no barrier")


def test_a_store_to_scratch_that_overtakes_the_last_iterations_read():
    found = only_kernel(SPILLED)
    remove(found, kernel_statements(found, Barrier)[0])
    rejects(found, "overwrites scratch memory with no barrier")
