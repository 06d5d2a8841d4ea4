"""The IR's text, verifier, dimensions and interpreter."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tritongrad
from support import programs
from support.catalogue import CATALOGUE, sample
from tritongrad.ir import (
    ParseError,
    Size,
    Value,
    VerifyError,
    dims,
    interpret,
    ops,
    parse,
    to_text,
    verify,
)
from tritongrad.ir.types import INDEX
from tritongrad.passes.autodiff import rules

# Text of version 1 must open in every later release.
POWERS = """\
tritongrad.ir version 1
#0 = "model.py"
func @powers(%n: i64, %x: f32[%n], %limit: f32) {
  %go = constant <value = true> : bool
  %trips, %stopped, %last, %all = while %t carries(%running = %go, %y = %x) {
    %next = mul %y, %x : f32[%n] loc(#0:7)
    %top = reduce %next <kind = "max", axes = [0]> : f32
    %again = lt %top, %limit : bool
    yield carries(%again, %next) ys(%y)
  } : i64, bool, f32[%n], f32[%trips, %n] loc(#0:6)
  %flat = reshape %all : f32[%n*%trips]
  %both = concat %flat, %last <axis = 0> : f32[%n + %n*%trips]
  return %both
}
"""


def test_symbolic_text_parses_verifies_and_runs():
    function = parse(POWERS)
    verify(function)
    assert to_text(function) == POWERS
    (result,) = interpret(function, [2, torch.tensor([1.0, 2.0]), torch.tensor(10.0)])
    assert result.tolist() == [1, 2, 1, 4, 1, 8, 1, 16]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", " // a comment\r"),
        lambda text: text.replace("  ", "\t").rstrip(),
    ],
)
def test_the_parser_ignores_how_a_file_was_saved(change):
    assert to_text(parse(change(POWERS))) == POWERS


def assert_round_trips(report):
    assert len(report.stages) > 5
    for text in report.stages.values():
        function = parse(text)
        verify(function)
        assert to_text(function) == text


@pytest.mark.parametrize("program", programs.ALL, ids=lambda program: program.__name__)
def test_every_stage_round_trips(program):
    assert_round_trips(tritongrad.explain(program, *programs.arguments(program, 3, 2, 4)))


def test_externs_and_unusual_constants_round_trip():
    def fn(x):
        y = torch.fft.fft(x, norm="ortho").mul(1 + 2j).abs().cumsum(0, dtype=torch.float64)
        return tritongrad.recompute(torch.sin)(y).clamp(-torch.inf, 1e300) * -0.0 + torch.nan

    assert_round_trips(tritongrad.explain(fn, torch.randn(4, requires_grad=True)))


def test_the_catalogue_uses_every_primitive_that_capture_can_emit():
    used = set()
    for fn, *kinds in CATALOGUE.values():
        args = [sample(kind, torch.float32).detach() for kind in kinds]
        report = tritongrad.explain(tritongrad.compile(fn, target="reference"), *args)
        used |= {op.name for op in parse(report.stages["capture"]).ops}
    integer_only = {"quot", "shl", "shr", "hash"}  # in test_dtypes, and in every random draw
    structural = {
        *ops.CONTROL_FLOW,
        "recompute",
        "linear_call",
        "extern",
        "size",
        "copy",
        "fence",
        "gradients",
        "parts",
        "partial",
    }
    assert set(ops.RULES) - used == integer_only | structural


def test_every_float_primitive_has_a_derivative():
    exact = {
        *ops.COMPARISONS,
        "and",
        "or",
        "xor",
        "not",
        "quot",
        "shl",
        "shr",
        "hash",
        "check_index",
    }
    special = {
        *ops.CONTROL_FLOW,
        "recompute",
        "stop_gradient",
        "gradients",
        "custom_gradient",
        "linear_call",
        "extern",
        "parts",
        "partial",
    }
    covered = rules.DIFFERENTIABLE | rules.STEP_FUNCTIONS | ops.GENERATORS
    assert set(ops.RULES) - covered == exact | special


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ("mul %y, %x : f32[%n]", "mul %y, %limit : f32[%n]", "mul at model.py:7: operands have"),
        ("lt %top, %limit : bool", "lt %top, %limit : f32", "results have types"),
        ('"max"', '"median"', "no such reduction"),
        ("axes = [0]", "axes = [1]", "bad axes"),
        ("axes = [0]", "axis = 0", "wrong operands, attributes or regions"),
        ("f32[%n*%trips]\n", "f32[%n + %trips]\n", "number of elements"),
        ("carries(%again, %next)", "carries(%again, %top)", "next carries"),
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
    ("old", "new", "message"),
    [
        ("version 1", "version 2", "line 1, column 23: this release reads version 1"),
        ("mul %y, %x", "mul %y, %z", "line 6, column 21: %z is not defined here"),
        ("return %both", "return %top", "line 13, column 10: %top is not defined here"),
        ("%top =", "%next =", "line 7, column 5: %next is already defined"),
        ("= mul", "= times", "line 6, column 13: expected an op, found 'times'"),
        ("[0]", "[" * 500, "nested more than 64 deep"),
        ("%both\n}", "%both", "found the end"),
    ],
)
def test_the_parser_says_where(old, new, message):
    with pytest.raises(ParseError, match=message):
        parse(POWERS.replace(old, new))


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.integers(0, len(POWERS)), st.integers(0, 6), st.text('%"{}[]<>(),:=-*$@#1x \n', max_size=3)
)
def test_damaged_text_raises_only_our_errors(start, length, inserted):
    with contextlib.suppress(ParseError, VerifyError):
        verify(parse(POWERS[:start] + inserted + POWERS[start + length :]))


def test_equal_sizes_compare_equal():
    n, m = Size.of(Value(INDEX, "n")), Size.of(Value(INDEX, "m"))
    assert (n + 1) * (m - 1) == m * n + m - n - 1
    assert n + 3 - n == 3 and n * m != n * n
    assert dims.reshape_groups((n, 1, 4, 6), (n * 4, 2, 3)) == [([0, 2], [0]), ([3], [1, 2])]
