import pytest
import torch

from support.ir_text import PASSES, arguments, assert_same_text, op_names, parse
from tritongrad import ir
from tritongrad.ir.errors import NoDerivativeError
from tritongrad.passes.autodiff.linearize import linearize


def linearized(text, wrt, **options):
    function, active = linearize(parse(text), wrt, PASSES.extern_rule, **options)
    ir.verify(function)
    return function, active


def test_a_branch_without_a_tangent_yields_zeros():
    before = """func @f(%p: bool, %x: f32, %c: f32) {
      %y = cond %p { yield %x } { yield %c } : f32
      return %y
    }"""
    after = """func @f(%p: bool, %x: f32, %c: f32, %d_x: f32) {
      %y, %d_y = cond %p {
        yield %x, %d_x
      } {
        %zero = constant <value = 0.0> : f32
        yield %c, %zero
      } : f32, f32
      return %y, %d_y
    }"""
    assert_same_text(linearized(before, [1])[0], after)


def test_what_no_tangent_reaches_is_only_copied():
    text = """func @f(%x: f32, %c: f32{tangent}) {{
      %stopped = stop_gradient %x : f32
      %step = floor %x : f32
      %whole = cast %x : i64
      %other = exp %c : f32
      return %stopped, %step, %whole, %other
    }}"""
    function, active = linearized(text.format(tangent=""), [0])
    assert active == []
    assert_same_text(function, text.format(tangent=", %d_x: f32"))


def test_a_carry_becomes_active_in_a_later_iteration():
    text = """func @f(%a0: f64, %b0: f64, %c0: f64) {
      %a9, %b9, %c9 = scan %t in 4 carries(%a = %a0, %b = %b0, %c = %c0) {
        %a1 = mul %a, %b : f64
        %c1 = sin %c : f64
        yield carries(%b, %a1, %c1)
      } : f64, f64, f64
      return %a9, %b9, %c9
    }"""
    jvp, active = linearized(text, [0], forward_mode=True)
    (a, b, c), tangent = arguments(parse(text)), torch.tensor(0.7, dtype=torch.float64)
    results, tangents = torch.autograd.functional.jvp(
        lambda a: tuple(ir.interpret(parse(text), [a, b, c])[:2]), a, tangent
    )
    assert active == [0, 1]
    found = ir.interpret(jvp, [a, b, c, tangent])
    torch.testing.assert_close([*found[:2], *found[3:]], [*results, *tangents])


CUSTOM = """func @f(%x: f32) {{
  %e = exp %x : f32
  %y = custom_gradient %e, %x <{attributes}> (%result: f32, %g: f32) {{
    %clipped = tanh %g : f32
    yield %clipped
  }} : f32
  return %y
}}"""


def test_a_custom_gradient_becomes_a_call_that_holds_its_transpose():
    function, _ = linearized(CUSTOM.format(attributes='function = "Clipped"'), [0])
    call = function.results[1].op
    assert call.name == "linear_call" and call.operands == [function.params[1]]
    assert op_names(call.regions[0].ops) == ["tanh"]


@pytest.mark.parametrize(
    ("attributes", "forward_mode", "message"),
    [('refuse = "only once"', False, "only once"), ('function = "F"', True, "jvp method on F")],
)
def test_a_missing_derivative_is_an_error(attributes, forward_mode, message):
    with pytest.raises(NoDerivativeError, match=message):
        linearized(CUSTOM.format(attributes=attributes), [0], forward_mode=forward_mode)


@pytest.mark.parametrize(("forward_mode", "active"), [(False, []), (True, [0])])
def test_no_grad_stops_only_reverse_mode(forward_mode, active):
    text = "func @f(%x: f32) { %y = stop_gradient %x <reverse_only = true> : f32  return %y }"
    assert linearized(text, [0], forward_mode=forward_mode)[1] == active
