import dataclasses
import math

import pytest
import torch

from support.ir_text import PASSES, assert_same_meaning, assert_same_text, op_names, parse
from tritongrad import ir
from tritongrad.passes.autodiff import nan_masking
from tritongrad.passes.autodiff.transpose import transpose
from tritongrad.tuning import Tuning


def test_the_gradients_of_adjacent_slices_become_one_concat():
    linear = parse("""func @linear(%d_x: f32[6]) {
      %d_a = slice %d_x <axis = 0, start = 0, step = 1> : f32[2]
      %d_b = slice %d_x <axis = 0, start = 2, step = 1> : f32[3]
      return %d_a, %d_b
    }""")
    expected = """func @backward(%g_a: f32[2], %g_b: f32[3]) {
      %zeros = constant <value = 0.0> : f32[1]
      %g_x = concat %g_a, %g_b, %zeros <axis = 0> : f32[6]
      return %g_x
    }"""
    assert_same_text(transpose(linear, 0, [True, True])[0], expected)


def test_a_result_without_a_cotangent_is_left_out():
    linear = parse("""func @linear(%slope: f32, %d_x: f32, %d_z: f32) {
      %d_a = mul %d_x, %slope : f32
      %d_b = neg %d_z : f32
      return %d_a, %d_b
    }""")
    backward, reached = transpose(linear, 1, [False, True])
    assert reached == [1]
    assert_same_text(backward, "func @backward(%s: f32, %g: f32) { %y = neg %g : f32  return %y }")


@pytest.mark.parametrize(("weights_first", "first_shape"), [(True, (3, 4)), (False, (2, 3))])
def test_the_order_of_a_matmuls_two_gradients(weights_first, first_shape):
    linear = parse("""func @linear(%x: f32[2, 3], %w: f32[3, 4], %d_u: f32[2, 3], %d_w: f32[3, 4]) {
      %d_x = neg %d_u : f32[2, 3]
      %by_x = dot %d_x, %w : f32[2, 4]
      %by_w = dot %x, %d_w : f32[2, 4]
      %d_y = add %by_x, %by_w : f32[2, 4]
      return %d_y
    }""")
    backward, _ = transpose(linear, 2, [True], weights_first=weights_first)
    assert next(op for op in backward.ops if op.name == "dot").result.shape == first_shape


@pytest.mark.parametrize(("group", "barriers"), [(2, 2), (8, 0)])
def test_terms_are_summed_in_groups(group, barriers):
    passes = dataclasses.replace(PASSES, tuning=Tuning(gradient_terms=group))
    linearized = passes.differentiate(parse("func @f(%x: f32) { return %x, %x, %x, %x }"), [0])
    backward, _ = passes.backward(linearized, [True] * 4)
    assert op_names(backward.ops).count("fence") == barriers
    assert ir.interpret(backward, [*torch.tensor([1.0, 2.0, 4.0, 8.0])]) == [15]


@pytest.mark.parametrize("p", [False, True])
def test_an_untaken_branch_makes_no_nan_at_an_infinite_slope(p):
    function = parse("""func @f(%p: bool, %x: f32[2], %z: f32[2]) {
      %root = sqrt %x : f32[2]
      %y = cond %p { yield %root } { yield %z } : f32[2]
      return %y
    }""")
    assert_same_meaning(function, function, p=p, x=[0, 1])


@pytest.mark.parametrize("n", [0, 1, 2])
def test_a_gradient_that_is_undefined_for_some_iterations_makes_no_nan(n):
    """The last iteration's root is never read, and with no iterations neither is the first."""
    function = parse("""func @f(%n: i64, %a0: f32, %x: f32) {
      %b0 = sqrt %x : f32
      %last, %unused = scan %t in %n carries(%a = %a0, %b = %b0) {
        %a1 = add %a, %b : f32
        %b1 = sqrt %x : f32
        yield carries(%a1, %b1)
      } : f32, f32
      return %last
    }""")
    assert_same_meaning(function, function, n=n, x=0)


@pytest.mark.parametrize(("use", "is_masked"), [("slice", True), ("flip", False)])
def test_only_a_list_with_unused_items_is_masked(use, is_masked):
    ops = {"slice": "<axis = 0, start = 1, step = 1> : f32[1]", "flip": "<axis = 0> : f32[2]"}
    linear = parse(f"""func @linear(%slopes: f32[2], %d_xs: f32[2]) {{
      %d_ys = scan %t in 2 xs(%slope = %slopes, %d_x = %d_xs) {{
        %d_y = mul %d_x, %slope : f32
        yield ys(%d_y)
      }} : f32[2]
      %d_used = {use} %d_ys {ops[use]}
      return %d_used
    }}""")
    backward, _ = transpose(linear, 1, [True])
    assert nan_masking.is_used_in(backward) == is_masked
    seed = torch.ones(backward.params[1].shape)
    (gradient,) = ir.interpret(backward, [torch.tensor([math.inf, 2.0]), seed])
    assert gradient.tolist() == [0 if is_masked else math.inf, 2]
