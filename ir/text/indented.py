"""What the text forms of the kernel IR and the host IR share: names, braces and source comments."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Hashable, Iterable, Iterator

from tritongrad.ir.names import Namer
from tritongrad.ir.nodes import Location, Value


def clause(label: str, items: Iterable[str]) -> str:
    """` label(a, b)`, or nothing if there are no items."""
    text = ", ".join(items)
    return f" {label}({text})" if text else ""


class IndentedText:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._namer = Namer(is_ascii=False)
        self._depth = 0
        self._location: Location | None = None
        self._first_lines: dict[int, int] = {}  # by the id of a statement

    def name(self, key: Hashable, hint: str) -> str:
        return "%" + self._namer(key, hint)

    def value(self, value: Value) -> str:
        return self.name(value, value.label)

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def begin(self, statement: object, location: Location | None) -> None:
        """Start a statement, with a comment if it is from another line of the user's program."""
        if location and location != self._location:
            self._location = location
            file = os.path.basename(location.file)
            self.line(f"# {file if file.isprintable() else ascii(file)}:{location.line}")
        self._first_lines[id(statement)] = len(self._lines)

    @contextlib.contextmanager
    def braces(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def line_of(self, statement: object) -> str:
        return self._lines[self._first_lines[id(statement)]].strip()

    def join(self) -> str:
        return "".join(f"{line}\n" for line in self._lines)
