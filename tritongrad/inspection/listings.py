"""Generated code, with the user's line that each of its lines came from.

Kernels name those lines in comments. Triton's debug information refers to the kernel's lines in
turn, so the link reaches down to each PTX instruction.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tritongrad import source
from tritongrad.inspection.diff import Line
from tritongrad.ir import Location

_SOURCE_COMMENT = re.compile(r"\s*(?:#|/\*) (.*?):(\d+)\b")
_ALIAS = re.compile(r"(#loc\d*) = loc\((.*)\)")
_REFERENCE = re.compile(r' loc\((?:[^()"]|"[^"]*"|\([^()]*\))*\)')


class SourceComments:
    """Reads the `file:line` comments of generated code."""

    def __init__(self, locations: Iterable[Location]) -> None:
        self.by_line: defaultdict[int, list[Location]] = defaultdict(list)
        for location in locations:
            self.by_line[location.line].append(location)

    def find(self, line: str) -> Location | None:
        if not (named := _SOURCE_COMMENT.match(line)):
            return None
        choices = self.by_line[int(named[2])]
        return max(choices, key=lambda x: source.short_name(x.file) == named[1], default=None)

    def kernel(self, text: str) -> list[Line]:
        """In a kernel, a comment holds until the next one, or until the end of the function."""
        lines, location = [], None
        for line in text.rstrip().split("\n"):
            location = (self.find(line) or location) if line[:1].isspace() else None
            lines.append(Line(line, location))
        return lines

    def host(self, text: str) -> list[Line]:
        """In host code, a comment holds for the next line only."""
        lines = text.rstrip().split("\n")
        named = [None, *map(self.find, lines)]
        return [Line(line, named[i + 1] or named[i]) for i, line in enumerate(lines)]


def anonymous(source: Sequence[Line]) -> str:
    """A Triton kernel, with a number in the place of each name that it defines."""
    text = "\n".join(line.text for line in source)
    defined = re.findall(r"def \w+\(.*\):|^ +[\w, ]+ = ", text, re.MULTILINE)
    names = dict.fromkeys(re.findall(r"\w+", " ".join(defined)))
    numbers = {name: f"${i}" for i, name in enumerate(names)}
    return re.sub(r"#.*|(?<![\w.])\w+", lambda name: numbers.get(name[0], name[0]), text)


def lowered(asm: Mapping[str, str], source: Sequence[Line]) -> Iterator[tuple[str, list[Line]]]:
    """The kernel `source` at each stage of Triton's compiler, without debug information."""
    origins = {number: line.location for number, line in enumerate(source, 1)}
    start = max(n for n, line in enumerate(source, 1) if line.text.startswith("def "))
    for name in ("ttir", "ttgir", "ptx", "amdgcn"):
        if name in asm:
            lines = _mlir(asm[name]) if name.endswith("ir") else _assembly(asm[name], start)
            yield name.upper(), [Line(text, origins.get(at)) for text, at in lines]


def _mlir(text: str) -> Iterator[tuple[str, int]]:
    lines = text.rstrip().split("\n")
    aliases = {alias[1]: alias[2] for alias in map(_ALIAS.fullmatch, lines) if alias}

    def resolve(location: str) -> int:
        """The last reference of a call site is the caller's."""
        if references := re.findall(r"#loc\d*", re.sub(r'"[^"]*"', "", location)):
            return resolve(aliases.get(references[-1], ""))
        return int(found[1]) if (found := re.search(r'":(\d+):\d+', location)) else 0

    for line in lines:
        if not _ALIAS.fullmatch(line):
            references = _REFERENCE.findall(line)
            yield _REFERENCE.sub("", line), resolve(references[-1]) if references else 0


def _assembly(text: str, kernel_start: int) -> Iterator[tuple[str, int]]:
    """The lines above `kernel_start` are device functions, whose code counts as their caller's.

    Where Triton names no caller, that is taken to be the kernel's line before.
    """
    code, at = re.split(r"\n\s*\.section\s+\.(?:debug|rodata)", text)[0], 0
    callers: dict[tuple[str, ...], int] = {}  # the kernel's line that last led to each position
    for line in code.rstrip().split("\n"):
        if line.lstrip().startswith((".loc\t", ".loc ")):
            positions = re.findall(r"(?:\.loc|inlined_at)\s+(\d+) (\d+) (\d+)", line)
            file, number, _ = positions[-1]
            if file == "1" and not 0 < int(number) < kernel_start:  # file 1 is the kernel's
                at = int(number)
            elif len(positions) > 1:
                at = callers.get(positions[-1], at)
            callers[positions[0]] = at
        elif not re.match(r"\s*(\.file\b|(\$L__|\.L)tmp\d+:|// (begin|end) inline asm)", line):
            yield line, at
