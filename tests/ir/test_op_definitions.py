"""What each op's definition claims is true of its evaluation, and the manual says the same."""

import itertools
import math
import re
from pathlib import Path

import pytest
import torch

import tritongrad
from support.samples import catalogue
from tritongrad.ir import Function, Value, build, interpret, ops, parse, verify
from tritongrad.ir.ops import ARITHMETIC, DEFINITIONS, Stage, Trait, has_trait
from tritongrad.ir.types import TensorType

# A use of each op that takes tensors and has no region. The arithmetic ones are added below.
PARAMETERS = """%x: f64[2, 3, 4], %y: f64[2, 3, 4], %v: f64[4], %w: f64[2, 4, 5],
%i: i64[2, 3, 4], %j: i64[2, 3, 4], %k: i64[2], %mask: bool[2, 3, 4]"""
SAMPLES = [
    "select %mask, %x, %y : f64[2, 3, 4]",
    "cast %x : f32[2, 3, 4]",
    "broadcast %x <axes = [0, 1, 3]> : f64[2, 3, 5, 4]",
    "broadcast %v <axes = [2]> : f64[2, 3, 4]",
    "transpose %x <order = [1, 2, 0]> : f64[3, 4, 2]",
    "broadcast %x <axes = [0, 2, 3]> : f64[2, 5, 3, 4]",
    "transpose %x <order = [0, 1, 2]> : f64[2, 3, 4]",
    "reshape %x : f64[2, 3, 2, 2]",
    "slice %x <axis = 2, start = 1, step = 2> : f64[2, 3, 2]",
    "flip %x <axis = 1> : f64[2, 3, 4]",
    "flip %x <axis = 2> : f64[2, 3, 4]",
    "concat %x, %y <axis = 2> : f64[2, 3, 8]",
    'reduce %x <kind = "sum", axes = [0, 1]> : f64[4]',
    'reduce %x <kind = "max", axes = [2]> : f64[2, 3]',
    'reduce %x <kind = "prod", axes = [1]> : f64[2, 4]',
    'partial %x <kind = "sum", axes = [1]> : f64[1, 2, 4]',
    "dot %x, %w : f64[2, 3, 5]",
    "gather %x, %k : f64[2, 3, 4]",
    'scatter %x, %y, %k <mode = "add"> : f64[2, 3, 4]',
    "check_index %i <size = 9> : i64[2, 3, 4]",
    'fence %x <against = "fusion"> : f64[2, 3, 4]',
    *(f"{name} %x : f64[2, 3, 4]" for name in ("identity", "copy", "stop_gradient")),
]
for _name, _op in ARITHMETIC.items():
    _dtype, _operands = ("f64", ["%x", "%y"]) if "f" in _op.dtypes else ("i64", ["%i", "%j"])
    _dtype = "bool" if Trait.COMPARISON in _op.traits else _dtype
    SAMPLES.append(f"{_name} {', '.join(_operands[: _op.operands])} : {_dtype}[2, 3, 4]")


def op_of(sample):
    function = parse(f"tritongrad.ir version 2 func @f({PARAMETERS}) {{ %z = {sample} return }}")
    verify(function)
    return function.ops[0]


OPS = [op_of(sample) for sample in SAMPLES]


def arguments(op):
    def sample(x):
        if x.name == "k":
            return torch.tensor([1, 0])
        if x.dtype == torch.float64:
            return torch.rand(x.shape, dtype=x.dtype) + (1 if op.name == "acosh" else 0)
        return (
            (torch.rand(x.shape) < 0.5) if x.dtype == torch.bool else torch.randint(1, 9, x.shape)
        )

    return [sample(x) for x in op.operands]


def run(op, args, shape=None, attrs=None):
    """Verify and run `op` on `args`, with another shape of result and other attributes if given."""
    params = [Value(TensorType(x.dtype, tuple(x.shape))) for x in args]
    type = op.result.type if shape is None else op.result.type.with_shape(shape)
    with build.block() as block:
        result = build.one(op.name, params, type, **(op.attrs if attrs is None else attrs))
    verify(function := Function(params, block, [result]))
    return interpret(function, args)[0]


def test_each_name_is_defined_once():
    assert len(DEFINITIONS) == sum(len(family.OPS) for family in ops.FAMILIES)


def test_the_interpreter_runs_every_op_that_reaches_it():
    missing = {name for name, op in DEFINITIONS.items() if op.evaluate is None}
    assert missing.isdisjoint(ops.legal_at(Stage.EXPANDED) | ops.legal_at(Stage.LOWERED))
    assert missing & (ops.legal_at(Stage.CAPTURED) | ops.legal_at(Stage.LINEARIZED)) == {
        "event",
        "gradients",
        "linear_call",
    }


def test_every_op_with_an_axis_map_has_a_sample():
    with_axes = {name for name, op in DEFINITIONS.items() if op.axes}
    assert with_axes - {op.name for op in OPS} == {"check"}  # which has no result to look at


def test_a_linked_axis_is_read_only_at_the_same_position():
    for op in OPS:
        args, others = arguments(op), arguments(op)
        before = run(op, args)
        for position in range(len(args)):
            links = ops.axis_links(op, position)
            if has_trait(op, Trait.ELEMENTWISE, Trait.IDENTITY):
                assert links == {0: 0, 1: 1, 2: 2}, op
            for source, target in links.items():
                changed = [x.clone() for x in args]
                changed[position].select(source, 0).copy_(others[position].select(source, 1))
                after, rest = run(op, changed), before.shape[target] - 1
                assert before.shape[target] == args[position].shape[source], op
                assert torch.equal(after.narrow(target, 1, rest), before.narrow(target, 1, rest)), (
                    op
                )


