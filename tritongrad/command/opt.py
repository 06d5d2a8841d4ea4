"""Check IR text, run passes on it, and print the result.

tritongrad explain model.py:rnn 'f32[50, 8]' --show capture > rnn.ir
tritongrad opt rnn.ir --passes simplify,hoist --diff
"""

from __future__ import annotations

import argparse
import codecs
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from tritongrad import source
from tritongrad.command.errors import CommandError, UsageError, require_known
from tritongrad.frontend.extern_gradient import pullback
from tritongrad.inspection import diff
from tritongrad.ir import Function, ParseError, VerifyError, parse, to_text, verify
from tritongrad.ir.parser import parse_in_place
from tritongrad.ir.types import is_differentiable
from tritongrad.passes.autodiff.checkpoint import apply_checkpoints
from tritongrad.passes.autodiff.expand import expand_gradients
from tritongrad.passes.lower.architecture import Architecture
from tritongrad.passes.lower.legalize import legalize
from tritongrad.passes.lower.restructure import restructure_loops
from tritongrad.passes.optimize.dead_code import eliminate_dead_code
from tritongrad.passes.optimize.hoist import hoist_invariants
from tritongrad.passes.optimize.markers import strip_markers
from tritongrad.passes.optimize.sequential import scan_indexed
from tritongrad.passes.optimize.simplify import simplify
from tritongrad.passes.optimize.sink import sink_sums
from tritongrad.passes.pipeline import PassManager
from tritongrad.runtime.executable import compiling

Pass = Callable[[Function], Function]


def _differentiated(stage: str) -> Pass:
    """Autodiff by every floating parameter, from its first step to `stage`."""

    def run(function: Function) -> Function:
        stages: dict[str, Function] = {}
        passes = PassManager(pullback, stages.__setitem__)
        wrt = [i for i, x in enumerate(function.params) if is_differentiable(x.dtype)]
        linearized = passes.differentiate(passes.prepare(function), wrt)
        passes.backward(linearized, [True] * len(function.results))
        return stages[stage]

    return run


PASSES: dict[str, Pass] = {
    "apply_checkpoints": apply_checkpoints,
    "expand_gradients": lambda function: expand_gradients(function, pullback),
    "simplify": simplify,
    "dead_code": eliminate_dead_code,
    "hoist": hoist_invariants,
    "scan_indexed": scan_indexed,
    "linearize": _differentiated("linearize"),
    "forward": _differentiated("forward"),
    "backward": _differentiated("transpose"),
    "strip_markers": strip_markers,
    "sink_sums": lambda function: sink_sums(function, ()),
    "legalize": lambda function: legalize(function, Architecture()),
    "restructure": lambda function: restructure_loops(function, Architecture()),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="IR text, or - for the standard input")
    add("--passes", default="", metavar="A,B", help=f"in order, out of: {', '.join(PASSES)}")
    add("--diff", action="store_true", help="print what each pass changed, and not the result")


def run(options: argparse.Namespace) -> None:
    names = options.passes.replace(",", " ").split()
    for name in names:
        require_known("pass", name, PASSES)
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
    line = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")[error.line - 1]
    start = max(error.column - 60, 0)
    shown, caret = source.printable(line[start : start + 96]), "^".rjust(error.column - start)
    return f"{name}:{error.line}:{error.column}: {error.cause}\n    {shown}\n    {caret}"


def _apply(name: str, function: Function) -> Function:
    try:
        with compiling():
            verify(result := PASSES[name](function))
    except Exception as error:  # a pass assumes that those before it have run
        raise CommandError(
            f"{name} cannot take this IR: {type(error).__name__}: {error}\n"
            "It may need the passes that `tritongrad opt --help` lists before it."
        ) from None
    return result


def _difference(old: Function, new: Function) -> Iterator[str]:
    for mark, line, before in diff.compare(*(diff.lines_of(to_text(x)) for x in (old, new))):
        yield from (f"- {before}", f"+ {line.text}") if before else (f"{mark} {line.text}",)
