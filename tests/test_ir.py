"""The IR's text, verifier, dimensions and interpreter."""

import json
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tritongrad
from support import programs
from support.catalogue import CATALOGUE, sample
from tritongrad.ir import (
    Function,
    Location,
    Op,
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
    integer_only = {"shl", "shr", "hash"}  # in test_dtypes, and in every random draw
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
        "check",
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
        ("axes = [0]", "axis = 0", "no attribute `axis`. This op takes kind, axes."),
        (", axes = [0]", "", "`axes` is missing"),
        ("axes = [0]", "axes = [false]", "`axes` must be a list of axes"),
        ("mul %y, %x", "mul %y, %x <fast = true>", "no attribute `fast`. This op takes none."),
        ("mul %y, %x", 'fence %y <against = "fussion">', 'must be "fusion" or "sinking"'),
        ("mul %y, %x", "stop_gradient %y <reverse_only = 1>", "must be true or false"),
        ("mul %y, %x", 'recompute <policy = "half"> { yield %y }', 'must be "sqrt" or a number'),
        ("mul %y, %x", 'extern %y <target = "aten.neg.default", args = [$1]>', "does not have"),
        ("yield c", 'check %again <error = "Oops", message = ""> yield c', "`error` must be"),
        ("yield c", 'check %top <error = "ValueError", message = ""> yield c', "must be bool"),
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
        ("%both\n}", "%both", "line 13, column 15: expected '}', found the end"),
        ("  return %both\n", "", "line 13, column 1: expected an op or 'return', found '}'"),
        ('"max",', '"max,', "line 7, column 33: expected an integer, found a string with no end"),
        ("axes = [0]", "axes = [0], axes = []", "line 7, column 52: axes is given twice"),
        ("func", '#0 = "b.py" func', "line 3, column 2: file #0 is already declared"),
        ("%limit: f32", "%limit: f32[-2]", "line 3, column 48: a size cannot be negative"),
        ("[0]", f"[{'9' * 5000}]", "line 7, column 48: this integer does not fit"),
        ("%go =", "cond %n {" * 5000, "line 4, column 579: nested more than 64 deep"),
    ],
    ids=lambda text: text[:20],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=repr)
def test_the_parser_says_where(old, new, message, newline):
    with pytest.raises(ParseError, match=re.escape(message)):
        parse("\ufeff" + POWERS.replace(old, new).replace("\n", newline))


# Every construct of the grammar that POWERS lacks. Its strings look like syntax.
REGIONS = r"""tritongrad.ir version 1
#0 = "C:\\a \"b\" // %c\n\u00e9 loc(#0:1) {"
func @regions(%θ: f32[3, 2], %flag: bool) {
  %1 = constant <value = -1e-05> : f32[2]
  %sum = scan %t in 3 reverse carries(%2 = %1) xs(%row = %θ) {
    %3 = cond %flag {
      %4 = extern %row <target = "aten.f.g", args = [$0, "%2 //", none, -inf, @float32]> : f32[2]
      yield %4
    } {
      yield %2
    } : f32[2] loc(#0:3)
    yield carries(%3)
  } : f32[2]
  %5 = linear_call %sum (%6: f32[2]) {
    yield %6
  } : f32[2]
  return %5
}
"""
TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[%@]?[\w.]+(?:(?<=\de)-\d+)?|\S')
TOKENS = sorted({*TOKEN.findall(POWERS + REGIONS), *ops.RULES})
TEXTS = st.sampled_from([POWERS, REGIONS])
BLANKS = st.sampled_from([" ", "\t", "\n", "\r\n", "\r", "\f", "\xa0", ' // %x = "{\n', "//\r"])
fuzz = settings(max_examples=300, deadline=None, derandomize=True, database=None)


def assert_reads_or_says_where(text):
    try:
        function = parse(text)
    except ParseError as error:
        line = re.split(r"\r\n?|\n", text.removeprefix("\ufeff"))[error.line - 1]
        assert error.line >= 1 and 1 <= error.column <= len(line) + 1
        return
    try:
        verify(function)
    except VerifyError:
        return
    printed = to_text(function)
    assert to_text(parse(printed)) == printed


@settings(fuzz, max_examples=30)
@given(TEXTS, st.lists(BLANKS, min_size=1), st.sampled_from(["", "\ufeff"]))
def test_white_space_and_comments_may_stand_between_any_two_tokens(text, blanks, mark):
    spaced = "".join(x + blanks[i % len(blanks)] for i, x in enumerate(TOKEN.findall(text)))
    assert to_text(parse(mark + spaced)) == to_text(parse(text))


@fuzz
@given(TEXTS, st.integers(0, 600), st.integers(0, 6), st.text(max_size=3))
def test_damaged_characters(text, start, length, inserted):
    assert_reads_or_says_where(text[:start] + inserted + text[start + length :])


@fuzz
@given(TEXTS, st.data())
def test_damaged_tokens(text, data):
    """Mostly a token gives way to one of its own kind, which gets past the parser."""
    tokens = TOKEN.findall(text)
    for at in data.draw(st.lists(st.integers(0, len(tokens) - 1), min_size=1, max_size=2)):
        old = tokens[at][:1]
        alike = [x for x in TOKENS if x[0] == old or (x + old).isdigit() or (x + old).isalpha()]
        tokens[at] = data.draw(st.sampled_from([*alike, ""]) | st.sampled_from(TOKENS))
    assert_reads_or_says_where(" ".join(tokens))


@settings(fuzz, max_examples=100)
@given(*[st.text(st.characters(exclude_categories=()))] * 2, st.text() | st.from_regex(r"[0-9]"))
def test_any_path_string_and_name_stays_text(path, string, name):
    x, y = Value(INDEX, name), Value(INDEX, name)
    op = Op("extern", [x], [y], {"target": "aten.f.g", "args": (string,)}, (), Location(path, 1))
    text = to_text(Function([x], [op], [y], name))
    (read,) = parse(text).ops
    # JSON joins a high and a low surrogate that meet.
    joined = [json.loads(json.dumps(x)) for x in (path, string)]
    assert [read.location.file, *read.attrs["args"]] == joined
    assert len(text.splitlines()) == 6 and to_text(parse(text)) == text


def test_names_in_any_script_are_kept():
    assert "%θ: f32[3, 2]" in to_text(parse(REGIONS))


def test_equal_sizes_compare_equal():
    n, m = Size.of(Value(INDEX, "n")), Size.of(Value(INDEX, "m"))
    assert (n + 1) * (m - 1) == m * n + m - n - 1
    assert n + 3 - n == 3 and n * m != n * n
    assert dims.reshape_groups((n, 1, 4, 6), (n * 4, 2, 3)) == [([0, 2], [0]), ([3], [1, 2])]