def test_batched_attributes_do_the_same_work_for_each_item():
    unbatchable = set()
    for op in OPS:
        if (attrs := ops.batched_attributes(op)) is None:
            unbatchable.add(op.name)
            continue
        items = [arguments(op) for _ in range(2)]
        expected = torch.stack([run(op, args) for args in items])
        stacks = [torch.stack(xs) for xs in zip(*items, strict=True)]
        torch.testing.assert_close(run(op, stacks, expected.shape, attrs), expected)
    assert unbatchable == {"dot", "gather", "scatter", "partial"}


def test_merged_attributes_do_the_same_work_on_merged_axes():
    def merged(x):
        return x.flatten(0, 1) if x.shape[:2] == (2, 3) else x

    kept_apart = []
    for sample, op in zip(SAMPLES, OPS, strict=True):
        if (attrs := ops.merged_attributes(op, (2, 3))) is None:
            kept_apart.append(sample.partition(" :")[0])
            continue
        args = arguments(op)
        expected = merged(run(op, args))
        torch.testing.assert_close(run(op, [*map(merged, args)], expected.shape, attrs), expected)
    assert [
        x for x in kept_apart if x.split()[0] not in ("dot", "gather", "scatter", "partial")
    ] == [
        "transpose %x <order = [1, 2, 0]>",
        "broadcast %x <axes = [0, 2, 3]>",
        "flip %x <axis = 1>",
        'reduce %x <kind = "prod", axes = [1]>',
    ]


def is_additive(op, positions):
    """Whether f(a + b) = f(a) + f(b) in the operands at `positions`, with the others fixed."""
    a, others = arguments(op), arguments(op)
    a, others = ([8 * x - 4 if x.is_floating_point() else x for x in xs] for xs in (a, others))
    b = [others[i] if i in positions else x for i, x in enumerate(a)]
    both = [x + b[i] if i in positions else x for i, x in enumerate(a)]
    return torch.allclose(run(op, both), run(op, a) + run(op, b), atol=1e-5)


def test_the_linear_ops_are_those_that_say_so():
    for op in (op for op in OPS if op.result.dtype.is_floating_point):
        floats = [i for i, x in enumerate(op.operands) if x.dtype.is_floating_point]
        # Autodiff must not pass through `stop_gradient`, and never sees a `partial`.
        is_linear = is_additive(op, floats) and op.name not in ("stop_gradient", "partial")
        assert has_trait(op, Trait.LINEAR) == is_linear, op
        is_bilinear = len(floats) == 2 and all(is_additive(op, [i]) for i in floats)
        assert has_trait(op, Trait.BILINEAR) == is_bilinear, op


@pytest.mark.parametrize("name", sorted(ops.names_with(Trait.FLOAT_FUNCTION)))
def test_a_float_function_is_as_its_definition_says(name):
    op, x = ARITHMETIC[name], torch.linspace(0.1, 9, 50, dtype=torch.float64).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = op.function(x)
    assert (Trait.EAGER_SAVES_RESULT in op.traits) == any(t.is_set_to(y) for t in saved)
    (slope,) = torch.autograd.grad(y.sum(), x)
    assert (Trait.PIECEWISE_CONSTANT in op.traits) == (not slope.any())
    if op.monotonic:
        assert all(
            math.isclose(op.monotonic(a), b) for a, b in zip(x.tolist(), y.tolist(), strict=True)
        )
        assert (y.diff() >= 0).all() or (y.diff() <= 0).all()
    if op.bounds:
        assert op.bounds[0] <= y.min() and y.max() <= op.bounds[1]


def test_the_catalogue_uses_every_op_that_capture_can_emit():
    used = set()
    for fn, *kinds in catalogue.CATALOGUE.values():
        args = [catalogue.sample(kind, torch.float32).detach() for kind in kinds]
        report = tritongrad.explain(tritongrad.compile(fn, target="reference"), *args)
        used |= {op.name for op in parse(report.stages["capture"]).ops}
    integer_only = {"shl", "shr", "hash"}  # in test_dtypes, and in every random draw
    not_from_operators = {"extern", "size", "copy", "fence", "gradients", "recompute", "checkpoint"}
    not_from_operators.add("event")  # capture has replaced it by its end
    others = integer_only | not_from_operators | ops.names_with(Trait.CONTROL_FLOW)
    assert ops.legal_at(Stage.CAPTURED) - used == others


def op_rows():
    """The rows of the manual's table of ops. Torch's own functions share rows."""

    def columns(op):
        is_torch = op.description == f"As `torch.{op.name}`"
        stages = "" if op.stages == set(Stage) else ", ".join(x for x in Stage if x in op.stages)
        return (
            op.name if not is_torch else "",
            "As in torch" if is_torch else op.description,
            stages,
        )

    for family in ops.FAMILIES:
        for (_, meaning, stages), group in itertools.groupby(
            (x for x in family.OPS if x.stages), columns
        ):
            yield f"| {', '.join(f'`{op.name}`' for op in group)} | {meaning} | {stages} |"


def attribute_rows():
    for op in (op for op in DEFINITIONS.values() if op.stages):
        for name, (type, meaning, is_required) in op.attributes.items():
            values = "an [error class](#checks)" if name == "error" else type.description
            mark = "" if is_required else " (optional)"
            yield f"| `{op.name}` | `{name}`{mark} | {values} | {meaning} |"


@pytest.mark.parametrize(("heading", "rows"), [("Ops", op_rows), ("Attributes", attribute_rows)])
def test_the_manual_lists_every_op_and_attribute(heading, rows):
    page = (Path(__file__).parents[2] / "docs" / "ir.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    assert re.findall(r"(?m)^\| `.*", section) == list(rows())
