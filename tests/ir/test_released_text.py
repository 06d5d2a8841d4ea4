"""Text of version 1 loads in every later release. support/released_ir.py made these files."""

import warnings
from pathlib import Path

import pytest
import torch

from tritongrad import ir
from tritongrad.command import main
from tritongrad.ir.nodes import walk

FOLDER = Path(__file__).parents[1] / "released" / "ir"
VALUES = torch.load(FOLDER / "values.pt")
DUMPS = sorted(VALUES.keys() - {"by_hand"})

# What the first release defined, and the attributes that its passes wrote.
OPS = """abs acos acosh add and asin asinh atan atan2 atanh broadcast cast ceil check_index concat
cond constant copy cos cosh custom_gradient div dot eq erf erfc exp exp2 expm1 extern fence flip
floor gather gradients hash iota le linear_call log log10 log1p log2 lt max min mul ne neg not or
partial parts pow quot recompute reduce rem reshape round rsqrt scan scatter select shl shr sigmoid
sin sinh size slice sqrt stop_gradient sub tan tanh transpose trunc while xor"""
ATTRIBUTES = """against args axes axis bounded dim function group kind kwargs message mode order
overlaps policy refuse reverse_only seed seeds size sparse start step stops target trips value
weights_first wrt ys"""


def text_of(name):
    return (FOLDER / f"{name}.ir").read_text()


def parse_strictly(text):
    with warnings.catch_warnings(action="error"):
        return ir.parse(text)


def assert_runs_as_released(function, name):
    ir.verify(function)
    args, expected = VALUES[name]
    if expected is not None:
        torch.testing.assert_close(ir.interpret(function, args), expected, equal_nan=True)


@pytest.mark.parametrize("name", DUMPS)
def test_a_dump_loads_and_runs(name, capsys):
    assert_runs_as_released(parse_strictly(text_of(name)), name)
    assert main(["opt", str(FOLDER / f"{name}.ir"), "--passes", "dead_code,hoist"]) == 0
    assert_runs_as_released(parse_strictly(capsys.readouterr().out), name)


def test_the_dumps_hold_every_op_and_attribute_of_the_release():
    ops = [op for name in DUMPS for op in walk(ir.parse(text_of(name)).ops)]
    assert {*OPS.split()} - {op.name for op in ops} == {"copy"}  # which by_hand.ir has
    assert {key for op in ops for key in op.attrs} == {*ATTRIBUTES.split()}


def test_a_request_for_gradients_still_expands(capsys):
    assert main(["opt", str(FOLDER / "request.capture.ir"), "--passes", "expand_gradients"]) == 0
    x, y, i = VALUES["request.capture"][0]
    found = ir.interpret(ir.parse(capsys.readouterr().out), [x, y, i])
    x, y = x.clone().requires_grad_(), y.clone().requires_grad_()
    expected = torch.autograd.grad(((x * y).sin() * x * x).sum(), [x, y])
    torch.testing.assert_close(found, [*expected])


@pytest.mark.parametrize("name", ["segments.capture", "slots.capture"])
def test_a_checkpoint_policy_still_applies(name, capsys):
    assert main(["opt", str(FOLDER / f"{name}.ir"), "--passes", "apply_checkpoints"]) == 0
    text = capsys.readouterr().out
    assert "policy" in text_of(name) and "policy" not in text
    assert ("bounded = true" if name == "segments.capture" else "custom_gradient") in text
    assert_runs_as_released(ir.parse(text), name)


def test_what_only_version_1_allowed_is_upgraded():
    with pytest.warns(UserWarning, match="so it is dropped") as caught:
        function = ir.parse(text_of("by_hand"))
    assert str(caught[0].message).startswith("line 4: `neg` cannot have this `policy` attribute")
    assert_runs_as_released(function, "by_hand")
    upgraded = ir.to_text(function)
    assert upgraded.startswith("tritongrad.ir version 2\n")
    assert_runs_as_released(parse_strictly(upgraded), "by_hand")
    with pytest.raises(ir.VerifyError, match="no attribute `policy`"):
        ir.verify(ir.parse(text_of("by_hand").replace("version 1", "version 2")))


def test_a_request_gets_the_attributes_that_version_1_did_not_require():
    text = text_of("request.capture").replace(", stops = [$3], group = 1, weights_first = true", "")
    ir.verify(function := parse_strictly(text))
    assert "stops = [], group = 8, weights_first = true" in ir.to_text(function)


def test_what_version_1_rejected_is_still_rejected():
    with pytest.raises(ir.VerifyError, match="`mode` must be"):
        ir.verify(
            ir.parse(
                text_of(next(x for x in DUMPS if '"set"' in text_of(x))).replace('"set"', '"sub"')
            )
        )


def test_text_that_needs_no_upgrade_prints_as_it_was_written():
    text = text_of("request.capture")
    assert ir.to_text(ir.parse(text)) == text
