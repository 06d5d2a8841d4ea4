import math

import pytest

from support.ir_text import assert_same_meaning, check_pass, op_names, parse, run, the_loop

SUM = """func @f(%n: i64, %start: f32[4, 2], %as: f32[%n, 4, 3], %bs: f32[%n, 3, 2],
        %ids: i64[%n, 3], %ps: bool[%n], %scale: f32[4, 2]) {{
  %total = scan %t in %n carries(%sum = %start) xs(%a = %as, %b = %bs, %i = %ids, %p = %ps) {{
    {term}
    %sum1 = add %sum, %term : f32[4, 2]
    yield carries(%sum1)
  }} : f32[4, 2]
  return %total
}}"""
PRODUCT = "%product = dot %a, %b : f32[4, 2]\n"
SUNK = {
    "a scatter": """%zeros = constant <value = 0.0> : f32[4, 2]
        %term = scatter %zeros, %b, %i <mode = "add"> : f32[4, 2]""",
    "through linear ops": PRODUCT
    + """%flipped = flip %product <axis = 0> : f32[4, 2]
        %term = sub %flipped, %product : f32[4, 2]""",
    "through a scaling": PRODUCT + "%term = mul %product, %scale : f32[4, 2]",
    "out of a branch": """%term = cond %p {
          %product = dot %a, %b : f32[4, 2]
          yield %product
        } {
          yield %scale
        } : f32[4, 2]""",
}
KEPT = {
    "a nonlinear op": PRODUCT + "%term = tanh %product : f32[4, 2]",
    "a square": PRODUCT + "%term = mul %product, %product : f32[4, 2]",
    "a divisor": PRODUCT + "%term = div %scale, %product : f32[4, 2]",
    "a mask that varies": PRODUCT
    + """%mask = broadcast %p <axes = []> : bool[4, 2]
        %term = select %mask, %product, %scale : f32[4, 2]""",
    "a barrier": PRODUCT + '%term = fence %product <against = "sinking"> : f32[4, 2]',
    "a sum that is read": PRODUCT + "%term = add %product, %sum : f32[4, 2]",
    "a maximum": """%wide = broadcast %b <axes = [1, 2]> : f32[4, 3, 2]
        %term = reduce %wide <kind = "max", axes = [1]> : f32[4, 2]""",
}


def test_many_small_matmuls_become_one():
    before = """func @f(%start: f32[4, 2], %as: f32[9, 4, 3], %bs: f32[9, 3, 2]) {
      %total = scan %t in 9 carries(%sum = %start) xs(%a = %as, %b = %bs) {
        %term = dot %a, %b : f32[4, 2]
        %sum1 = add %sum, %term : f32[4, 2]
        yield carries(%sum1)
      } : f32[4, 2]
      return %total
    }"""
    after = """func @f(%start: f32[4, 2], %as: f32[9, 4, 3], %bs: f32[9, 3, 2]) {
      %turned = transpose %as <order = [0, 2, 1]> : f32[9, 3, 4]
      %columns = reshape %turned : f32[27, 4]
      %right = reshape %bs : f32[27, 2]
      %left = transpose %columns <order = [1, 0]> : f32[4, 27]
      %term = dot %left, %right : f32[4, 2]
      %total = add %start, %term : f32[4, 2]
      return %total
    }"""
    check_pass("sink_sums,simplify", before, after)


@pytest.mark.parametrize("name", SUNK)
def test_a_contraction_leaves_the_loop(name):
    before = parse(SUM.format(term=SUNK[name]))
    after = run("sink_sums,simplify", before)
    loops = [op for op in after.ops if op.name == "scan"]
    assert {"dot", "scatter"}.isdisjoint(op_names(loops))
    assert_same_meaning(after, before, gradients=False, ps=[True, False, True])


@pytest.mark.parametrize("name", KEPT)
def test_a_sum_that_does_not_distribute_stays(name):
    check_pass("sink_sums", SUM.format(term=KEPT[name]), ps=[True, False, True])


def test_no_iterations_add_nothing_even_at_an_infinite_scale():
    before = parse(SUM.format(term=SUNK["through a scaling"]))
    assert_same_meaning(run("sink_sums", before), before, gradients=False, n=0, scale=math.inf)


def test_half_terms_are_added_up_in_float32():
    before = parse("""func @f(%start: f32, %xs: f16[40, 4]) {
      %total = scan %t in 40 carries(%sum = %start) xs(%x = %xs) {
        %half = reduce %x <kind = "sum", axes = [0]> : f16
        %term = cast %half : f32
        %sum1 = add %sum, %term : f32
        yield carries(%sum1)
      } : f32
      return %total
    }""")
    after = run("sink_sums,simplify", before)
    assert "reduce" not in op_names([the_loop(after)])
    assert_same_meaning(after, before, gradients=False, xs=1000)
