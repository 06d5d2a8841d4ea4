"""Prints a kernel as text, for dumps and error messages. Nothing reads that text back."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any

from tritongrad.ir import dims
from tritongrad.ir.kernel.nodes import (
    Address,
    Assert,
    Axis,
    Barrier,
    Branch,
    GridBarrier,
    Kernel,
    Let,
    Load,
    Repeat,
    Statement,
    Store,
    Tile,
)
from tritongrad.ir.nodes import Value
from tritongrad.ir.text.indented import IndentedText, clause
from tritongrad.ir.types import DTYPE_NAMES


def to_text(kernel: Kernel) -> str:
    return _Printer(kernel).text


def line_of(kernel: Kernel, statement: Statement) -> str:
    """The first line of a statement, with the names that `to_text` gives."""
    return _Printer(kernel).line_of(statement)


class _Printer(IndentedText):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.axes: dict[Axis, str] = {}
        buffers = (f"{self.value(x)}: {x.type.to_text(self.value)}" for x in kernel.buffers)
        scalars = (
            f"{self.use(Tile(x))} = {dims.to_text(dim, self.value)}"
            for x, dim in kernel.scalars.items()
        )
        head = f"kernel @{kernel.name}({', '.join([*buffers, *scalars])})"
        head += clause("grid", (f"{dims.to_text(n, self.value)} by {by}" for n, by in kernel.grid))
        head += clause("scratch", map(self.value, kernel.scratch))
        if kernel.cooperation:
            head += clause("exchanged", map(self.value, kernel.cooperation.exchanged))
        with self.braces(f"{head} warps({kernel.warps})"):
            self.block(kernel.body)
        axes = (
            f"axis {name}: {axis.block} lanes over {'?' if axis.extent is None else axis.extent}\n"
            for axis, name in self.axes.items()
        )
        self.text = "".join(axes) + self.join()

    def axis_list(self, axes: Sequence[Axis]) -> str:
        names = [self.axes.setdefault(axis, f"a{len(self.axes)}") for axis in axes]
        return f"[{', '.join(names)}]" if names else ""

    def use(self, tile: Tile) -> str:
        return self.name(tile.variable, tile.variable.name) + self.axis_list(tile.axes)

    def uses(self, tiles: Iterable[Tile]) -> str:
        return ", ".join(map(self.use, tiles))

    def definition(self, tile: Tile) -> str:
        return f"{self.use(tile)}: {DTYPE_NAMES[tile.dtype]}"

    def results(self, tiles: Sequence[Tile]) -> str:
        return f"{', '.join(map(self.definition, tiles))} = " if tiles else ""

    def address(self, address: Address) -> str:
        terms = [
            self.use(tile) if stride == 1 else f"{self.use(tile)} * {stride}"
            for tile, stride in address.terms
        ]
        if address.offset or not terms:
            terms.append(str(address.offset))
        masks = clause("mask", map(self.use, address.masks))
        return f"{self.value(address.buffer)}({' + '.join(terms)}){masks}"

    def attribute(self, value: Any) -> str:
        if isinstance(value, Value):
            return self.value(value)
        return repr(value) if isinstance(value, float) else json.dumps(value)

    def block(self, body: Sequence[Statement]) -> None:
        for s in body:
            self.begin(s, s.location)
            match s:
                case Let():
                    text = f"{self.results([s.result])}{s.op} {self.uses(s.operands)}".rstrip()
                    attrs = [f"{key} = {self.attribute(x)}" for key, x in s.attrs.items()]
                    self.line(f"{text} <{', '.join(attrs)}>" if attrs else text)
                case Load():
                    self.line(f"{self.results([s.result])}load {self.address(s.address)}")
                case Store():
                    verb = "atomic_add" if s.is_atomic_add else "store"
                    self.line(f"{verb} {self.use(s.value)}, {self.address(s.address)}")
                case Assert():
                    self.line(f"assert {self.use(s.condition)}, {json.dumps(s.message)}")
                case GridBarrier():
                    self.line(f"grid_barrier {self.use(s.number)}")
                case Barrier():
                    self.line("barrier")
                case Repeat():
                    self.repeat(s)
                case Branch():
                    heads = f"{self.results(s.results)}if {self.use(s.condition)}", "else"
                    for head, branch, yields in zip(heads, s.bodies, s.yields, strict=False):
                        with self.braces(head):
                            self.block(branch)
                            self.yield_(yields)

    def repeat(self, loop: Repeat) -> None:
        head = "while"
        if loop.index and loop.length:
            head = f"for {self.definition(loop.index)} in {self.use(loop.length)}"
        if loop.reverse:
            head += " reverse"
        if loop.unrolled > 1:
            head += f" unrolled({loop.unrolled})"
        if loop.stages > 1:
            head += f" stages({loop.stages})"
        head += clause(
            "carries", (f"{self.use(x.current)} = {self.use(x.init)}" for x in loop.state)
        )
        with self.braces(self.results([x.final for x in loop.state]) + head):
            self.block(loop.body)
            self.yield_([x.next for x in loop.state])

    def yield_(self, tiles: Sequence[Tile]) -> None:
        if tiles:
            self.line(f"yield {self.uses(tiles)}")
