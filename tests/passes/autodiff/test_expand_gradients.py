import pytest
import torch

from support.ir_text import arguments, check_pass, our_gradients, parse, run
from tritongrad import ir

REQUEST = """func @f(%x: f64[2], %seed: f64[2]) {{
  %a = sin %x : f64[2]
  %y = scan %t in 3 carries(%h = %a) {{
    %h1 = mul %h, %x : f64[2]
    yield carries(%h1)
  }} : f64[2]
  %by_x, %by_a = gradients %y, %seed, %x, %a <ys = [$0], seeds = [$1], wrt = [$2, $3],
      stops = [{stops}], group = 8, weights_first = true> : f64[2], f64[2]
  return %by_x, %by_a
}}"""


@pytest.mark.parametrize("stops", ["", "$3"], ids=["through a", "stopped at a"])
def test_a_request_through_a_loop_can_be_differentiated_again(stops):
    expanded = run("expand_gradients", parse(REQUEST.format(stops=stops)))
    args = arguments(expanded)
    x, seed = (x.clone().requires_grad_() for x in args)
    by_x = 3 * x.sin() * x**2 + (0 if stops else x.cos() * x**3)
    expected = [seed * by_x, seed * x**3]
    torch.testing.assert_close(ir.interpret(expanded, args), expected)
    seeds = arguments(expanded)
    second = torch.autograd.grad(expected, [x, seed], seeds)
    torch.testing.assert_close(our_gradients(expanded, args, seeds), list(second))


def test_equal_values_are_told_apart():
    expanded = run(
        "expand_gradients",
        parse("""func @f(%x: f32, %seed: f32) {
          %used = exp %x : f32
          %equal = exp %x : f32
          %y = neg %used : f32
          %a, %b = gradients %y, %seed, %used, %equal <ys = [$0], seeds = [$1], wrt = [$2, $3],
              stops = [], group = 8, weights_first = true> : f32, f32
          return %a, %b
        }"""),
    )
    assert ir.interpret(expanded, arguments(expanded, seed=2)) == [-2, 0]


def test_a_function_without_requests_stays():
    check_pass("expand_gradients", "func @f(%x: f32) { %y = exp %x : f32  return %y }")
