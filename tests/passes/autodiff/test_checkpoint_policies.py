import pytest

from support.ir_text import assert_same_meaning, check_pass, op_names, parse, run
from tritongrad import ir

SCAN = """func @f(%n: i64, %h0: f64[2], %w: f64[2], %xs: f64[{length}, 2]) {{
  %last, %all = checkpoint <policy = {policy}> {{
    %final, %ys = scan %t in {length} {direction} carries(%h = %h0) xs(%x = %xs) {{
      %index = cast %t : f64
      %shift = broadcast %index <axes = []> : f64[2]
      %a = mul %h, %w : f64[2]
      %b = add %a, %shift : f64[2]
      %c = mul %b, %x : f64[2]
      %h1 = sin %c : f64[2]
      yield carries(%h1) ys(%a)
    }} : f64[2], f64[{length}, 2]
    yield %final, %ys
  }} : f64[2], f64[{length}, 2]
  return %last, %all
}}"""
WHILE = """func @f(%n: i64, %go: bool, %h0: f64[2], %w: f64[2]) {{
  %last = checkpoint <policy = {policy}> {{
    %count, %stop, %final = while %t carries(%p = %go, %h = %h0) {{
      %a = mul %h, %w : f64[2]
      %h1 = sin %a : f64[2]
      %p1 = lt %t, %n : bool
      yield carries(%p1, %h1)
    }} : i64, bool, f64[2]
    yield %final
  }} : f64[2]
  return %last
}}"""


def check(text, **given):
    applied = run("apply_checkpoints,expand_gradients", parse(text))
    assert "checkpoint" not in op_names(applied.ops)
    assert_same_meaning(applied, parse(text), **given)


@pytest.mark.parametrize("policy", ['"sqrt"', 2])
@pytest.mark.parametrize(("length", "direction"), [(7, "reverse"), ("%n", "")])
def test_a_scan_keeps_its_gradient(policy, length, direction):
    check(SCAN.format(policy=policy, length=length, direction=direction), n=5)


@pytest.mark.parametrize("policy", ['"sqrt"', 3])
def test_a_while_keeps_its_gradient(policy):
    check(WHILE.format(policy=policy), n=6)


@pytest.mark.parametrize(("policy", "states"), [('"sqrt"', 10), (4, 4)])
def test_how_many_states_are_saved(policy, states):
    forward = run("forward", parse(SCAN.format(policy=policy, length=100, direction="")))
    computed = [x for x in forward.results[2:] if x.op and isinstance(x.op, ir.Loop)]
    assert [x.shape for x in computed if x.dtype.is_floating_point] == [(states, 2)]


@pytest.mark.parametrize("name", ["apply_checkpoints", "drop_checkpoints"])
def test_a_recomputed_region_has_no_policy(name):
    text = """func @f(%h0: f32) {
      %last = recompute {
        %final = scan %t in 9 carries(%h = %h0) {
          %h1 = sin %h : f32
          yield carries(%h1)
        } : f32
        yield %final
      } : f32
      return %last
    }"""
    check_pass(name, text)
