import pytest

from support.ir_text import check_pass

MAY_NOT_RUN = """func @f(%n: i64, %h0: f32, %w: f32) {
  %last = scan %t in %n carries(%h = %h0) {
    %rate = log %w : f32
    %h1 = mul %h, %rate : f32
    yield carries(%h1)
  } : f32
  return %last
}"""


def test_an_invariant_leaves_two_loops():
    before = """func @f(%h0: f32, %w: f32) {
      %last = scan %i in 2 carries(%a = %h0) {
        %a1 = scan %j in 3 carries(%b = %a) {
          %rate = exp %w : f32
          %step = mul %a, %rate : f32
          %b1 = add %b, %step : f32
          yield carries(%b1)
        } : f32
        yield carries(%a1)
      } : f32
      return %last
    }"""
    after = """func @f(%h0: f32, %w: f32) {
      %rate = exp %w : f32
      %last = scan %i in 2 carries(%a = %h0) {
        %step = mul %a, %rate : f32
        %a1 = scan %j in 3 carries(%b = %a) {
          %b1 = add %b, %step : f32
          yield carries(%b1)
        } : f32
        yield carries(%a1)
      } : f32
      return %last
    }"""
    check_pass("hoist", before, after)


def test_an_infinite_slope_stays_in_a_loop_that_may_not_run():
    check_pass("hoist", MAY_NOT_RUN, n=0, w=0)


def test_only_views_leave_a_branch():
    before = """func @f(%p: bool, %w: f32[2]) {
      %y = cond %p {
        %flipped = flip %w <axis = 0> : f32[2]
        %root = sqrt %flipped : f32[2]
        yield %root
      } {
        yield %w
      } : f32[2]
      return %y
    }"""
    after = """func @f(%p: bool, %w: f32[2]) {
      %flipped = flip %w <axis = 0> : f32[2]
      %y = cond %p {
        %root = sqrt %flipped : f32[2]
        yield %root
      } {
        yield %w
      } : f32[2]
      return %y
    }"""
    check_pass("hoist", before, after, p=False, w=0)


@pytest.mark.parametrize("name", ["hoist", "hoist_speculatively"])
def test_a_division_that_may_raise_stays_in_a_loop_that_may_not_run(name):
    text = """func @f(%n: i64, %a: i64, %b: i64) {
      %ys = scan %t in %n {
        %y = quot %a, %b : i64
        yield ys(%y)
      } : i64[%n]
      return %ys
    }"""
    check_pass(name, text, gradients=False, n=0, b=0)


def test_a_users_backward_stays_where_it_sees_each_iterations_gradient():
    text = """func @f(%w: f32) {
      %ys = scan %t in 9 {
        %y = custom_gradient %w, %w <function = "Clipped"> (%result: f32, %g: f32) {
          %clipped = tanh %g : f32
          yield %clipped
        } : f32
        yield ys(%y)
      } : f32[9]
      return %ys
    }"""
    check_pass("hoist", text, gradients=False)
