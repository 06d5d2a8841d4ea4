"""The analyses that tell the driver what eager autograd would have recorded and saved."""

import pytest
import torch

from support.ir_text import arguments, assert_same_text, parse, run
from tritongrad import ir
from tritongrad.passes.autodiff.aliased_residuals import aliased_residuals
from tritongrad.passes.autodiff.connectivity.connections import Connections
from tritongrad.passes.autodiff.connectivity.reachable_inputs import bit_mask
from tritongrad.passes.autodiff.connectivity.result_dependences import result_dependences

ROTATION = """func @f(%n: i64, %a0: f32, %b0: f32, %c0: f32) {{
  %a9, %b9, %c9 = scan %t in {length} carries(%a = %a0, %b = %b0, %c = %c0) {{
    %c1 = sin %a : f32
    yield carries(%b, %c, %c1)
  }} : f32, f32, f32
  return %a9, %b9
}}"""
BRANCH = """func @f(%p: bool, %x: f32, %w: f32) {
  %y = cond %p {
    %product = mul %x, %w : f32
    yield %product
  } {
    yield %x
  } : f32
  return %y
}"""


def assert_like_eager(text, **given):
    function = parse(text)
    args = [x.requires_grad_(x.is_floating_point()) for x in arguments(function, **given)]
    wrt = [i for i, x in enumerate(args) if x.requires_grad]
    results = ir.interpret(function, args)
    masks = []
    for y in results:
        found = torch.autograd.grad(y, [args[i] for i in wrt], allow_unused=True, retain_graph=True)
        masks.append(bit_mask(i for i, g in zip(wrt, found, strict=True) if g is not None))

    connections = Connections(function, wrt)
    further = ir.interpret(connections.function, args)[len(results) :]
    ours = connections.on_run([int(x) for x in (*(args[i] for i in connections.sizes), *further)])
    assert [*ours.masks] == masks
    if not connections.is_static:
        assert [*ours.unchanged] == [j for j, y in enumerate(results) if y.is_leaf]
    return connections


@pytest.mark.parametrize("p", [False, True])
def test_a_branch_decides_at_run_time(p):
    assert not assert_like_eager(BRANCH, p=p).is_static


@pytest.mark.parametrize("n", [0, 1, 2, 4])
def test_a_symbolic_trip_count_is_left_to_the_host(n):
    text = ROTATION.format(length="%n")
    connections = assert_like_eager(text, n=n)
    assert connections.sizes == [0]
    assert_same_text(connections.function, text)


@pytest.mark.parametrize("length", [1, 3, 8])
def test_a_constant_trip_count_decides_at_compile_time(length):
    text = ROTATION.format(length=length)
    connections = assert_like_eager(text)
    assert connections.is_static
    assert_same_text(connections.function, text)


def test_a_result_that_another_is_computed_from_is_found():
    function = parse("""func @f(%x: f32) {
      %h = tanh %x : f32
      %after = neg %h : f32
      %beside = exp %x : f32
      return %h, %after, %beside
    }""")
    assert result_dependences(function, [True] * 3) == {0: {1}}
    assert result_dependences(function, [True, False, True]) == {}


@pytest.mark.parametrize(("op", "aliased"), [("add", {0, 1}), ("mul", set())])
def test_a_residual_needs_protection_only_if_eager_does_not_save_it(op, aliased):
    captured = parse(f"""func @f(%x: f32[4], %w: f32[4]) {{
      %a = {op} %x, %w : f32[4]
      %y = sin %a : f32[4]
      return %y
    }}""")
    found = aliased_residuals(captured, [0, 1], run("forward", captured), first_residual=1)
    assert {param for _, param in found.inputs} == aliased and not found.results
