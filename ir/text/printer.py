"""IR to text, in MLIR's style. `parser` reads it back."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Sequence
from typing import Any

from tritongrad.ir import dims
from tritongrad.ir.names import Namer
from tritongrad.ir.nodes import Function, Loop, Op, Region, Value
from tritongrad.ir.ops import OperandRef, TorchName

VERSION = 2


def to_text(function: Function) -> str:
    return "\n".join(_Printer().function(function)) + "\n"


def _group(label: str, text: str) -> str:
    return f" {label}({text})" if text else ""


class _Printer:
    def __init__(self) -> None:
        self.namer = Namer(is_ascii=False)
        self.files: dict[str, int] = {}
        self.name = functools.cache(self.new_name)
        self.type = functools.cache(lambda type: type.to_text(self.name))

    def new_name(self, value: Value) -> str:
        """A name of digits gets a prefix, because the parser reads `%1` as a value with no name."""
        return "%" + self.namer(value, f"_{value.name}" if value.name.isdigit() else value.name)

    def names(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.name, values))

    def params(self, values: Iterable[Value]) -> str:
        return ", ".join(f"{self.name(x)}: {self.type(x.type)}" for x in values)

    def bindings(self, pairs: Iterable[tuple[Value, Value]]) -> str:
        return ", ".join(f"{self.name(inner)} = {self.name(outer)}" for inner, outer in pairs)

    def attribute(self, value: Any) -> str:
        match value:
            case None | bool():
                return str(value).lower()
            case str():
                return json.dumps(value)
            case tuple():
                return f"[{', '.join(map(self.attribute, value))}]"
            case OperandRef():
                return f"${value.position}"
            case TorchName():
                return f"@{value.name}"
            case dims.Size():
                return dims.to_text(value, self.name)
        return repr(value)

    def function(self, function: Function) -> list[str]:
        name = Namer(is_ascii=False)(function, function.name)
        head = f"func @{name}({self.params(function.params)}) {{"
        body = self.block(function.ops, f"return {self.names(function.results)}")
        files = [f"#{number} = {json.dumps(file)}" for file, number in self.files.items()]
        return [
            f"tritongrad.ir version {function.text_version or VERSION}",
            *files,
            head,
            *body,
            "}",
        ]

    def block(self, ops: Sequence[Op], terminator: str) -> list[str]:
        lines = [line for op in ops for line in self.op(op)]
        return ["  " + line for line in (*lines, terminator.rstrip())]

    def op(self, op: Op) -> list[str]:
        results = f"{self.names(op.results)} = " if op.results else ""
        lines = self.loop(op) if isinstance(op, Loop) else self.plain(op)
        lines[0] = results + lines[0]
        if op.results:
            lines[-1] += " : " + ", ".join([self.type(x.type) for x in op.results])
        if op.location:
            file = self.files.setdefault(op.location.file, len(self.files))
            lines[-1] += f" loc(#{file}:{op.location.line})"
        return lines

    def plain(self, op: Op) -> list[str]:
        lines = [f"{op.name} {self.names(op.operands)}" if op.operands else op.name]
        if op.attrs:
            attrs = [f"{key} = {self.attribute(value)}" for key, value in op.attrs.items()]
            lines[0] += f" <{', '.join(attrs)}>"
        for region in op.regions:
            lines[-1] += f" ({self.params(region.params)}) {{" if region.params else " {"
            lines += [*self.region(region), "}"]
        return lines

    def region(self, region: Region) -> list[str]:
        return self.block(region.ops, f"yield {self.names(region.results)}")

    def loop(self, loop: Loop) -> list[str]:
        head = f"{loop.name} {self.name(loop.index)}"
        if not loop.count:
            head += f" in {dims.to_text(loop.trips, self.name)}"
        if loop.reverse:
            head += " reverse"
        head += _group("carries", self.bindings((c.current, c.init) for c in loop.carries))
        head += _group("xs", self.bindings((x.item, x.whole) for x in loop.xs))
        body = ["  " + line for op in loop.body.ops for line in self.op(op)]
        end = _group("carries", self.names(carry.next for carry in loop.carries))
        end += _group("ys", self.names(y.item for y in loop.ys))
        return [head + " {", *body, "  yield" + end, "}"]
