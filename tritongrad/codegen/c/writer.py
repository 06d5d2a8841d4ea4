"""Indented C source, with comments that quote the user's lines."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from tritongrad import source
from tritongrad.ir import Location


class CWriter:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._uses: Counter[str] = Counter()
        self._depth = 0
        self._location: Location | None = None

    def fresh(self, hint: str) -> str:
        """A new identifier. It ends in a number, as no keyword and no name in the headers does."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", hint).strip("_")
        stem = stem if stem[:1].isalpha() else f"v{stem}"
        self._uses[stem] += 1
        return f"{stem}_{self._uses[stem] - 1}"

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def insert(self, position: int, lines: Iterable[str]) -> None:
        self.lines[position:position] = ["    " * self._depth + text for text in lines]

    def cite(self, location: Location | None) -> None:
        if location and location != self._location:
            self._location = location
            self.line(f"/* {source.citation(location).replace('*/', '* /')} */")

    @contextlib.contextmanager
    def braces(self, header: str = "") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")
