"""Prints one loop nest. A value in it is a vector if it has the vector axis, and else a scalar."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import torch

from tritongrad.codegen.c import ops, steps
from tritongrad.codegen.c.layout import lanes_along
from tritongrad.codegen.c.nests import Nest
from tritongrad.codegen.c.steps import Assign, Step
from tritongrad.ir.kernel import Address, Assert, Axis, Let, Load, Store, Tile
from tritongrad.passes.lower.tiles import COMBINE, identity

if TYPE_CHECKING:
    from tritongrad.codegen.c.kernel import KernelPrinter


def _sum(terms: Iterable[tuple[str, int]]) -> str:
    parts = [x if factor == 1 else f"{x} * {factor}" for x, factor in terms if x != "0" and factor]
    return " + ".join(parts).replace("+ -", "- ") or "0"


class NestPrinter:
    def __init__(self, out: KernelPrinter, nest: Nest) -> None:
        self.out, self.nest, self.words = out, nest, out.words
        self.definitions, self.layouts = out.schedule.definitions, out.schedule.layouts
        self.lanes = self._choose_lanes()
        self.axis = nest.vector_axis if self.lanes > 1 else None
        self.counters: dict[Axis, str] = dict.fromkeys(nest.axes, "0")
        self.registers: dict[tuple[Tile, int], str] = {}
        self.totals = [s for s in nest.steps if isinstance(s, Let) and s.op == "reduce"]
        self.partials: dict[Tile, str] = {}  # what is left to total across the lanes
        self.running: dict[Tile, str] = {}  # the totals over the innermost loop

    def _choose_lanes(self) -> int:
        """As many as fit a register of the widest type."""
        axis, most = self.nest.vector_axis, self.out.schedule.lanes
        if axis is None:
            return 1
        tiles = [step.result for step in self.nest.steps if isinstance(step, Let | Load | Assign)]
        pending, lanes = list(self.nest.steps), lanes_along(axis, most)
        seen: set[Tile] = set()
        while pending:
            step = pending.pop()
            read = {x for x in steps.reads(step) if axis in x.axes} - seen
            if isinstance(step, Load | Store):  # these are only computed for the first lane
                read -= {x for x, _ in step.address.terms if self.slope(x, axis, lanes) is not None}
            seen |= read
            inlined = self.definitions.inlined
            pending += [self.definitions.renamed(x) for x in read if x.variable in inlined]
        is_wide = any(x.dtype.itemsize == 8 for x in (*tiles, *seen))
        return lanes_along(axis, most // 2 if is_wide else most)

    def slope(self, tile: Tile, axis: Axis | None, lanes: int) -> int | None:
        return self.definitions.slope(tile, axis, lanes) if axis else 0

    def print(self) -> None:
        out, nest = self.out, self.nest
        out.work += steps.size(nest.axes) // self.lanes * sum(map(ops.cost, nest.steps))
        if nest.is_dot:
            return self.dot(nest.steps[0])
        if not nest.axes:
            return self.body()
        for total in self.totals:
            if self.axis and self.axis not in total.result.axes:
                count = total.result.size * self.lanes
                self.partials[total.result] = out.array("partial", total.result.dtype, count)
        # Reduced axes go inside, where their totals can stay in registers.
        order = sorted(nest.axes, key=lambda a: (a is self.axis, a in map(_across, self.totals)))
        loops = [axis for axis in order if axis.block > self.step(axis)]
        with contextlib.ExitStack() as outer:
            for axis in loops[:-1]:
                outer.enter_context(self.loop(axis))
            inner = [total for total in self.totals if _across(total) in loops[-1:]]
            for total in inner:
                dtype = total.result.dtype
                start = ops.literal(identity(total.attrs["kind"], dtype), dtype)
                self.running[total.result] = name = out.fresh(total.attrs["kind"])
                out.line(
                    f"{self.words.type(dtype, self.lanes)} {name} = {self.splat(start, dtype)};"
                )
            with self.loop(loops[-1]) if loops else out.braces():
                self.body()
            for total in inner:
                self.put(*self.accumulator(total), total.result.dtype, self.running[total.result])
        for total in self.totals:
            if total.result in self.partials:
                self.fold(total)
        return None

    def step(self, axis: Axis) -> int:
        return self.lanes if axis is self.axis else 1

    def loop(self, axis: Axis) -> contextlib.AbstractContextManager[None]:
        self.counters[axis] = i = self.out.fresh("j" if axis is self.axis else "i")
        return self.out.braces(f"for (i64 {i} = 0; {i} < {axis.block}; {i} += {self.step(axis)})")

    def body(self) -> None:
        assigned = []
        for step in self.nest.steps:
            self.out.cite(step.location)
            match step:
                case Assign():
                    assigned.append((step.result, self.vector(step.value)))
                case Store():
                    self.store(step)
                case Assert():
                    failed = f"~{self.vector(step.condition)}"
                    failed = self.words.call("any", torch.bool, self.lanes, failed)
                    self.out.line(f"if ({failed}) return fail(thread, {ops.string(step.message)});")
                case Let(op="reduce"):
                    self.accumulate(step)
                case _:
                    name = self.define(step, self.lanes)
                    if not step.result.axes:
                        self.out.names[step.result.variable] = name
                    elif step.result.variable in self.out.schedule.arrays:
                        self.write(step.result, name)
        for target, value in assigned:
            self.write(target, value)

    # Values

    def hold(self, hint: str, dtype: torch.dtype, lanes: int, expression: str) -> str:
        name = self.out.fresh(hint)
        self.out.line(f"const {self.words.type(dtype, lanes)} {name} = {expression};")
        return name

    def splat(self, scalar: str, dtype: torch.dtype) -> str:
        return self.words.call("splat", dtype, self.lanes, scalar) if self.axis else scalar

    def vector(self, tile: Tile) -> str:
        if self.axis in tile.axes:
            return self.read(tile, self.lanes)
        return self.splat(self.read(tile, 1), tile.dtype)

    def read(self, tile: Tile, lanes: int) -> str:
        """With one lane, the first of the vector."""
        if (tile, lanes) in self.registers:
            return self.registers[tile, lanes]
        if tile.variable in self.definitions.inlined:
            return self.define(self.definitions.renamed(tile), lanes)
        if not tile.axes:
            return self.out.variable(tile)
        pointer, stride = self.locate(self.out.variable(tile), self.layouts.strides(tile))
        value = self.get(pointer, stride, tile.dtype, lanes)
        name = self.hold(tile.variable.name or "read", tile.dtype, lanes, value)
        return self.registers.setdefault((tile, lanes), name)

    def define(self, step: Let | Load, lanes: int) -> str:
        result = step.result
        value = self.load(step, lanes) if isinstance(step, Load) else self.compute(step, lanes)
        if not steps.is_op(step, "constant") and not (lanes == 1 and steps.is_op(step, "arange")):
            hint = result.variable.name or (step.op if isinstance(step, Let) else "loaded")
            value = self.hold(hint, result.dtype, lanes, value)
        return self.registers.setdefault((result, lanes), value)

    def compute(self, let: Let, lanes: int) -> str:
        dtype = let.result.dtype
        match let.op:
            case "constant":
                return ops.literal(let.attrs["value"], dtype)
            case "program_id":
                return "program"
            case "arange":
                first = self.counters[let.result.axes[0]]
                return self.words.call("iota", dtype, lanes, first) if lanes > 1 else first
        operands = [self.vector(x) if lanes > 1 else self.read(x, 1) for x in let.operands]
        if let.op == "cast":
            return self.words.cast(operands[0], let.operands[0].dtype, dtype, lanes)
        return self.words.apply(let.op, let.operands[-1].dtype, lanes, *operands)

    # Tiles

    def locate(self, array: str, strides: Mapping[Axis, int]) -> tuple[str, int]:
        """The address of this trip's first lane, and the distance to the next lane."""
        offset = _sum((self.counters[axis], stride) for axis, stride in strides.items())
        return _sum([(array, 1), (offset, 1)]), strides.get(self.axis, 1) if self.axis else 1

    def get(self, pointer: str, stride: int, dtype: torch.dtype, lanes: int) -> str:
        if lanes == 1:
            return f"*({pointer})"
        if stride == 1:
            return self.words.call("load", dtype, lanes, pointer)
        return self.words.call("load_strided", dtype, lanes, pointer, stride)

    def put(self, pointer: str, stride: int, dtype: torch.dtype, value: str) -> None:
        assert stride == 1, "a tile is laid out for the nest that writes it"
        self.out.line(f"{self.words.call('store', dtype, self.lanes, pointer, value)};")

    def write(self, tile: Tile, value: str) -> None:
        if tile.axes:
            place = self.locate(self.out.variable(tile), self.layouts.strides(tile))
            self.put(*place, tile.dtype, value)
        else:
            self.out.line(f"{self.out.variable(tile)} = {value};")

    # Reductions

    def accumulator(self, total: Let) -> tuple[str, int]:
        result, strides = total.result, self.layouts.strides(total.result)
        if result in self.partials:
            return self.locate(
                self.partials[result], {a: n * self.lanes for a, n in strides.items()}
            )
        return self.locate("&" * (not result.axes) + self.out.variable(result), strides)

    def accumulate(self, total: Let) -> None:
        dtype, op = total.result.dtype, COMBINE[total.attrs["kind"]]
        term = self.vector(total.operands[0])
        if name := self.running.get(total.result):
            self.out.line(f"{name} = {self.words.apply(op, dtype, self.lanes, name, term)};")
            return
        place, position = self.accumulator(total), self.counters[_across(total)]
        if position != "0":
            more = self.words.apply(
                op, dtype, self.lanes, self.get(*place, dtype, self.lanes), term
            )
            term = f"{position} ? {more} : {term}"
        self.put(*place, dtype, term)

    def fold(self, total: Let) -> None:
        result, words = total.result, self.words
        combine = words.function(COMBINE[total.attrs["kind"]], result.dtype, self.lanes)
        name, partial = self.out.variable(result), self.partials[result]
        if result.axes:
            line = words.call("fold", result.dtype, self.lanes, combine, name, partial, result.size)
        else:
            vector = self.get(partial, 1, result.dtype, self.lanes)
            line = f"{name} = {words.call('total', result.dtype, self.lanes, combine, vector)}"
        self.out.line(f"{line};")

    def dot(self, dot: Step) -> None:
        """One operand is read a vector at a time. The other is broadcast, an element at a time."""
        assert isinstance(dot, Let)
        rows, columns = self.layouts.strides(dot.result)
        depth = dot.operands[0].axes[1]
        a, b = sorted(dot.operands, key=lambda x: columns in x.axes)
        (of_a, of_b), name = map(self.layouts.strides, (a, b)), self.out.variable
        block = ops.register_block(rows.block, columns.block // self.lanes, self.out.registers)
        arguments = (
            *(name(dot.result), name(a), of_a[rows], of_a[depth], name(b), of_b[depth]),
            *(of_b[columns], rows.block, depth.block, columns.block, *block),
        )
        self.out.cite(dot.location)
        self.out.line(f"{self.words.call('dot', a.dtype, self.lanes, *arguments)};")

    # Tensors

    def pointer(self, address: Address, lane: str = "0") -> str:
        """The address of one lane."""
        terms, step = [], 0
        for tile, stride in address.terms:
            slope = self.slope(tile, self.axis, self.lanes)
            index = self.read(tile, 1) if slope is not None else f"{self.vector(tile)}[{lane}]"
            terms.append((index if tile.dtype == torch.int64 else f"(i64){index}", stride))
            step += (slope or 0) * stride
        offset = _sum([*terms, (lane, step), (str(address.offset), 1)])
        return f"{self.out.pointers[address.buffer]} + ({offset})"

    def masks(self, address: Address, lanes: int) -> tuple[str, str]:
        """The condition on the whole vector, and the mask of its lanes. Either may be empty."""
        varying = [x for x in address.masks if lanes > 1 and self.axis in x.axes]
        uniform = [self.read(x, 1) for x in address.masks if x not in varying]
        return " & ".join(uniform), " & ".join(map(self.vector, varying))

    def is_contiguous(self, address: Address) -> bool:
        return not self.axis or self.definitions.stride(address, self.axis, self.lanes) == 1

    def load(self, load: Load, lanes: int) -> str:
        address, dtype = load.address, ops.in_memory(load.result.dtype)
        condition, mask = self.masks(address, lanes)
        zeros = f"({self.words.type(dtype, lanes)}){{0}}"
        if lanes > 1 and not self.is_contiguous(address):
            pointer, value = self.pointer(address, "lane"), self.out.fresh("gathered")
            self.out.line(f"{self.words.type(dtype, lanes)} {value} = {zeros};")
            self.each_lane(condition, mask, f"{value}[lane] = *({pointer});")
        else:
            value = self.get(pointer := self.pointer(address), 1, dtype, lanes)
            value = self.words.call("load_where", dtype, lanes, pointer, mask) if mask else value
            value = f"{condition} ? {value} : {zeros}" if condition else value
        is_bool = load.result.dtype == torch.bool
        return self.words.call("from_bytes", torch.bool, lanes, value) if is_bool else value

    def store(self, store: Store) -> None:
        address, dtype, lanes = store.address, ops.in_memory(store.value.dtype), self.lanes
        condition, mask = self.masks(address, lanes)
        value = self.vector(store.value)
        if store.value.dtype == torch.bool:
            value = self.words.call("to_bytes", torch.bool, lanes, value)
        if not self.is_contiguous(address):
            line = f"*({self.pointer(address, 'lane')}) {'+' * store.adds}= {value}[lane];"
            return self.each_lane(condition, mask, line)
        pointer, where, masks = self.pointer(address), "_where" * bool(mask), [mask] * bool(mask)
        if store.adds:
            value += f" + {self.words.call(f'load{where}', dtype, lanes, pointer, *masks)}"
        line = f"{self.words.call(f'store{where}', dtype, lanes, pointer, value, *masks)};"
        return self.out.line(f"if ({condition}) {line}" if condition else line)

    def each_lane(self, condition: str, mask: str, line: str) -> None:
        test = " && ".join(filter(None, [condition, mask and f"({mask})[lane]"]))
        with self.out.braces(f"for (i64 lane = 0; lane < {self.lanes}; lane++)"):
            self.out.line(f"if ({test}) {line}" if test else line)


def _across(total: Let) -> Axis:
    axis: Axis = total.operands[0].axes[total.attrs["position"]]
    return axis
