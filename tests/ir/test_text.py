"""Parsing and printing IR text."""

import json
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tritongrad
from support.samples import programs
from support.samples.ir_samples import POWERS
from tritongrad.ir import (
    Function,
    Location,
    Op,
    ParseError,
    Value,
    VerifyError,
    interpret,
    ops,
    parse,
    to_text,
    verify,
)
from tritongrad.ir.types import INDEX
from tritongrad.passes import manager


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
def test_every_stage_round_trips_and_survives_the_later_passes(program, monkeypatch):
    stages = []
    monkeypatch.setattr(manager, "verify", lambda *args: stages.append(args) or verify(*args))
    assert_round_trips(tritongrad.explain(program, *programs.arguments(program, 3, 2, 4)))
    assert len(stages) > 5
    for function, stage in stages:
        verify(function, stage)


def test_externs_and_unusual_constants_round_trip():
    def fn(x):
        y = torch.fft.fft(x, norm="ortho").mul(1 + 2j).abs().cumsum(0, dtype=torch.float64)
        return tritongrad.recompute(torch.sin)(y).clamp(-torch.inf, 1e300) * -0.0 + torch.nan

    assert_round_trips(tritongrad.explain(fn, torch.randn(4, requires_grad=True)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version 2", "version 3", "line 1, column 23: this release reads versions 1 to 2"),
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
REGIONS = r"""tritongrad.ir version 2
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
TOKENS = sorted({*TOKEN.findall(POWERS + REGIONS), *ops.DEFINITIONS})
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
