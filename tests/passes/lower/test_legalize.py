"""`legalize`, on IR text."""

import dataclasses

from support.ir_text import MACHINE, assert_same_meaning, check_pass, op_names, parse
from tritongrad.passes.lower.legalize import legalize

SCATTER = """func @f(%table: f32[4, 8], %rows: f32[5, 8], %at: i64[5]) {
  %sums = scatter %table, %rows, %at <mode = "add"> : f32[4, 8]
  return %sums
}"""


def legalized(text, is_deterministic=False, **tuning):
    """The names of the ops that come out, which must compute what `text` does."""
    tuning = dataclasses.replace(MACHINE.tuning, **tuning)
    machine = dataclasses.replace(MACHINE, tuning=tuning, is_deterministic=is_deterministic)
    function = legalize(parse(text), machine)
    assert_same_meaning(function, parse(text), gradients=False)
    return op_names(function.ops)


def test_a_scatter_keeps_its_atomic_adds_unless_torch_is_to_be_deterministic():
    check_pass("legalize", SCATTER)
    assert legalized(SCATTER, is_deterministic=True) == ["extern"]


def test_a_scatter_with_one_update_for_each_row_is_a_select():
    names = legalized("""func @f(%table: f32[5, 8], %values: f32[5], %columns: i64[5]) {
      %rows = iota : i64[5]
      %new = scatter %table, %values, %rows, %columns <mode = "set"> : f32[5, 8]
      return %new
    }""")
    assert "select" in names and "scatter" not in names


def test_a_returned_transpose_of_a_matmul_swaps_its_operands():
    before = """func @f(%a: f32[2, 3], %b: f32[3, 4]) {
      %ab = dot %a, %b : f32[2, 4]
      %y = transpose %ab <order = [1, 0]> : f32[4, 2]
      return %y
    }"""
    after = """func @f(%a: f32[2, 3], %b: f32[3, 4]) {
      %at = transpose %a <order = [1, 0]> : f32[3, 2]
      %bt = transpose %b <order = [1, 0]> : f32[4, 3]
      %y = dot %bt, %at : f32[4, 2]
      return %y
    }"""
    check_pass("legalize", before, after)
    check_pass("legalize", before.replace("return %y", "return %y, %ab"))


def test_a_long_concatenation_is_made_in_stages():
    text = """func @f(%a: f32[1], %b: f32[2], %c: f32[3], %d: f32[4]) {
      %y = concat %a, %b, %c, %d <axis = 0> : f32[10]
      return %y
    }"""
    assert legalized(text) == ["concat"]
    assert legalized(text, max_concat_parts=2) == ["concat", "fence"] * 2 + ["concat"]


def test_a_long_chain_of_views_is_cut():
    text = """func @f(%x: f32[2, 3]) {
      %a = flip %x <axis = 0> : f32[2, 3]
      %b = reshape %a : f32[3, 2]
      %c = flip %b <axis = 0> : f32[3, 2]
      return %c
    }"""
    assert legalized(text, max_view_chain=2) == ["flip", "reshape", "fence", "flip"]
