"""Each op's derivative and transpose, against torch's autograd."""

import pytest
import torch

from support.ir_text import arguments, assert_same_meaning, parse
from tritongrad import ir
from tritongrad.ir.ops import ARITHMETIC, Trait
from tritongrad.passes.autodiff.derivative_rules import DERIVATIVE_RULES
from tritongrad.passes.autodiff.transpose import transpose
from tritongrad.passes.autodiff.transpose_rules import TRANSPOSE_RULES

ELEMENTWISE = [
    name
    for name, op in ARITHMETIC.items()
    if "f" in op.dtypes and Trait.COMPARISON not in op.traits
]
HEAD = "func @f(%x: f64[2, 3], %z: f64[2, 3], %w: f64[3, 2], %p: bool[2, 3], %i: i64[2])"
OTHERS = [
    "select %p, %x, %z : f64[2, 3]",
    "cast %x : f32[2, 3]",
    "broadcast %x <axes = [0, 2]> : f64[2, 4, 3]",
    "transpose %x <order = [1, 0]> : f64[3, 2]",
    "reshape %x : f64[6]",
    "slice %x <axis = 1, start = 1, step = 1> : f64[2, 1]",
    "slice %x <axis = 1, start = 0, step = 2> : f64[2, 2]",
    "flip %x <axis = 1> : f64[2, 3]",
    "concat %x, %z, %x <axis = 1> : f64[2, 9]",
    *(f'reduce %x <kind = "{k}", axes = [1]> : f64[2]' for k in ("sum", "prod", "max", "min")),
    "dot %x, %w : f64[2, 2]",
    "gather %w, %i : f64[2, 2]",
    'scatter %x, %z, %i <mode = "add"> : f64[2, 3]',
    'scatter %x, %z, %i <mode = "set"> : f64[2, 3]',
    "identity %x : f64[2, 3]",
    "copy %x : f64[2, 3]",
    'fence %x <against = "fusion"> : f64[2, 3]',
]


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_an_elementwise_op(name):
    """It is tried at those of some points where it is defined, so a new op needs no case here."""
    definition = ARITHMETIC[name]
    names = "abc"[: definition.operands]
    points = torch.tensor([-1.7, -0.6, 0.3, 0.8, 1.4, 2.2], dtype=torch.float64)
    operands = torch.stack([points.roll(k) for k in range(len(names))])
    is_defined = definition.function(*operands).isfinite()
    if name == "pow":  # its slope in the exponent needs a positive base
        is_defined &= operands[0] > 0
    type = f"f64[{int(is_defined.sum())}]"
    params, values = (", ".join(f"%{x}{end}" for x in names) for end in (f": {type}", ""))
    function = parse(f"func @f({params}) {{ %y = {name} {values} : {type}  return %y }}")
    assert is_defined.any()
    assert_same_meaning(
        function, function, **dict(zip(names, operands[:, is_defined], strict=True))
    )


@pytest.mark.parametrize("op", OTHERS)
def test_another_op(op):
    function = parse(f"{HEAD} {{ %y = {op}  return %y }}")
    ties_and_zeros = [[0.0, 2.0, 2.0], [0.0, 0.0, 3.0]]
    assert_same_meaning(function, function, x=ties_and_zeros, p=[True, False, True], i=[1, 0])


def test_no_rule_is_left_untested():
    tested = {*ELEMENTWISE, *(op.split()[0] for op in OTHERS)}
    assert {name for name, rule in DERIVATIVE_RULES.items() if rule} <= tested
    assert TRANSPOSE_RULES.keys() <= tested


@pytest.mark.parametrize(
    "op", ["sub %x, %z : f64[2, 3]", "identity %x : f64[2, 3]"], ids=["sub", "identity"]
)
def test_the_transpose_of_an_op_that_linearize_does_not_leave(op):
    linear = parse(f"func @f(%x: f64[2, 3], %z: f64[2, 3]) {{ %y = {op}  return %y }}")
    backward, reached = transpose(linear, 0, [True])
    xs, g = arguments(linear), torch.rand(2, 3, dtype=torch.float64)
    gradients = ir.interpret(backward, [g])
    by_transpose = sum(
        (xs[i] * gradient).sum() for i, gradient in zip(reached, gradients, strict=True)
    )
    torch.testing.assert_close(by_transpose, (ir.interpret(linear, xs)[0] * g).sum())
