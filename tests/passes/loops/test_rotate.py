import pytest

from support.ir_text import assert_same_meaning, assert_same_text, parse, rewrite_loops, the_loop
from tritongrad.passes.loops.rotate import rotate

CELL = """func @f(%n: i64, %h0: f32[2, 3], %w: f32[3, 3]) {{
  %last, %ys = scan %t in %n {direction} carries(%h = %h0) {{
    %a = {head} : f32[2, 3]
    %b = dot %a, %w : f32[2, 3]
    %h1 = {tail} : f32[2, 3]
    yield carries(%h1) ys({output})
  }} : f32[2, 3], f32[%n, 2, 3]
  return %last, %ys
}}"""


def cell(direction="", head="sin %h", tail="log %b", output="%a"):
    return parse(CELL.format(direction=direction, head=head, tail=tail, output=output))


def test_the_rotated_loop():
    after = rewrite_loops(cell(), lambda loop: rotate(loop, lambda dot: True))
    expected = """func @f(%n: i64, %h0: f32[2, 3], %w: f32[3, 3]) {
      %zeros = constant <value = 0.0> : f32[2, 3]
      %last_b, %ys = scan %t in %n carries(%b = %zeros) {
        %zero = constant <value = 0> : i64
        %is_first = eq %t, %zero : bool
        %tail = log %b : f32[2, 3]
        %mask = broadcast %is_first <axes = []> : bool[2, 3]
        %h = select %mask, %h0, %tail : f32[2, 3]
        %a = sin %h : f32[2, 3]
        %b1 = dot %a, %w : f32[2, 3]
        yield carries(%b1) ys(%a)
      } : f32[2, 3], f32[%n, 2, 3]
      %count = size <dim = %n> : i64
      %zero = constant <value = 0> : i64
      %never_ran = eq %count, %zero : bool
      %tail = log %last_b : f32[2, 3]
      %mask = broadcast %never_ran <axes = []> : bool[2, 3]
      %last = select %mask, %h0, %tail : f32[2, 3]
      return %last, %ys
    }"""
    assert_same_text(after, expected)


@pytest.mark.parametrize("direction", ["", "reverse"])
@pytest.mark.parametrize("n", [0, 1, 3])
def test_it_keeps_the_values(direction, n):
    before = cell(direction)
    after = rewrite_loops(before, lambda loop: rotate(loop, lambda dot: True))
    assert_same_meaning(after, before, gradients=False, n=n)


@pytest.mark.parametrize(
    "change",
    [{"head": "flip %h <axis = 0>"}, {"output": "%h1"}, {"tail": "concat %b <axis = 0>"}],
    ids=["no kernel to join", "the tail is an output", "the tail is not elementwise"],
)
def test_a_loop_that_would_gain_nothing_stays(change):
    assert rotate(the_loop(cell(**change)), lambda dot: True) is None


def test_a_matmul_inside_a_kernel_is_no_reason_to_rotate():
    assert rotate(the_loop(cell()), lambda dot: False) is None
