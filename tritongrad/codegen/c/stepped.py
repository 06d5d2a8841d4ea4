"""Prints a stepped loop as a C function, so that its trips do not go through Python."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from tritongrad.codegen.c.writer import CWriter
from tritongrad.ir import Dim, Value, dims, host
from tritongrad.ir.host import Layout
from tritongrad.ir.kernel import Kernel


def count_programs(kernel: Kernel, spell: Callable[[Dim], str]) -> str:
    """An expression in both Python and C."""
    counts = [
        str(-(-extent // block)) if isinstance(extent, int) else f"cdiv({spell(extent)}, {block})"
        for extent, block in kernel.grid
    ]
    return " * ".join(counts) or "1"


def is_native(loop: host.For) -> bool:
    """Whether its trips only launch kernels, on buffers of the same sizes."""
    return all(
        isinstance(s, host.Launch | host.Bind)
        or (isinstance(s, host.Allocate) and loop.index not in dims.symbols(*s.buffer.shape))
        for s in loop.body
    )


class LoopPrinter(CWriter):
    """The function takes the threads, then `buffers`, then `integers`."""

    def __init__(self, loop: host.For, symbols: Mapping[str, str]) -> None:
        super().__init__()
        self.symbols = symbols
        self.buffers: dict[Value, str] = {}
        self.integers: dict[Value, str] = {}
        self.slots: list[Value] = []
        self._locals = {loop.index: (t := self.fresh("t"))}
        *_, last = loop.body
        assert isinstance(last, host.Bind)
        self.finals = {carry: Value(carry.type, "final") for carry in last.targets}
        self.carries = ", ".join(map(self.pointer, self.finals))
        length = self.size(loop.length)
        header = (
            f"{t} = {length} - 1; {t} >= 0; {t}--"
            if loop.reverse
            else f"{t} = 0; {t} < {length}; {t}++"
        )
        with self.braces(f"for (i64 {header})"):
            for statement in loop.body:
                self.statement(statement)
            self.line("if (interrupted(&thread, POLL_WORK / 16)) break;")
        for carry, final in self.finals.items():
            pointers = ", ".join(map(self.pointer, (final, carry)))
            if (nbytes := self.size(carry.type.nbytes)) != "0":
                self.line(f"__builtin_memcpy({pointers}, {nbytes});")

    def text(self, name: str) -> str:
        words = [
            *(f"char *{x} = (char *)" for x in self.buffers.values()),
            *(f"const i64 {x} = " for x in self.integers.values()),
        ]
        lines = [
            *(f"{start}words[{i}];" for i, start in enumerate(words, 1)),
            "Call call = enter(words[0]);",
            "Thread thread = {&call, 1};",
            *self.lines,
            "leave(&call);",
        ]
        return f"void {name}(const i64 *words) {{\n" + "".join(f"    {x}\n" for x in lines) + "}\n"

    def pointer(self, buffer: Value) -> str:
        return self._name(buffer, self.buffers)

    def size(self, dim: Dim) -> str:
        return dims.spell(dim, lambda value: self._name(value, self.integers))

    def _name(self, value: Value, arguments: dict[Value, str]) -> str:
        if value not in self._locals and value not in arguments:
            arguments[value] = self.fresh(value.label)
        return self._locals.get(value) or arguments[value]

    def address(self, layout: Layout) -> str:
        offset = self.size(layout.offset * layout.buffer.dtype.itemsize)
        return self.pointer(layout.buffer) + f" + {offset}" * (offset != "0")

    def declare(self, buffer: Value, pointer: str) -> None:
        self._locals[buffer] = self.fresh(buffer.label)
        self.line(f"char *{self._locals[buffer]} = {pointer};")

    def statement(self, s: host.Statement) -> None:
        match s:
            case host.Allocate(buffer):
                count = len(self.finals)
                self.slots.append(slots := Value(buffer.type.stacked(count + 1), "slots"))
                arguments = f"{self.pointer(slots)}, {self.size(buffer.type.nbytes)}, {count}"
                self.declare(buffer, f"free_slot({arguments}, (void *[]){{{self.carries or 0}}})")
            case host.Launch(kernel):
                pointers = [f"(i64){self.pointer(buffer)}" for buffer in kernel.buffers]
                words = ", ".join([*pointers, *map(self.size, kernel.scalars.values())]) or "0"
                symbol, programs = self.symbols[kernel.name], count_programs(kernel, self.size)
                self.line(f"launch(&call, &{symbol}, {programs}, (i64[]){{{words}}});")
            case host.Bind(targets, sources):
                for target, pointer in zip(targets, [*map(self.address, sources)], strict=True):
                    self.declare(target, pointer)
                for carry in (target for target in targets if target in self.finals):
                    self.line(f"{self.buffers[carry]} = {self._locals.pop(carry)};")
