"""The steps between `linearize` and `transpose`: what they split, save and recompute."""

import pytest

from support.ir_text import assert_same_meaning, assert_same_text, op_names, parse, run
from tritongrad.passes.autodiff.disconnect_recompute import disconnect_recompute
from tritongrad.passes.autodiff.partition import partition
from tritongrad.passes.autodiff.unzip import unzip


def check(transform, primal_count, before, after=None, **given):
    result = transform(parse(before), primal_count)
    assert_same_text(result, after or before)
    assert_same_meaning(result, parse(before), gradients=False, **given)


def test_a_while_becomes_a_while_that_tapes_and_a_scan():
    before = """func @f(%go: bool, %h0: f32, %limit: f32, %d_h0: f32) {
      %n, %stop, %last, %d_last = while %t carries(%p = %go, %h = %h0, %d_h = %d_h0) {
        %h1 = exp %h : f32
        %d_h1 = mul %d_h, %h1 : f32
        %p1 = lt %h1, %limit : bool
        yield carries(%p1, %h1, %d_h1)
      } : i64, bool, f32, f32
      return %last, %d_last
    }"""
    after = """func @f(%go: bool, %h0: f32, %limit: f32, %d_h0: f32) {
      %n, %stop, %last, %tape = while %t carries(%p = %go, %h = %h0) {
        %h1 = exp %h : f32
        %p1 = lt %h1, %limit : bool
        yield carries(%p1, %h1) ys(%h1)
      } : i64, bool, f32, f32[%n]
      %d_last = scan %t in %n carries(%d_h = %d_h0) xs(%h1 = %tape) {
        %d_h1 = mul %d_h, %h1 : f32
        yield carries(%d_h1)
      } : f32
      return %last, %d_last
    }"""
    check(unzip, 3, before, after, limit=5)


def test_inputs_and_invariants_are_not_taped():
    before = """func @f(%xs: f32[9], %w: f32, %d_h0: f32) {
      %d_last = scan %t in 9 carries(%d_h = %d_h0) xs(%x = %xs) {
        %rate = exp %w : f32
        %slope = mul %x, %rate : f32
        %d_h1 = mul %d_h, %slope : f32
        yield carries(%d_h1)
      } : f32
      return %d_last
    }"""
    after = """func @f(%xs: f32[9], %w: f32, %d_h0: f32) {
      %rate = exp %w : f32
      %d_last = scan %t in 9 carries(%d_h = %d_h0) xs(%x = %xs) {
        %slope = mul %x, %rate : f32
        %d_h1 = mul %d_h, %slope : f32
        yield carries(%d_h1)
      } : f32
      return %d_last
    }"""
    check(unzip, 2, before, after)


@pytest.mark.parametrize("p", [False, True])
def test_a_branch_yields_what_is_costly_to_recompute(p):
    before = """func @f(%p: bool, %x: f32[2, 2], %d_x: f32[2, 2]) {
      %d_y = cond %p {
        %square = dot %x, %x : f32[2, 2]
        %d_a = mul %d_x, %square : f32[2, 2]
        yield %d_a
      } {
        %slope = cos %x : f32[2, 2]
        %d_b = mul %d_x, %slope : f32[2, 2]
        yield %d_b
      } : f32[2, 2]
      return %d_y
    }"""
    after = """func @f(%p: bool, %x: f32[2, 2], %d_x: f32[2, 2]) {
      %saved = cond %p {
        %square = dot %x, %x : f32[2, 2]
        yield %square
      } {
        %zeros = constant <value = 0.0> : f32[2, 2]
        yield %zeros
      } : f32[2, 2]
      %d_y = cond %p {
        %d_a = mul %d_x, %saved : f32[2, 2]
        yield %d_a
      } {
        %slope = cos %x : f32[2, 2]
        %d_b = mul %d_x, %slope : f32[2, 2]
        yield %d_b
      } : f32[2, 2]
      return %d_y
    }"""
    check(unzip, 2, before, after, p=p)


@pytest.mark.parametrize("transform", [disconnect_recompute, unzip])
def test_regions_without_tangents_stay_whole(transform):
    text = """func @f(%h0: f32, %d_x: f32) {
      %y = recompute {
        %last = scan %t in 9 carries(%h = %h0) {
          %h1 = sin %h : f32
          yield carries(%h1)
        } : f32
        yield %last
      } : f32
      %d_y = mul %d_x, %y : f32
      return %y, %d_y
    }"""
    check(transform, 1, text)


def test_the_smallest_value_after_a_matmul_is_saved():
    function = parse("""func @f(%x: f32[2, 2], %d_z: f32[9, 2, 2]) {
      %a = dot %x, %x : f32[2, 2]
      %b = broadcast %a <axes = [1, 2]> : f32[9, 2, 2]
      %slope = cos %b : f32[9, 2, 2]
      %d_y = mul %d_z, %slope : f32[9, 2, 2]
      return %d_y
    }""")
    forward, linear = partition(function, primal_count=1, result_count=0)
    assert [x.name for x in forward.results] == ["a"]
    assert op_names(linear.ops) == ["broadcast", "cos", "mul"]


@pytest.mark.parametrize(("op", "saved"), [("recompute", 0), ("cond %p", 1)])
def test_a_recomputed_region_saves_nothing_new(op, saved):
    other_branch = "{ yield %x }" if op != "recompute" else ""
    function = parse(f"""func @f(%p: bool, %x: f32[2, 2]) {{
      %y = {op} {{
        %a = dot %x, %x : f32[2, 2]
        %b = sin %a : f32[2, 2]
        yield %b
      }} {other_branch} : f32[2, 2]
      return %y
    }}""")
    forward = run("forward", function)
    assert len({*forward.results[1:]} - {*forward.params}) == saved
    assert_same_meaning(function, function)


def test_an_inner_while_is_recomputed_for_its_taped_trip_count():
    function = parse("""func @f(%h0: f64, %counts: i64[3]) {
      %last = scan %i in 3 carries(%a = %h0) xs(%count = %counts) {
        %zero = constant <value = 0> : i64
        %go = lt %zero, %count : bool
        %n, %stop, %a1 = while %j carries(%p = %go, %b = %a) {
          %b1 = sin %b : f64
          %one = constant <value = 1> : i64
          %done = add %j, %one : i64
          %p1 = lt %done, %count : bool
          yield carries(%p1, %b1)
        } : i64, bool, f64
        yield carries(%a1)
      } : f64
      return %last
    }""")
    names = op_names(run("linear", function).ops)
    assert names.count("scan") == 3 and "while" not in names
    assert_same_meaning(function, function, counts=[2, 0, 5])
