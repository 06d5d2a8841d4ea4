import pytest

from support.ir_text import check_pass


def test_a_loop_reuses_an_outer_value_and_loses_what_it_only_passes_on():
    before = """func @f(%h0: f32, %w: f32, %xs: f32[9]) {
      %outer = exp %w : f32
      %last, %same, %copy = scan %t in 9 carries(%h = %h0, %k = %w) xs(%x = %xs) {
        %inner = exp %k : f32
        %h1 = mul %h, %inner : f32
        yield carries(%h1, %k) ys(%x)
      } : f32, f32, f32[9]
      return %last, %same, %copy
    }"""
    after = """func @f(%h0: f32, %w: f32, %xs: f32[9]) {
      %outer = exp %w : f32
      %last = scan %t in 9 carries(%h = %h0) {
        %h1 = mul %h, %outer : f32
        yield carries(%h1)
      } : f32
      return %last, %w, %xs
    }"""
    check_pass("simplify", before, after)


def test_a_scan_of_no_iterations_goes():
    before = """func @f(%h0: f32) {
      %last, %hs = scan %t in 0 carries(%h = %h0) {
        %h1 = log %h : f32
        yield carries(%h1) ys(%h1)
      } : f32, f32[0]
      return %last, %hs
    }"""
    after = """func @f(%h0: f32) {
      %hs = constant <value = 0.0> : f32[0]
      return %h0, %hs
    }"""
    check_pass("simplify", before, after)


def test_values_are_not_shared_out_of_a_branch_or_into_a_recomputed_region():
    text = """func @f(%p: bool, %x: f32) {
      %a = cond %p {
        %e = exp %x : f32
        yield %e
      } {
        %e = exp %x : f32
        yield %e
      } : f32
      %b = exp %x : f32
      %c = recompute {
        %e = exp %x : f32
        yield %e
      } : f32
      return %a, %b, %c
    }"""
    check_pass("simplify", text)


def test_zero_and_minus_zero_are_different_constants():
    text = """func @f(%x: f32) {
      %zero = constant <value = 0.0> : f32
      %minus_zero = constant <value = -0.0> : f32
      %a = div %x, %zero : f32
      %b = div %x, %minus_zero : f32
      return %a, %b
    }"""
    check_pass("simplify", text, gradients=False)


def test_only_the_first_check_that_can_fail_stays():
    before = """func @f(%ok: bool) {
      %true = constant <value = true> : bool
      check %true <error = "ValueError", message = "never">
      check %ok <error = "ValueError", message = "first">
      check %ok <error = "TypeError", message = "second">
      return %ok
    }"""
    after = """func @f(%ok: bool) {
      check %ok <error = "ValueError", message = "first">
      return %ok
    }"""
    check_pass("simplify", before, after, gradients=False)


SHORT_CIRCUIT = """func @f(%p: bool, %a: i64, %b: i64) {{
  %y = cond %p {{
    %c = {op} %a, %b : i64
    %test = lt %c, %a : bool
    yield %test
  }} {{
    yield %p
  }} : bool
  return %y
}}"""


@pytest.mark.parametrize("p", [False, True])
def test_a_safe_short_circuit_becomes_a_select(p):
    after = """func @f(%p: bool, %a: i64, %b: i64) {
      %c = sub %a, %b : i64
      %test = lt %c, %a : bool
      %y = select %p, %test, %p : bool
      return %y
    }"""
    check_pass("simplify", SHORT_CIRCUIT.format(op="sub"), after, gradients=False, p=p)


def test_a_short_circuit_that_guards_a_division_stays():
    check_pass("simplify", SHORT_CIRCUIT.format(op="quot"), gradients=False, p=False, b=0)
