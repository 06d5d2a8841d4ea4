"""The difference between two IR texts, whatever their values are called.

Inserting one op renumbers every later value, so names play no part in matching. Two lines match if
they compute the same expression or, failing that, look the same with their names blanked out. The
old text is then renamed to agree with the new one, and what still differs is a real change:

    " "  the same        "+"  added        "~"  the same op, on other operands
    ">"  moved here      "-"  removed
"""

from __future__ import annotations

import difflib
import json
import re
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tritongrad.ir import Location

_NAME = re.compile(r'"(?:[^"\\]|\\.)*"|(%\w+)')  # a string may hold what looks like a name
_FILE = re.compile(r'#(\d+) = (".*")')
_LOCATION = re.compile(r" loc\(#(\d+):(\d+)\)$")


class Line(NamedTuple):
    text: str
    location: Location | None


class Change(NamedTuple):
    mark: str
    line: Line
    before: str = ""  # of a "~"


def lines_of(text: str) -> list[Line]:
    """Printed IR without its header, and with each op's location taken out of its text."""
    files: dict[str, str] = {}
    lines: list[Line] = []
    opened: list[list[int]] = []  # for each open op, its lines so far: the location comes last
    for line in text.splitlines()[1:]:
        if declared := _FILE.fullmatch(line):
            files[declared[1]] = json.loads(declared[2])
            continue
        found = _LOCATION.search(line)
        location = found and Location(files[found[1]], int(found[2]))
        own = [*(opened.pop() if line.lstrip().startswith("}") else ()), len(lines)]
        lines.append(Line(line[: found.start()] if found else line, None))
        if line.endswith("{"):
            opened.append(own)
        else:
            for i in own:
                lines[i] = Line(lines[i].text, location)
    return lines


def compare(old: Sequence[Line], new: Sequence[Line]) -> list[Change]:
    """Every line of `new` in order, with the removed ones between them."""
    expressions = [*_expressions(old)], [*_expressions(new)]
    shared = set(expressions[0]) & set(expressions[1])
    old_keys, new_keys = (
        [
            x if x in shared else (_blanked(line), line.location)
            for x, line in zip(found, lines, strict=True)
        ]
        for found, lines in zip(expressions, (old, new), strict=True)
    )
    blocks = _align(old_keys, new_keys)
    kept = {j + k: i + k for i, j, size in blocks for k in range(size)}
    spare: defaultdict[Hashable, deque[int]] = defaultdict(deque)
    for i in sorted(set(range(len(old))) - set(kept.values())):
        spare[old_keys[i]].append(i)
    moved = {
        j: spare[key].popleft()
        for j, key in enumerate(new_keys)
        if j not in kept and key in shared and spare[key]
    }
    before = _renamed(old, new, sorted((kept | moved).items()))
    removed = {i for positions in spare.values() for i in positions}

    def changes() -> Iterator[Change]:
        old_end = new_end = 0
        for i, j, size in blocks:
            yield from (Change("-", before[k]) for k in range(old_end, i) if k in removed)
            yield from (Change(">" if k in moved else "+", new[k]) for k in range(new_end, j))
            for was, line in zip(before[i : i + size], new[j : j + size], strict=True):
                if was.text == line.text:
                    yield Change(" ", line)
                elif was.text.strip() == line.text.strip():  # into or out of a region
                    yield Change(">", line)
                else:
                    yield Change("~", line, was.text)
            old_end, new_end = i + size, j + size

    return list(changes())


def _align(old: Sequence[Hashable], new: Sequence[Hashable]) -> Sequence[tuple[int, int, int]]:
    if old == new:
        return [(0, 0, len(old))]
    return difflib.SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()


def _expressions(lines: Sequence[Line]) -> Iterator[int]:
    """A hash of each op and all that leads to it, back to parameters, which go by their stems."""
    values: dict[str, Hashable] = {}
    for line in lines:
        names = _names(line)
        expression = hash((_blanked(line), *(values.get(name) for name in names)))
        for name in names:
            if name not in values:
                values[name] = name.rstrip("_0123456789") if line.text[-1] == "{" else expression
        yield expression


def _blanked(line: Line) -> str:
    return _NAME.sub(lambda m: "%" if m[1] else m[0], line.text).strip()


def _names(line: Line) -> list[str]:
    return list(filter(None, _NAME.findall(line.text)))


def _renamed(
    old: Sequence[Line], new: Sequence[Line], pairs: Iterable[tuple[int, int]]
) -> list[Line]:
    """`pairs` are (new, old) positions. A value that is gone gets a prime if its name is reused."""
    names: dict[str, str] = {}
    taken: set[str] = set()
    for j, i in pairs:  # definitions come before uses, so they have the first say
        for was, now in zip(_names(old[i]), _names(new[j]), strict=True):
            if was not in names and now not in taken:
                names[was] = now
                taken.add(now)
    in_use = {name for line in new for name in _names(line)}

    def rename(match: re.Match[str]) -> str:
        name = match[0]
        is_reused = name in (in_use if name[1:].isdigit() else taken)
        return names.get(name, f"{name}'" if is_reused else name)

    return [Line(_NAME.sub(rename, line.text), line.location) for line in old]
