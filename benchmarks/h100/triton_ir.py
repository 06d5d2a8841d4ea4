"""Reads each loop's trips, and the bytes of each access, from a kernel's Triton IR."""

from __future__ import annotations

import math
import operator
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

_INTEGER_OPS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("extsi", "extui", "trunci"), int),
    **{
        "addi": operator.add,
        "subi": operator.sub,
        "muli": operator.mul,
        "minsi": min,
        "maxsi": max,
    },
    **{"divsi": operator.floordiv, "divui": operator.floordiv, "remsi": operator.mod},
    **{"andi": operator.and_, "shli": operator.lshift, "shrsi": operator.rshift},
}


@dataclass
class Source:
    trips: dict[int, int] = field(default_factory=dict)  # by the line of the loop
    thread_bytes: dict[int, Counter[str]] = field(default_factory=dict)  # a trip's, by op
    moved: Counter[str] = field(default_factory=Counter)  # by one program, in each buffer
    loads: dict[int, str] = field(default_factory=dict)  # the buffer that each line reads


def read_source(
    ttir: str, known: dict[str, Any], programs: int, threads: int, while_trips: int
) -> Source:
    """`known` has each integer's value, and for a pointer the name of its buffer."""
    places = dict(re.findall(r"(?m)^(#loc\d*) = loc\((.*)\)$", ttir))

    def line_of(text: str) -> int:
        found = re.search(r'":(\d+):\d+|(#loc\d*)', text)
        return 0 if not found else int(found[1]) if found[1] else line_of(places[found[2]])

    source = Source()
    nest: list[tuple[str, int, Counter[str]]] = []  # the indentation, trips and bytes of open loops
    for text in ttir.partition("tt.func")[2].splitlines()[1:]:
        indent, result, op, rest = re.findall(r'^( *)(?:(%\S+) = )?"?([\w.]*)(.*)', text)[0]
        values = [known.get(x) for x in re.findall(r"%[\w.$-]+", rest)]
        buffer = next((x for x in values if isinstance(x, str)), None)
        name = op.partition(".")[2]
        if op in ("scf.for", "scf.while"):
            is_counted = op == "scf.for" and all(isinstance(x, int) for x in values[1:4])
            for _, _, sizes in nest:
                sizes["nested"] = 1
            nest.append(
                (indent, len(range(*values[1:4])) if is_counted else while_trips, Counter())
            )
            known |= {x: known.get(y) for x, y in re.findall(r"(%[\w.$-]+) = (%[\w.$-]+)", rest)}
        elif nest and nest[-1][0] == indent and rest.startswith("}") and not rest.endswith("{"):
            (_, trips, sizes), line = nest.pop(), line_of(rest)
            if trips >= source.trips.get(line, 0):  # an unrolled loop's remainder has the same line
                source.trips[line], source.thread_bytes[line] = trips, sizes
        elif op in ("tt.load", "tt.store", "tt.atomic_rmw"):
            shape, bits = re.findall(r"((?:\d+x)*)!tt\.ptr<[a-z]+(\d+)", rest)[0]
            lanes, size = math.prod(map(int, shape.split("x")[:-1])), max(int(bits) // 8, 1)
            source.moved[buffer or ""] += lanes * size * math.prod(n for _, n, _ in nest)
            if op != "tt.store":
                source.loads[line_of(rest)] = buffer or ""
            if nest:  # a thread may load all of a small tile
                each = lanes if op == "tt.load" and lanes < threads else max(lanes // threads, 1)
                nest[-1][2][op] += each * size
        elif found := re.match(r" (-?\d+) : i\d+", rest) if op == "arith.constant" else None:
            known[result] = int(found[1])
        elif op in ("tt.get_program_id", "tt.get_num_programs"):
            known[result] = programs * (op == "tt.get_num_programs")
        elif name in _INTEGER_OPS and all(isinstance(x, int) for x in values):
            known[result] = _INTEGER_OPS[name](*values)
        elif result:
            known[result] = buffer
    return source
