"""Indented Python source, with comments that quote the user's lines."""

from __future__ import annotations

import builtins
import contextlib
import keyword
from collections.abc import Hashable, Iterable, Iterator

from tritongrad import source
from tritongrad.ir import Location
from tritongrad.ir.names import Namer


class Writer:
    def __init__(self, reserved: Iterable[str]) -> None:
        self.lines: list[str] = []
        self.namer = Namer([*keyword.kwlist, *dir(builtins), *reserved])
        self._depth = 0
        self._location: Location | None = None

    def identifier(self, key: Hashable, hint: str) -> str:
        return self.namer(key, hint if hint[:1].isalpha() and hint.isascii() else f"v{hint}")

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def cite(self, location: Location | None) -> None:
        if location and location != self._location:
            self._location = location
            self.line(f"# {source.citation(location)}")

    @contextlib.contextmanager
    def indented(self, header: str) -> Iterator[None]:
        self.line(header)
        self._depth += 1
        before = len(self.lines)
        yield
        if all(line.lstrip().startswith("#") for line in self.lines[before:]):
            self.line("pass")
        self._depth -= 1
