"""Prints a stepped loop as a C function, so that its trips do not go through Python."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from tritongrad.codegen.c.writer import CWriter
from tritongrad.codegen.host import spell_programs
from tritongrad.ir import Dim, TensorType, Value, dims, host
from tritongrad.ir.host import Layout
from tritongrad.ir.kernel import Kernel

_LINE = 64
_SLOT_GAP = 5 * _LINE  # room to align a slot, and to keep it out of its neighbours' cache sets

_LONGEST = 512  # statements. The C compiler takes more than linear time on one function.


def is_native(loop: host.For | host.While) -> bool:
    """Whether its trips only branch and launch kernels, on buffers whose sizes do not change."""
    statements = [s for s, _ in host.walk(loop.body)]
    return len(statements) <= _LONGEST and all(
        isinstance(s, host.Launch | host.Bind | host.If)
        or (isinstance(s, host.Allocate) and loop.index not in s.buffer.type.symbols)
        for s in statements
    )


class LoopPrinter(CWriter):
    """The function takes the first trip and the last, `buffers`, and then `integers`.

    Each buffer that a trip allocates has slots in `memory` to take turns in: one more than there
    are carries to hold on to them. The carries are copied to `finals` at the end.
    """

    def __init__(self, loop: host.For | host.While, symbols: Mapping[str, str]) -> None:
        super().__init__()
        self.symbols = symbols
        self.buffers: dict[Value, str] = {}
        self.integers: dict[Value, str] = {}
        self._nbytes: Dim = 0
        self._wants_team: dict[str, None] = {}
        self._temporaries: dict[Value, str] = {}
        *_, last = loop.body
        assert isinstance(last, host.Bind)
        self.finals = {carry: Value(carry.type, "final") for carry in last.targets}
        self._carries = ", ".join(map(self.pointer, self.finals))
        self._index = {loop.index: "t"}
        test, step = "t != words[1]", "t++"
        if isinstance(loop, host.While):
            test += f" && *{self.pointer(loop.condition)}"
        elif loop.reverse:
            step = "t--"
        with self.braces(f"for (; {test} && !interrupted(&thread, POLL_WORK / 16); {step})"):
            self.block(loop.body)
        for carry, final in self.finals.items():
            pointers = ", ".join(map(self.pointer, (final, carry)))
            self.line(f"copy({pointers}, {self.size(carry.type.nbytes)});")
        self.memory = Value(TensorType(torch.uint8, (self._nbytes,)), "slots")
        self.buffers[self.memory] = "slots"

    def text(self, name: str) -> str:
        arguments = [
            *(f"char *{x} = (char *)" for x in self.buffers.values()),
            *(f"const i64 {x} = " for x in self.integers.values()),
        ]
        lines = [
            *(f"{start}words[{i}];" for i, start in enumerate(arguments, 2)),
            *(f"char *{x};" for x in self._temporaries.values()),
            "Thread thread = {call, 1};",
            "i64 t = words[0];",
            f"if (!call->team && ({' || '.join(self._wants_team) or 0}))",
            f"    return with_team(call, {name}, words);",
            *self.lines,
            "return t;",
        ]
        body = "".join(f"    {x}\n" for x in lines)
        return f"i64 {name}(Call *call, const i64 *words) {{\n{body}}}\n"

    def _name(self, value: Value, names: dict[Value, str]) -> str:
        while value not in names or names[value] in self.symbols:  # it would hide a kernel
            names[value] = self.fresh(value.label)
        return names[value]

    def pointer(self, buffer: Value) -> str:
        return self._temporaries.get(buffer) or self._name(buffer, self.buffers)

    def target(self, buffer: Value) -> str:
        return self.buffers.get(buffer) or self._name(buffer, self._temporaries)

    def size(self, dim: Dim) -> str:
        return dims.spell(dim, lambda x: self._index.get(x) or self._name(x, self.integers))

    def address(self, layout: Layout) -> str:
        offset = self.size(layout.offset * layout.buffer.dtype.itemsize)
        return self.pointer(layout.buffer) + f" + {offset}" * (offset != "0")

    def block(self, body: Sequence[host.Statement]) -> None:
        for s in body:
            match s:
                case host.Allocate(buffer):
                    self.allocate(buffer)
                case host.Launch(kernel):
                    self.launch(kernel)
                case host.Bind(targets, sources) if targets:
                    with self.braces():  # all at once: one target may be another's source
                        self.line(f"char *next[] = {{{', '.join(map(self.address, sources))}}};")
                        for i, target in enumerate(targets):
                            self.line(f"{self.target(target)} = next[{i}];")
                case host.If(host.Layout() as condition, bodies):
                    headers = f"if (*({self.address(condition)}))", "else"
                    for header, branch in zip(headers, bodies, strict=True):
                        with self.braces(header):
                            self.block(branch)

    def allocate(self, buffer: Value) -> None:
        count, nbytes = len(self.finals), buffer.type.nbytes + _SLOT_GAP
        slots = f"slots + {self.size(self._nbytes)}, {self.size(nbytes)}"
        carries = f"{count}, (char *[]){{{self._carries or 0}}}"
        self.line(f"{self.target(buffer)} = free_slot({slots}, {carries});")
        self._nbytes += nbytes * (count + 1) + _LINE

    def launch(self, kernel: Kernel) -> None:
        pointers = [f"(i64){self.pointer(buffer)}" for buffer in kernel.buffers]
        words = ", ".join([*pointers, *map(self.size, kernel.scalars.values())]) or "0"
        symbol, programs = self.symbols[kernel.name], spell_programs(kernel, self.size)
        self._wants_team[f"is_shared(call, &{symbol}, {programs}, TEAM_WORK)"] = None
        self.line(f"launch(call, &{symbol}, {programs}, (i64[]){{{words}}});")
