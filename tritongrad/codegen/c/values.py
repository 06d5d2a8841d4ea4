"""Prints what one trip of a nest reads, computes and writes.

A value is a vector if it has the nest's vector axis, and else a scalar.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from tritongrad.codegen.c import ops, steps
from tritongrad.codegen.c.steps import Index
from tritongrad.ir.kernel import Address, Axis, Let, Load, Store, Tile

if TYPE_CHECKING:
    from tritongrad.codegen.c.kernel import KernelPrinter


class Place(NamedTuple):
    """Elements of a tensor or of a tile's array: `array[offset + sum(index * stride)]`."""

    array: str
    dtype: torch.dtype
    indices: Sequence[tuple[Index, int]]
    offset: int = 0
    masks: Sequence[Tile] = ()


def _sum(terms: Iterable[tuple[str, int]]) -> str:
    parts = [x if factor == 1 else f"{x} * {factor}" for x, factor in terms if x != "0" and factor]
    return " + ".join(parts).replace("+ -", "- ") or "0"


class ValuePrinter:
    def __init__(self, out: KernelPrinter, axis: Axis | None, lanes: int) -> None:
        self.out, self.words, self.axis, self.lanes = out, out.words, axis, lanes
        self.definitions, self.layouts = out.schedule.definitions, out.schedule.layouts
        self.counters: dict[Axis, str] = {}  # an axis with one trip has none
        self.transposed: dict[Tile, Place] = {}  # copies that have the vector axis last
        self._decided: Mapping[Tile, bool] = {}
        self._known: dict[tuple[Tile, int], str] = {}

    def assume(self, masks: Mapping[Tile, bool]) -> None:
        """Start a trip in which each of `masks` is the same in all lanes."""
        self._decided = masks
        self._known = {
            (x, lanes): self.words.call("splat", x.dtype, lanes, -truth)
            for x, truth in masks.items()
            for lanes in (1, self.lanes)
        }

    def splat(self, scalar: str, dtype: torch.dtype) -> str:
        return self.words.call("splat", dtype, self.lanes, scalar) if self.axis else scalar

    def vector(self, tile: Tile) -> str:
        if self.axis in tile.axes:
            return self.read(tile, self.lanes)
        return self.splat(self.read(tile, 1), tile.dtype)

    def read(self, tile: Tile, lanes: int) -> str:
        """With one lane, the first of the vector."""
        if (tile, lanes) in self._known:
            return self._known[tile, lanes]
        if tile.variable in self.definitions.inlined:
            return self.define(self.definitions.renamed(tile), lanes)
        if not tile.axes:
            return self.out.variable(tile)
        place = self.transposed.get(tile) or self.in_tile(tile)
        return self._hold(tile, lanes, "read", self.get(place, lanes))

    def define(self, step: Let | Load, lanes: int) -> str:
        result = step.result
        if isinstance(step, Load):
            value = self.get(self.in_tensor(step.address), lanes)
            if result.dtype == torch.bool:
                value = self.words.call("from_bytes", torch.bool, lanes, value)
            return self._hold(result, lanes, "loaded", value)
        value = self._compute(step, lanes)
        if step.op in ("constant", "program_id") or (step.op == "arange" and lanes == 1):
            return self._known.setdefault((result, lanes), value)
        return self._hold(result, lanes, step.op, value)

    def _hold(self, tile: Tile, lanes: int, hint: str, expression: str) -> str:
        self._known[tile, lanes] = name = self.out.fresh(tile.variable.name or hint)
        self.out.line(f"const {self.words.type(tile.dtype, lanes)} {name} = {expression};")
        return name

    def _compute(self, let: Let, lanes: int) -> str:
        dtype = let.result.dtype
        match let.op:
            case "constant":
                return ops.literal(let.attrs["value"], dtype)
            case "program_id":
                return "program"
            case "arange":
                first = self.counters.get(let.result.axes[0], "0")
                return self.words.call("iota", dtype, lanes, first) if lanes > 1 else first
            case "take":
                tile, indices, masks = steps.taken(let)
                strides = self.layouts.strides(tile)
                terms = [(indices.get(axis, axis), stride) for axis, stride in strides.items()]
                return self.get(Place(self.out.variable(tile), dtype, terms, 0, masks), lanes)
        if self.axis and lanes > 1 and self.definitions.compares_positions(let, self.axis, lanes):
            a, b = (self.definitions.slope(x, self.axis, lanes) or 0 for x in let.operands)
            gap = f"gap({', '.join(self.read(x, 1) for x in let.operands)})"
            left = f"{self.words.call('iota', torch.int32, lanes, 0)} * {a - b}"
            return self.words.call(let.op, torch.int32, lanes, left, self.splat(gap, torch.int32))
        operands = [self.vector(x) if lanes > 1 else self.read(x, 1) for x in let.operands]
        if let.op == "cast":
            return self.words.cast(operands[0], let.operands[0].dtype, dtype, lanes)
        return self.words.apply(let.op, let.operands[-1].dtype, lanes, *operands)

    def store(self, store: Store) -> None:
        value = self.vector(store.value)
        if store.value.dtype == torch.bool:
            value = self.words.call("to_bytes", torch.bool, self.lanes, value)
        self.put(self.in_tensor(store.address), value, adds=store.adds)

    def in_tile(self, tile: Tile) -> Place:
        strides: Mapping[Axis, int] = self.layouts.strides(tile)
        return Place("&" * (not strides) + self.out.variable(tile), tile.dtype, [*strides.items()])

    def in_tensor(self, address: Address) -> Place:
        array, dtype = self.out.pointers[address.buffer], ops.in_memory(address.buffer.dtype)
        return Place(array, dtype, address.terms, address.offset, address.masks)

    def get(self, place: Place, lanes: int) -> str:
        """Lanes that are masked off touch no memory, and are zero."""
        condition, mask = self._masks(place, lanes)
        type = self.words.type(place.dtype, lanes)
        if lanes > 1 and not self._is_contiguous(place):
            pointer, name = self.pointer(place, "lane"), self.out.fresh("gathered")
            self.out.line(f"{type} {name} = {{0}};")
            self._each_lane(condition, mask, f"{name}[lane] = *({pointer});")
            return name
        value = self._access("load", place, lanes, mask)
        return f"{condition} ? {value} : ({type}){{0}}" if condition else value

    def put(self, place: Place, value: str, *, adds: bool = False) -> None:
        condition, mask = self._masks(place, self.lanes)
        if not self._is_contiguous(place):
            line = f"*({self.pointer(place, 'lane')}) {'+' * adds}= {value}[lane];"
            self._each_lane(condition, mask, line)
            return
        if adds:
            value = f"{self._access('load', place, self.lanes, mask)} + {value}"
        line = self._access("store", place, self.lanes, mask, value)
        self.out.line(f"if ({condition}) {line};" if condition else f"{line};")

    def prefetch(self, address: Address) -> None:
        if self.axis and self._is_contiguous(place := self.in_tensor(address)):
            self.out.line(f"__builtin_prefetch({self.pointer(place, '0')}, 0, 2);")

    def _access(self, verb: str, place: Place, lanes: int, mask: str, *value: str) -> str:
        pointer = self.pointer(place, "0")
        if lanes == 1:
            return " = ".join([f"*({pointer})", *value])
        if mask:
            return self.words.call(f"{verb}_where", place.dtype, lanes, pointer, *value, mask)
        return self.words.call(verb, place.dtype, lanes, pointer, *value)

    def _is_contiguous(self, place: Place) -> bool:
        return not self.axis or self.definitions.stride(place.indices, self.axis, self.lanes) == 1

    def pointer(self, place: Place, lane: str) -> str:
        terms, step = [], 0
        for index, stride in place.indices:
            slope = self.definitions.slope(index, self.axis, self.lanes)
            if not isinstance(index, Tile):
                text = self.counters.get(index, "0") if index else "0"
            else:
                text = self.read(index, 1) if slope is not None else f"{self.vector(index)}[{lane}]"
                is_wide = index.dtype == torch.int64 or text in ("0", *self.counters.values())
                text = text if is_wide else f"(i64){text}"
            terms.append((text, stride))
            step += (slope or 0) * stride
        offset = _sum([*terms, (lane, step), (str(place.offset), 1)])
        return place.array + f" + ({offset})" * (offset != "0")

    def _masks(self, place: Place, lanes: int) -> tuple[str, str]:
        """The condition on the whole vector, and the mask of its lanes. Either may be empty."""
        if not all(self._decided.get(x, True) for x in place.masks):
            return "0", ""
        masks = [x for x in place.masks if x not in self._decided]
        varying = [x for x in masks if lanes > 1 and self.axis in x.axes]
        uniform = [self.read(x, 1) for x in masks if x not in varying]
        return " & ".join(uniform), " & ".join(map(self.vector, varying))

    def _each_lane(self, condition: str, mask: str, line: str) -> None:
        test = " && ".join(filter(None, [condition, mask and f"({mask})[lane]"]))
        # Unrolled, a vector is put together in registers. Reading one after its lanes would stall.
        with self.out.braces(f"UNROLLED for (i64 lane = 0; lane < {self.lanes}; lane++)"):
            self.out.line(f"if ({test}) {line}" if test else line)
