"""What the verifier rejects, and how it says so."""

import pytest

from support.samples.ir_samples import POWERS
from tritongrad.ir import Function, Op, VerifyError, parse, verify
from tritongrad.ir.ops import Stage


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ("mul %y, %x : f32[%n]", "mul %y, %limit : f32[%n]", "mul at model.py:7: operands have"),
        ("lt %top, %limit : bool", "lt %top, %limit : f32", "results have types"),
        ('"max"', '"median"', '`kind` must be "sum" or'),
        ("axes = [0]", "axes = [1]", "bad axes"),
        ("axes = [0]", "axis = 0", "no attribute `axis`. This op takes kind, axes."),
        (", axes = [0]", "", "`axes` is missing"),
        ("axes = [0]", "axes = [false]", "`axes` must be a list of axes"),
        ("mul %y, %x", "mul %y, %x <fast = true>", "no attribute `fast`. This op takes none."),
        ("mul %y, %x", 'fence %y <against = "fussion">', 'must be "fusion" or "sinking"'),
        ("mul %y, %x", "stop_gradient %y <reverse_only = 1>", "must be true or false"),
        ("mul %y, %x", 'checkpoint <policy = "half"> { yield %y }', 'must be "sqrt" or a number'),
        ("mul %y, %x", 'extern %y <target = "aten.neg.default", args = [$1]>', "does not have"),
        ("yield c", 'check %again <error = "Oops", message = ""> yield c', "`error` must be"),
        ("yield c", 'check %top <error = "ValueError", message = ""> yield c', "must be bool"),
        ("f32[%n*%trips]\n", "f32[%n + %trips]\n", "number of elements"),
        ("carries(%again, %next)", "carries(%again, %top)", "next carries"),
        ("mul %y, %x", "mul %y", "the number of operands must be 2, not 1"),
        ("mul %y, %x", "mul %y, %x { yield %y }", "the number of regions must be 0, not 1"),
        ("mul %y, %x", "cond %running { yield %y }", "the number of regions must be 2, not 1"),
        ("mul %y, %x", "gather %y", "there must be an index"),
        ("mul %y, %x", "concat <axis = 0>", "an operand, a result or an axis is missing"),
        ("mul %y, %x", 'recompute <policy = "sqrt"> { yield %y }', "no attribute `policy`"),
        ("value = true", "value = 1.0", "wrong kind"),
        ("%limit: f32)", "%limit: f32, %odd: f32[%limit])", "must be one i64"),
    ],
)
def test_the_verifier_rejects(old, new, phrase):
    with pytest.raises(VerifyError, match=phrase):
        verify(parse(POWERS.replace(old, new)))


def test_the_verifier_rejects_a_value_that_leaves_its_region():
    function = parse(POWERS)
    leaking = type(function)(function.params, function.ops, function.ops[1].regions[0].results)
    with pytest.raises(VerifyError, match="used where it is not defined"):
        verify(leaking)


@pytest.mark.parametrize(
    ("op", "legal"),
    [
        ('checkpoint <policy = "sqrt"> { yield %x } : f32[1]', "captured"),
        ("stop_gradient %x : f32[1]", "captured or expanded or linearized"),
        ("linear_call %x (%g: f32[1]) { yield %g } : f32[1]", "linearized"),
        ('partial %x <kind = "sum", axes = [0]> : f32[1]', "lowered"),
    ],
)
def test_the_verifier_rejects_an_op_that_is_out_of_stage(op, legal):
    body = f"%z = cond %p {{ %y = {op} yield %y }} {{ yield %x }} : f32[1] return %z"
    function = parse(f"tritongrad.ir version 2 func @f(%x: f32[1], %p: bool) {{ {body} }}")
    verify(function)
    for stage in Stage:
        if stage in legal:
            verify(function, stage)
            continue
        with pytest.raises(
            VerifyError, match=f"only in IR that is {legal}, and this IR is {stage}"
        ):
            verify(function, stage)


@pytest.mark.parametrize(
    ("name", "phrase"), [("host", "private to one pass"), ("times", "no such op")]
)
def test_the_verifier_rejects_an_op_that_text_cannot_hold(name, phrase):
    with pytest.raises(VerifyError, match=phrase):
        verify(Function([], [Op(name, [], [])], []))
