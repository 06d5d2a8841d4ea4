"""Where each tile comes from, and so how an index moves with the lanes."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from tritongrad.codegen.c.steps import Index, Step, is_op, reads, walk
from tritongrad.ir.kernel import Axis, Let, Load, Tile, Variable
from tritongrad.ir.ops import COMPARISONS
from tritongrad.ir.recursion import deep

_MOST_INLINED, _DEEPEST_INLINED = 512, 48


class Definitions:
    """The tiles in `inlined` have no array: each reader recomputes them."""

    def __init__(self, body: Sequence[Any]) -> None:
        self.of: dict[Variable, Let | Load] = {}
        self.inlined: set[Variable] = set()
        # Of each inlined tile's expression, as a tree. A chain of reshapes doubles it at each one.
        nodes, depths = Counter[Variable](), Counter[Variable]()
        for step, _ in walk(body):
            if isinstance(step, Let | Load):
                self.of[step.result.variable] = step
            if isinstance(step, Let) and self._is_trivial(step):
                size = 1 + sum(nodes[x.variable] for x in step.operands)
                depth = 1 + max((depths[x.variable] for x in step.operands), default=0)
                if size <= _MOST_INLINED and depth <= _DEEPEST_INLINED:
                    nodes[step.result.variable], depths[step.result.variable] = size, depth
                    self.inlined.add(step.result.variable)

    def _is_trivial(self, let: Let) -> bool:
        """Constants, and arithmetic on positions."""
        if not let.result.axes:
            return let.op == "constant"
        is_cheap = let.op == "expand" or not (
            let.op in ("hash", "reduce", "take")
            or any(x.dtype.is_floating_point for x in (let.result, *let.operands))
        )
        return is_cheap and all(x.variable in self.inlined or not x.axes for x in let.operands)

    def renamed(self, tile: Tile) -> Let | Load:
        """The definition of `tile`, in the names that `tile` gives its axes."""
        step = self.of[tile.variable]
        names = dict(zip(step.result.axes, tile.axes, strict=True))

        def rename(x: Tile) -> Tile:
            return Tile(x.variable, tuple(names[axis] for axis in x.axes))

        if isinstance(step, Let):
            return dataclasses.replace(step, result=tile, operands=[*map(rename, step.operands)])
        terms = tuple((rename(x), stride) for x, stride in step.address.terms)
        address = step.address._replace(terms=terms, masks=tuple(map(rename, step.address.masks)))
        return dataclasses.replace(step, result=tile, address=address)

    def sources(self, tiles: Sequence[Tile]) -> list[Tile]:
        """`tiles`, and all that recomputing the inlined ones among them reads."""
        found, pending = dict.fromkeys(tiles), list(tiles)
        while pending:
            if (tile := pending.pop()).variable in self.inlined:
                fresh = [x for x in reads(self.renamed(tile)) if x not in found]
                found.update(dict.fromkeys(fresh))
                pending += fresh
        return list(found)

    def constant(self, tile: Tile) -> Any:
        step = self.of.get(tile.variable)
        return step.attrs["value"] if isinstance(step, Let) and step.op == "constant" else None

    def stride(self, terms: Sequence[tuple[Index, int]], axis: Axis, lanes: int) -> int | None:
        """The distance between neighbours in a vector along `axis`, if that is a constant."""
        total = 0
        for tile, stride in terms:
            if (slope := self.slope(tile, axis, lanes)) is None:
                return None
            total += slope * stride
        return total

    def in_tensor(self, tile: Tile) -> dict[Axis, int] | None:
        """The strides of a tile that is a whole block of a tensor, if one of them is 1."""
        if not isinstance(self.of.get(tile.variable), Load):
            return None
        load: Any = self.renamed(tile)
        strides: Any = {a: self.stride(load.address.terms, a, a.block) for a in tile.axes}
        is_block = not load.address.masks and None not in strides.values()
        return strides if is_block and 1 in strides.values() else None

    def slope(self, tile: Index, axis: Axis | None, lanes: int) -> int | None:
        """How much an index grows from one lane of a vector to the next."""
        if not isinstance(tile, Tile):
            return int(tile is None or tile is axis)
        if not axis or axis not in tile.axes:
            return 0
        let = self.renamed(tile) if tile.variable in self.inlined else None
        if not isinstance(let, Let) or tile.dtype.itemsize < 4:
            return None
        slopes: list[Any] = [self.slope(x, axis, lanes) for x in let.operands]
        numbers = [self.constant(x) for x in let.operands]
        if None in slopes:
            return None
        match let.op, *numbers:
            case ("arange",):
                return 1
            case ("cast" | "expand" | "add", *_):
                return int(sum(slopes))
            case ("mul", int(factor), _) | ("mul", _, int(factor)):
                return int(sum(slopes) * factor)
            case ("quot" | "rem", _, int(divisor)) if slopes[0] == 1:
                # A reshape. No vector straddles a multiple of the divisor.
                if divisor % lanes == self._factor(let.operands[0], axis, lanes) % lanes == 0:
                    return int(let.op == "rem")
        return None if any(slopes) else 0

    def compares_positions(self, step: Step, axis: Axis, lanes: int) -> bool:
        """Whether a 64-bit comparison needs only its first lane in 64 bits."""
        if not is_op(step, *COMPARISONS) or reads(step)[0].dtype != torch.int64:
            return False
        slopes = (self.slope(x, axis, lanes) for x in reads(step))
        return all(slope is not None and abs(slope) < 2**20 for slope in slopes)

    @deep
    def _factor(self, tile: Tile, axis: Axis, lanes: int) -> int:
        """A number that divides the first lane of each of `tile`'s vectors."""
        step = self.of.get(tile.variable)
        if not isinstance(step, Let) or step.op not in ("constant", "arange", "add", "mul", "cast"):
            return 1
        if step.op == "constant":
            return int(step.attrs["value"]) if not tile.dtype.is_floating_point else 1
        if step.op == "arange":
            return lanes if axis in tile.axes else 1
        factors = [self._factor(x, axis, lanes) for x in reads(self.renamed(tile))]
        return math.gcd(*factors) if step.op == "add" else math.prod(factors)
