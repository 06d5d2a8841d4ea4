"""Fission, and the batching of each op that it moves."""

import pytest

from support.ir_text import assert_same_meaning, assert_same_text, parse, rewrite_loops, the_loop
from tritongrad.passes.loops import fission

CELL = """func @f(%h0: f32[2, 3], %xs: f32[9, 2, 3], %w: f32[3, 3]) {
  %last, %ys = scan %t in 9 carries(%h = %h0) xs(%x = %xs) {
    %input = dot %x, %w : f32[2, 3]
    %h1 = mul %h, %input : f32[2, 3]
    %y = tanh %h1 : f32[2, 3]
    yield carries(%h1) ys(%y)
  } : f32[2, 3], f32[9, 2, 3]
  return %last, %ys
}"""


def named(loop, name):
    return [op for op in loop.body.ops if op.results and op.results[0].name == name]


def test_a_matmul_of_the_inputs_moves_before_the_loop():
    after = rewrite_loops(parse(CELL), lambda x: fission.move_before(x, fission.movable_before(x)))
    expected = """func @f(%h0: f32[2, 3], %xs: f32[9, 2, 3], %w: f32[3, 3]) {
      %rows = reshape %xs : f32[18, 3]
      %product = dot %rows, %w : f32[18, 3]
      %inputs = reshape %product : f32[9, 2, 3]
      %last, %ys = scan %t in 9 carries(%h = %h0) xs(%input = %inputs) {
        %h1 = mul %h, %input : f32[2, 3]
        %y = tanh %h1 : f32[2, 3]
        yield carries(%h1) ys(%y)
      } : f32[2, 3], f32[9, 2, 3]
      return %last, %ys
    }"""
    assert_same_text(after, expected)
    assert_same_meaning(after, parse(CELL), gradients=False)


def test_what_only_an_output_reads_moves_after_the_loop():
    after = rewrite_loops(parse(CELL), lambda loop: fission.move_after(loop, named(loop, "y")))
    expected = """func @f(%h0: f32[2, 3], %xs: f32[9, 2, 3], %w: f32[3, 3]) {
      %last, %hs = scan %t in 9 carries(%h = %h0) xs(%x = %xs) {
        %input = dot %x, %w : f32[2, 3]
        %h1 = mul %h, %input : f32[2, 3]
        yield carries(%h1) ys(%h1)
      } : f32[2, 3], f32[9, 2, 3]
      %ys = tanh %hs : f32[9, 2, 3]
      return %last, %ys
    }"""
    assert_same_text(after, expected)
    assert_same_meaning(after, parse(CELL), gradients=False)


def test_the_recurrence_itself_cannot_move():
    loop = the_loop(parse(CELL))
    assert fission.movable_before(loop) == named(loop, "input")
    assert fission.movable_after(loop, named(loop, "input")) is None


def test_a_while_keeps_its_inputs_and_the_checks_that_may_end_it():
    loop = the_loop(
        parse("""func @f(%go: bool, %w: f32) {
          %n, %stopped = while %t carries(%running = %go) {
            %x = cast %t : f32
            %ok = lt %x, %w : bool
            check %ok <error = "RuntimeError", message = "too many iterations">
            yield carries(%running)
          } : i64, bool
          return %n
        }""")
    )
    assert fission.movable_before(loop) == []
    assert fission.movable_after(loop, named(loop, "ok")) is None


BODY = """func @f(%xs: f32[5, 2, 3], %zs: f32[5, 3, 2], %ids: i64[5, 4], %w: f32[3, 2]) {{
  %ys = scan %t in 5 xs(%x = %xs, %z = %zs, %i = %ids) {{
    %y = {op} : f32[{shape}]
    yield ys(%y)
  }} : f32[5, {shape}]
  return %ys
}}"""


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        ("atan2 %z, %w", "3, 2"),
        ("broadcast %x <axes = [0, 2]>", "2, 4, 3"),
        ("transpose %x <order = [1, 0]>", "3, 2"),
        ("reshape %x", "6"),
        ("slice %x <axis = 1, start = 0, step = 2>", "2, 2"),
        ("flip %x <axis = 0>", "2, 3"),
        ("concat %z, %w <axis = 1>", "3, 4"),
        ('reduce %x <kind = "max", axes = [0]>', "3"),
        ("dot %x, %w", "2, 2"),
        ("dot %w, %x", "3, 3"),
        ("dot %x, %z", "2, 2"),
        ("gather %w, %i", "4, 2"),
        ("gather %x, %i", "4, 3"),
    ],
)
def test_an_op_is_batched(op, shape):
    before = parse(BODY.format(op=op, shape=shape))
    after = rewrite_loops(before, lambda loop: fission.move_after(loop, named(loop, "y")))
    assert "scan" not in [op.name for op in after.ops]
    assert_same_meaning(after, before, gradients=False)


@pytest.mark.parametrize("op", ['fence %x <against = "fusion">', "stop_gradient %x"])
def test_a_marker_is_not_batched(op):
    assert fission.movable_before(the_loop(parse(BODY.format(op=op, shape="2, 3")))) == []
