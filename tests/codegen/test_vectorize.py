"""The loop nests of a C kernel, as data. Nothing is compiled."""

from support.low_irs import CPU, only_kernel
from tritongrad.codegen.c.kernel import print_kernel
from tritongrad.codegen.c.ops import VectorLibrary
from tritongrad.codegen.c.vectorize.instructions import CLoop
from tritongrad.codegen.c.vectorize.loop_nests import LoopNest, MatrixProduct, Pack, Transpose
from tritongrad.codegen.c.vectorize.planner import vectorize

CELL = """func @f(%xs: f32[9, 16, 64], %w: f32[64, 64], %h0: f32[16, 64]) {
  %last = scan %t in 9 carries(%h = %h0) xs(%x = %xs) {
    %hw = dot %h, %w : f32[16, 64]
    %sum = add %x, %hw : f32[16, 64]
    %next = tanh %sum : f32[16, 64]
    yield carries(%next)
  } : f32[16, 64]
  return %last
}"""


def plan(text):
    return vectorize(only_kernel(text, CPU), CPU)


def of_kind(body, kind):
    return [s for s in body if isinstance(s, kind)]


def test_the_weights_are_packed_once_before_the_loop():
    body = plan(CELL).body
    (loop,), (pack,) = of_kind(body, CLoop), of_kind(body, Pack)
    (product,) = of_kind(loop.body, MatrixProduct)
    assert product.b is pack and body.index(pack) < body.index(loop)


def test_an_iteration_prefetches_the_next_ones_input():
    (loop,) = of_kind(plan(CELL).body, CLoop)
    (address,) = (x for nest in of_kind(loop.body, LoopNest) for x in nest.prefetches)
    assert (address.buffer.name, address.offset) == ("xs", 16 * 64)


def test_state_that_is_read_transposed_is_copied_on_every_iteration():
    body = plan("""func @f(%h0: f32[32, 32]) {
      %last = scan %t in 9 carries(%h = %h0) {
        %turned = transpose %h <order = [1, 0]> : f32[32, 32]
        %next = sub %turned, %h : f32[32, 32]
        yield carries(%next)
      } : f32[32, 32]
      return %last
    }""").body
    (loop,) = of_kind(body, CLoop)
    assert len(of_kind(loop.body, Transpose)) == 1 and not of_kind(body, Transpose)


def test_only_the_end_of_a_row_is_masked():
    (nest,) = (
        nest
        for nest in plan("""func @f(%x: f32[100]) {
          %y = exp %x : f32[100]
          return %y
        }""").body
        if nest.has_axes
    )
    known = [(x.vectors, list(x.known_masks.values())) for x in nest.segments]
    assert known == [(12, [True]), (1, [])]


def test_printing_changes_nothing():
    vectorized = plan(CELL)
    first, second = (print_kernel(vectorized, VectorLibrary()).text("f") for _ in range(2))
    assert first == second
