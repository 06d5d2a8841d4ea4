"""Check IR text, run passes on it, and print the result.

tritongrad explain model.py:rnn 'f32[50, 8]' --show capture > rnn.ir
tritongrad opt rnn.ir --passes simplify,hoist --diff
"""

from __future__ import annotations

import argparse
import codecs
import sys
from collections.abc import Iterator
from pathlib import Path

from tritongrad import source
from tritongrad.command.errors import CommandError, UsageError, require_known
from tritongrad.driver.critical_section import compiling
from tritongrad.frontend.aten.extern_gradient import pullback
from tritongrad.inspection import diff
from tritongrad.ir import Function, ParseError, VerifyError, parse, to_text, verify
from tritongrad.ir.text.parser import parse_in_place
from tritongrad.passes import pipeline
from tritongrad.passes.lower.machine.gpu import Gpu
from tritongrad.passes.manager import PassManager


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="IR text, or - for the standard input")
    add(
        "--passes", default="", metavar="A,B", help=f"in order, out of: {', '.join(pipeline.NAMES)}"
    )
    add("--diff", action="store_true", help="print what each pass changed, and not the result")


def run(options: argparse.Namespace) -> None:
    names = options.passes.replace(",", " ").split()
    for name in names:
        require_known("pass", name, pipeline.NAMES)
    function = _read(options.file)
    for name in names:
        before, function = function, _apply(name, function)
        if options.diff:
            print(f"// {name}", *_difference(before, function), sep="\n")
    if not (options.diff and names):
        print(to_text(function), end="")


def _read(file: str) -> Function:
    try:
        data = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    name = "<stdin>" if file == "-" else file
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell's `>` writes
        text = data.decode("utf-16", "replace")
    else:  # a stray byte does no harm in a comment, and is a located error anywhere else
        text = data.decode("utf-8-sig", "surrogateescape")
    try:
        verify(parse_in_place(text, name))
    except ParseError as error:
        raise CommandError(_point_at(error, name, text)) from None
    except VerifyError as error:
        raise CommandError(str(error) if name in str(error) else f"{name}: {error}") from None
    return parse(text)


def _point_at(error: ParseError, name: str, text: str) -> str:
    """The message, then the faulty line with a caret under the fault."""
    line = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")[error.line - 1]
    start = max(error.column - 60, 0)
    shown, caret = source.printable(line[start : start + 96]), "^".rjust(error.column - start)
    return f"{name}:{error.line}:{error.column}: {error.cause}\n    {shown}\n    {caret}"


def _apply(name: str, function: Function) -> Function:
    passes = PassManager(pullback, observe=lambda stage, function: None)
    try:
        with compiling():
            return passes.run_by_name(name, function, machine=Gpu.named())
    except Exception as error:  # a pass may fail in any way if earlier passes have not run
        raise CommandError(
            f"{name} cannot take this IR: {type(error).__name__}: {error}\n"
            "It may need the passes that `tritongrad opt --help` lists before it."
        ) from None


def _difference(old: Function, new: Function) -> Iterator[str]:
    for mark, line, before in diff.compare(*(diff.lines_of(to_text(x)) for x in (old, new))):
        if before:  # the same op, on other operands
            yield from (f"- {before}", f"+ {line.text}")
        else:
            yield f"{mark} {line.text}"
