"""A result belongs to one op, and a pass leaves its input as it was."""

import pytest
import torch

import tritongrad
from tritongrad.ir import Function, Op, VerifyError, interpret, parse, to_text, verify
from tritongrad.passes import pipeline
from tritongrad.passes.lower.lowering import lower
from tritongrad.passes.lower.machine.gpu import Gpu
from tritongrad.passes.optimize.dead_code import eliminate_dead_code

# It has a dead carry, a carry that never changes, and a size that is a constant's value.
TEXT = """tritongrad.ir version 2
func @f(%x: f32[3]) {
  %n = constant <value = 2> : i64
  %positions = iota : i64[%n]
  %last, %unused, %same = scan %t in %n carries(%h = %x, %dead = %x, %w = %x) xs(%i = %positions) {
    %next = mul %h, %w : f32[3]
    %more = add %dead, %next : f32[3]
    yield carries(%next, %more, %w)
  } : f32[3], f32[3], f32[3]
  %y = gather %last, %positions : f32[%n]
  return %y
}
"""


def test_a_second_op_cannot_be_built_with_a_result():
    op = parse(TEXT).ops[-1]
    with pytest.raises(AssertionError, match="is a result of <gather"):
        Op(op.name, op.operands, op.results)


def test_the_verifier_rejects_a_function_whose_op_was_taken_apart():
    function = parse(TEXT)
    loop = function.ops[2]
    new = loop.replace(reverse=True)
    verify(Function(function.params, [*function.ops[:2], new, function.ops[3]], function.results))
    with pytest.raises(VerifyError, match=r"scan: %last.* is defined here, but belongs to <scan"):
        verify(function)
    with pytest.raises(AssertionError, match="taken apart already"):
        loop.replace(reverse=True)


def test_a_trial_leaves_the_results_with_their_op():
    function = parse(TEXT)
    trial = function.ops[-1].trial(attrs={"overlaps": True})
    verify(function)
    with pytest.raises(VerifyError, match="belongs to"):
        verify(Function(function.params, [*function.ops[:-1], trial], function.results))


@pytest.mark.parametrize("name", ["dead_code", "simplify", "hoist", "scan_indexed"])
def test_a_pass_leaves_its_input_as_it_was(name):
    function, x = parse(TEXT), torch.tensor([1.0, 2.0, 3.0])
    (step,) = pipeline.PASSES[name]
    verify(result := step.transform(function))
    verify(function)
    assert to_text(function) == TEXT
    assert interpret(result, [x])[0].tolist() == [1, 8]


def test_dead_code_elimination_copies_only_what_changes():
    pruned = eliminate_dead_code(function := parse(TEXT))
    assert [a is b for a, b in zip(pruned.ops, function.ops, strict=True)] == [
        True,
        True,
        False,
        False,
    ]
    assert eliminate_dead_code(pruned).ops == pruned.ops


def test_lowering_leaves_the_function_that_it_records_as_it_was():
    function = parse("""tritongrad.ir version 2
    func @f(%x: f32[100000, 8], %i: i64[2], %rows: f32[2, 8]) {
      %y = scatter %x, %rows, %i <mode = "add"> : f32[100000, 8]
      %sums = reduce %y <kind = "sum", axes = [0]> : f32[8]
      return %sums
    }""")
    stages = []
    program = lower(function, ["dense"] * 3, Gpu.named(), lambda name, x: stages.append(x) or x)
    assert any(getattr(x, "kernel", None) and x.kernel.parts for x in program.body)  # it was split
    for stage in (function, *stages):
        verify(stage)


def test_backward_finds_the_results_of_a_loop_that_was_pruned_for_it():
    def fn(xs):
        return tritongrad.scan(lambda h, x: ((h * x).sin(), h * h), xs[0], xs)

    xs = torch.rand(4, 2, requires_grad=True)
    compiled = tritongrad.compile(fn, target="reference", fullgraph=True)
    found, expected = (torch.autograd.grad(f(xs)[0].sum(), xs) for f in (compiled, fn))
    torch.testing.assert_close(found, expected)
