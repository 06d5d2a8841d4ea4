import dataclasses

import pytest

from support.ir_text import PASSES, assert_same_meaning, check_pass, op_names, parse, run
from tritongrad.tuning import Tuning


def recurrence(side):
    return f"""func @f(%h0: f64[2, {side}], %w: f64[{side}, {side}]) {{
      %last = scan %t in 3 carries(%h = %h0) {{
        %h1 = dot %h, %w : f64[2, {side}]
        yield carries(%h1)
      }} : f64[2, {side}]
      return %last
    }}"""


def test_a_varying_matrix_times_a_vector_is_expanded_at_any_size():
    before = """func @f(%h0: f64[20, 1], %ms: f64[3, 20, 20]) {
      %last = scan %t in 3 carries(%h = %h0) xs(%m = %ms) {
        %h1 = dot %m, %h : f64[20, 1]
        yield carries(%h1)
      } : f64[20, 1]
      return %last
    }"""
    after = """func @f(%h0: f64[20, 1], %ms: f64[3, 20, 20]) {
      %last = scan %t in 3 carries(%h = %h0) xs(%m = %ms) {
        %left = broadcast %m <axes = [0, 1]> : f64[20, 20, 1]
        %right = broadcast %h <axes = [1, 2]> : f64[20, 20, 1]
        %products = mul %left, %right : f64[20, 20, 1]
        %h1 = reduce %products <kind = "sum", axes = [1]> : f64[20, 1]
        yield carries(%h1)
      } : f64[20, 1]
      return %last
    }"""
    check_pass("small_dots", before, after)


def test_the_largest_small_matrix_is_expanded():
    before = parse(recurrence(Tuning().small_dot_side))
    after = run("small_dots", before)
    assert "dot" not in op_names(after.ops)
    assert_same_meaning(after, before)


def test_a_larger_matrix_stays():
    check_pass("small_dots", recurrence(Tuning().small_dot_side + 1))


def test_a_matmul_outside_loops_stays():
    check_pass("small_dots", "func @f(%a: f32[2, 2]) { %y = dot %a, %a : f32[2, 2]  return %y }")


@pytest.mark.parametrize(("limit", "is_kept"), [(3, True), (4, False)])
def test_the_tuning_record_says_what_is_small(limit, is_kept):
    passes = dataclasses.replace(PASSES, tuning=Tuning(small_dot_side=limit))
    assert ("dot" in op_names(passes.prepare(parse(recurrence(4))).ops)) == is_kept
