"""Indented source code in Python or C, with comments that quote the user's lines."""

from __future__ import annotations

import builtins
import contextlib
import keyword
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator

from tritongrad import source
from tritongrad.ir import Location
from tritongrad.ir.names import Namer


class _Writer:
    def __init__(self, comment: Callable[[str], str]) -> None:
        self.lines: list[str] = []
        self._comment = comment
        self._depth = 0
        self._location: Location | None = None

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def source_comment(self, location: Location | None) -> None:
        """Quote the user's line, unless the last comment quoted it already."""
        if location and location != self._location:
            self._location = location
            self.line(self._comment(source.citation(location)))


class PythonWriter(_Writer):
    def __init__(self, reserved: Iterable[str]) -> None:
        super().__init__(lambda text: f"# {text}")
        self.namer = Namer([*keyword.kwlist, *dir(builtins), *reserved])

    @property
    def text(self) -> str:
        return "".join(f"{line}\n" for line in self.lines)

    def identifier(self, key: Hashable, hint: str) -> str:
        """The name of `key`, which is chosen on first use."""
        return self.namer(key, hint if hint[:1].isalpha() and hint.isascii() else f"v{hint}")

    @contextlib.contextmanager
    def indented(self, header: str) -> Iterator[None]:
        self.line(header)
        self._depth += 1
        before = len(self.lines)
        yield
        if all(line.lstrip().startswith("#") for line in self.lines[before:]):
            self.line("pass")
        self._depth -= 1


class CWriter(_Writer):
    def __init__(self) -> None:
        super().__init__(lambda text: f"/* {text.replace('*/', '* /')} */")
        self._uses: Counter[str] = Counter()

    def fresh(self, hint: str) -> str:
        """A new identifier. It ends in a number, as no keyword and no name in the headers does."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", hint).strip("_")
        stem = stem if stem[:1].isalpha() else f"v{stem}"
        self._uses[stem] += 1
        return f"{stem}_{self._uses[stem] - 1}"

    @contextlib.contextmanager
    def braces(self, header: str = "") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")
