"""Prints what one iteration of a nest reads, computes and writes.

A value is a vector if it has the nest's vector axis, and else a scalar. Most methods take `lanes`,
which is either the nest's own width, or 1 to get just the first lane.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from tritongrad.codegen.c import ops
from tritongrad.codegen.c.function import KernelFunction
from tritongrad.codegen.c.vectorize.instructions import IndexTerm
from tritongrad.codegen.c.vectorize.loop_nests import LoopNest
from tritongrad.ir.kernel import Address, Axis, Let, Load, Store, Tile
from tritongrad.ir.kernel.ops import take_operands
from tritongrad.ir.ops import ARITHMETIC


class ArrayRef(NamedTuple):
    """Elements of a tensor or of a tile's array: `array[offset + sum(index * stride)]`."""

    array: str
    dtype: torch.dtype
    indices: Sequence[tuple[IndexTerm, int]]
    offset: int = 0
    masks: Sequence[Tile] = ()


class ValuePrinter:
    def __init__(
        self,
        out: KernelFunction,
        nest: LoopNest,
        counters: Mapping[Axis, str],
        known_masks: Mapping[Tile, bool],
    ) -> None:
        """Prints one copy of a nest's body, in which each of `known_masks` has that value in all
        lanes. `counters` has the variable of each loop around it."""
        self._out, self._library, self._definitions = out, out.library, out.nests.definitions
        self._nest, self._axis, self._lanes = nest, nest.vector_axis, nest.lanes
        self._counters, self._known_masks = counters, known_masks
        # The expression for each tile that has been read or computed, by its number of lanes.
        self._known: dict[tuple[Tile, int], str] = {
            (x, lanes): self._library.call("splat", x.dtype, lanes, -1 if truth else 0)
            for x, truth in known_masks.items()
            for lanes in (1, nest.lanes)
        }

    # Values

    def splat(self, scalar: str, dtype: torch.dtype) -> str:
        return self._library.call("splat", dtype, self._lanes, scalar) if self._axis else scalar

    def vector(self, tile: Tile) -> str:
        """`tile` at the nest's width, broadcast if it lacks the vector axis."""
        if self._axis in tile.axes:
            return self.read(tile, self._lanes)
        return self.splat(self.read(tile, 1), tile.dtype)

    def read(self, tile: Tile, lanes: int) -> str:
        if (tile, lanes) in self._known:
            return self._known[tile, lanes]
        if tile.variable in self._definitions.inlined:
            return self.define(self._definitions.renamed(tile), lanes)
        if not tile.axes:
            return self._out.variable(tile)
        if copy := self._nest.transposed.get(tile):
            ref = ArrayRef(self._out.array_of(copy), tile.dtype, [*copy.strides.items()])
        else:
            ref = self.in_tile(tile)
        return self._declare(tile, lanes, "read", self.get(ref, lanes))

    def define(self, s: Let | Load, lanes: int) -> str:
        """Print an instruction, and return the name or the literal that holds its result."""
        if isinstance(s, Load):
            value = self.get(self.in_tensor(s.address), lanes)
            if s.result.dtype == torch.bool:
                value = self._library.call("from_bytes", torch.bool, lanes, value)
            return self._declare(s.result, lanes, "loaded", value)
        value = RULES[s.op](self, s, lanes)
        if s.op in ("constant", "program_id") or (s.op == "arange" and lanes == 1):
            return self._known.setdefault((s.result, lanes), value)
        return self._declare(s.result, lanes, s.op, value)

    def _declare(self, tile: Tile, lanes: int, hint: str, expression: str) -> str:
        self._known[tile, lanes] = name = self._out.fresh(tile.variable.name or hint)
        self._out.line(f"const {ops.vector_type(tile.dtype, lanes)} {name} = {expression};")
        return name

    # The rules of the ops

    def _operands(self, let: Let, lanes: int) -> list[str]:
        return [self.vector(x) if lanes > 1 else self.read(x, 1) for x in let.operands]

    def _elementwise(self, let: Let, lanes: int) -> str:
        axis, library = self._axis, self._library
        if not axis or lanes == 1 or not self._definitions.compares_positions(let, axis, lanes):
            return library.apply(let.op, let.operands[-1].dtype, lanes, *self._operands(let, lanes))
        # `x + a * lane < y + b * lane` is `(a - b) * lane < y - x`, which 32 bits can hold.
        a, b = (self._definitions.slope(x, axis, lanes) or 0 for x in let.operands)
        gap = f"gap({', '.join(self.read(x, 1) for x in let.operands)})"
        left = f"{library.call('iota', torch.int32, lanes, 0)} * {a - b}"
        return library.call(let.op, torch.int32, lanes, left, self.splat(gap, torch.int32))

    def _cast(self, let: Let, lanes: int) -> str:
        (x,) = self._operands(let, lanes)
        return self._library.cast(x, let.operands[0].dtype, let.result.dtype, lanes)

    def _same_value(self, let: Let, lanes: int) -> str:
        return self._operands(let, lanes)[0]

    def _constant(self, let: Let, lanes: int) -> str:
        return ops.literal(let.attrs["value"], let.result.dtype)

    def _program_id(self, let: Let, lanes: int) -> str:
        return "program"

    def _arange(self, let: Let, lanes: int) -> str:
        first = self._counters.get(let.result.axes[0], "0")
        return self._library.call("iota", let.result.dtype, lanes, first) if lanes > 1 else first

    def _take(self, let: Let, lanes: int) -> str:
        source, indices, masks = take_operands(let)
        strides = self._out.nests.vector_axes.strides(source)
        terms = [(indices.get(axis, axis), stride) for axis, stride in strides.items()]
        return self.get(ArrayRef(self._out.variable(source), source.dtype, terms, 0, masks), lanes)

    # Memory

    def in_tile(self, tile: Tile) -> ArrayRef:
        strides, name = self._out.nests.vector_axes.strides(tile), self._out.variable(tile)
        return ArrayRef(name if strides else f"&{name}", tile.dtype, [*strides.items()])

    def in_tensor(self, address: Address) -> ArrayRef:
        array, dtype = self._out.pointer(address.buffer), ops.in_memory(address.buffer.dtype)
        return ArrayRef(array, dtype, address.terms, address.offset, address.masks)

    def store(self, store: Store) -> None:
        value = self.vector(store.value)
        if store.value.dtype == torch.bool:
            value = self._library.call("to_bytes", torch.bool, self._lanes, value)
        self.put(self.in_tensor(store.address), value, accumulate=store.is_atomic_add)

    def get(self, ref: ArrayRef, lanes: int) -> str:
        """A load. Lanes that are masked off touch no memory, and are zero."""
        condition, mask = self._masks(ref, lanes)
        type = ops.vector_type(ref.dtype, lanes)
        if lanes > 1 and not self._is_contiguous(ref):
            pointer, name = self.pointer(ref, "lane"), self._out.fresh("gathered")
            self._out.line(f"{type} {name} = {{0}};")
            self._for_each_lane(condition, mask, f"{name}[lane] = *({pointer});")
            return name
        value = self._access("load", ref, lanes, mask)
        return f"{condition} ? {value} : ({type}){{0}}" if condition else value

    def put(self, ref: ArrayRef, value: str, *, accumulate: bool = False) -> None:
        condition, mask = self._masks(ref, self._lanes)
        if not self._is_contiguous(ref):
            line = f"*({self.pointer(ref, 'lane')}) {'+=' if accumulate else '='} {value}[lane];"
            self._for_each_lane(condition, mask, line)
            return
        if accumulate:
            value = f"{self._access('load', ref, self._lanes, mask)} + {value}"
        line = self._access("store", ref, self._lanes, mask, value)
        self._out.line(f"if ({condition}) {line};" if condition else f"{line};")

    def pointer(self, ref: ArrayRef, lane: str = "0") -> str:
        """The address of one lane, whose number is the C expression `lane`."""
        terms, lane_stride = [], 0
        for index, stride in ref.indices:
            slope = self._definitions.slope(index, self._axis, self._lanes)
            if not isinstance(index, Tile):
                text = self._counters.get(index, "0") if index else "0"
            else:
                text = self.read(index, 1) if slope is not None else f"{self.vector(index)}[{lane}]"
                is_wide = index.dtype == torch.int64 or text in ("0", *self._counters.values())
                text = text if is_wide else f"(i64){text}"
            terms.append((text, stride))
            lane_stride += (slope or 0) * stride
        offset = _sum([*terms, (lane, lane_stride), (str(ref.offset), 1)])
        return ref.array if offset == "0" else f"{ref.array} + ({offset})"

    def _access(self, verb: str, ref: ArrayRef, lanes: int, mask: str, *value: str) -> str:
        """A contiguous "load", or the "store" of a `value`."""
        pointer = self.pointer(ref)
        if lanes == 1:
            return " = ".join([f"*({pointer})", *value])
        if mask:
            return self._library.call(f"{verb}_where", ref.dtype, lanes, pointer, *value, mask)
        return self._library.call(verb, ref.dtype, lanes, pointer, *value)

    def _is_contiguous(self, ref: ArrayRef) -> bool:
        axis = self._axis
        return not axis or self._definitions.stride(ref.indices, axis, self._lanes) == 1

    def _masks(self, ref: ArrayRef, lanes: int) -> tuple[str, str]:
        """The condition on the whole vector, and the mask of its lanes. Either may be empty."""
        if not all(self._known_masks.get(x, True) for x in ref.masks):
            return "0", ""
        masks = [x for x in ref.masks if x not in self._known_masks]
        varying = [x for x in masks if lanes > 1 and self._axis in x.axes]
        uniform = [self.read(x, 1) for x in masks if x not in varying]
        return " & ".join(uniform), " & ".join(map(self.vector, varying))

    def _for_each_lane(self, condition: str, mask: str, line: str) -> None:
        """The loop is unrolled, so that the compiler assembles a vector in registers. Loading a
        vector whose lanes have just been stored one by one would stall."""
        test = " && ".join(filter(None, [condition, mask and f"({mask})[lane]"]))
        with self._out.braces(f"UNROLLED for (i64 lane = 0; lane < {self._lanes}; lane++)"):
            self._out.line(f"if ({test}) {line}" if test else line)


# How to print each op of the kernel IR. `reduce` and `dot` shape whole nests, so they are not here.
RULES: dict[str, Callable[[ValuePrinter, Let, int], str]] = {
    **dict.fromkeys([*ARITHMETIC, "select"], ValuePrinter._elementwise),
    "cast": ValuePrinter._cast,
    "copy": ValuePrinter._same_value,
    "expand": ValuePrinter._same_value,
    "constant": ValuePrinter._constant,
    "program_id": ValuePrinter._program_id,
    "arange": ValuePrinter._arange,
    "take": ValuePrinter._take,
}


def _sum(terms: Iterable[tuple[str, int]]) -> str:
    parts = [x if factor == 1 else f"{x} * {factor}" for x, factor in terms if x != "0" and factor]
    return " + ".join(parts).replace("+ -", "- ") or "0"
