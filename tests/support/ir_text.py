"""For tests of passes on IR text, which capture nothing and build no kernel.

The oracle is eager PyTorch: the interpreter makes one torch call for each op, so torch's autograd
can differentiate a run of it. It does not know of `stop_gradient` or `custom_gradient`.
"""

import re

import torch

from tritongrad import ir
from tritongrad.frontend.aten.extern_gradient import pullback
from tritongrad.ir import dims
from tritongrad.ir.nodes import walk
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.text.printer import VERSION
from tritongrad.passes import pipeline
from tritongrad.passes.lower.machine.gpu import Gpu
from tritongrad.passes.manager import PassManager
from tritongrad.passes.optimize.dead_code import eliminate_dead_code

PASSES = PassManager(pullback, lambda name, function: None)
MACHINE = Gpu.named()


def parse(text):
    """A verified function, from text that has no version line."""
    function = ir.parse(f"tritongrad.ir version {VERSION}\n{text}")
    ir.verify(function)
    return function


def run(names, function):
    """Run passes as `tritongrad opt --passes` does."""
    for name in names.split(","):
        function = PASSES.run_by_name(name, function, machine=MACHINE)
    return function


def check_pass(names, before, after=None, *, gradients=None, **given):
    """The passes turn `before` into `after`, or else leave it as it is, and keep what it computes.

    Gradients are compared too, by default if the first pass runs before autodiff.
    For `given`, see `arguments`.
    """
    result = run(names, parse(before))
    assert_same_text(result, after or before)
    if gradients is None:
        gradients = names.split(",")[0] in pipeline.BEFORE_AUTODIFF
    assert_same_meaning(result, parse(before), gradients=gradients, **given)


def rewrite_loops(function, change):
    """Replace each outermost loop by what `change(loop)` emits, as lowering does."""

    class Changer(Rewriter):
        def visit(self, op):
            if not isinstance(op, ir.Loop):
                return self.copy(op)
            loop, results = Rewriter(self.mapping).draft(op)
            changed = dict(zip(loop.results, change(loop), strict=True))
            return [changed[x] for x in results]

    result = Changer().function(function)
    ir.verify(result)
    return eliminate_dead_code(result)


def canonical(function):
    """Its text, with the values numbered in order of appearance."""
    numbers = {}
    text = ir.to_text(function).partition("\n")[2]
    return re.sub(r"%\w+", lambda name: f"%{numbers.setdefault(name[0], len(numbers))}", text)


def assert_same_text(function, expected):
    """Value names, comments and white space make no difference."""
    assert canonical(function) == canonical(parse(expected)), "\n" + ir.to_text(function)


def op_names(ops):
    return [op.name for op in walk(ops)]


def the_loop(function):
    (loop,) = (op for op in function.ops if isinstance(op, ir.Loop))
    return loop


def arguments(function, **given):
    """Those that are `given` by name. Other floats are in (0.5, 1.5), indices are 0 or 1, a scalar
    integer is 3 and a bool is true."""
    found = {}
    for param in function.params:
        shape = [dims.evaluate(size, lambda x: int(found[x])) for size in param.shape]
        if param.name in given:
            found[param] = torch.as_tensor(given[param.name], dtype=param.dtype).expand(shape)
        elif param.dtype.is_floating_point:
            found[param] = (torch.rand(shape) + 0.5).to(param.dtype)
        elif param.dtype == torch.bool or not shape:
            found[param] = torch.full(shape, 3).to(param.dtype)
        else:
            found[param] = torch.randint(2, shape, dtype=param.dtype)
    return [x.clone() for x in found.values()]


def assert_same_meaning(function, original, *, gradients=True, **given):
    """`function` has the values of `original`, and our gradients of it are torch's of that."""
    args = arguments(original, **given)
    expected = ir.interpret(original, args)
    torch.testing.assert_close(ir.interpret(function, args), expected, equal_nan=True)
    if gradients:
        seeds = [torch.rand(y.shape).to(y.dtype) for y in expected]
        torch.testing.assert_close(
            our_gradients(function, args, seeds), eager_gradients(original, args, seeds)
        )


def eager_gradients(function, args, seeds):
    """By each floating parameter. Where there is none, zeros."""
    leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in args]
    wrt = [x for x in leaves if x.requires_grad]
    results = ir.interpret(function, leaves, in_place=False)
    terms = [(y * seed).sum() for y, seed in zip(results, seeds, strict=True) if y.requires_grad]
    if not terms:
        return [torch.zeros_like(x) for x in wrt]
    return list(torch.autograd.grad(terms, wrt, materialize_grads=True))


def our_gradients(function, args, seeds):
    """The same from the autodiff passes, with no pass before them."""
    wrt = [i for i, x in enumerate(args) if x.is_floating_point()]
    linearized = PASSES.differentiate(function, wrt)
    backward, reached = PASSES.backward(linearized, [True] * len(seeds))
    residuals = ir.interpret(linearized.forward, args)[len(seeds) :]
    found = ir.interpret(backward, [*residuals, *(seeds[i] for i in linearized.active)])
    gradients = dict(zip(reached, found, strict=True))
    return [gradients.get(k, torch.zeros_like(args[i])) for k, i in enumerate(wrt)]
