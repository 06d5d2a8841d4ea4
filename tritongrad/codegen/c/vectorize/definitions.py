"""The instruction that defines each tile, and what follows from that about indices.

A tile of positions, such as `rows * 64 + lanes`, gets no array. It is *inlined*: each reader
recomputes it. The reader then also knows its *slope*, the difference between neighbouring lanes,
so that a load with a slope of 1 is one vector load and not a gather.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence

import torch

from tritongrad.codegen.c.vectorize.instructions import (
    IndexTerm,
    Instruction,
    Instructions,
    is_op,
    reads,
    walk,
)
from tritongrad.ir.kernel import Axis, Let, Load, Tile, Variable
from tritongrad.ir.nodes import Scalar
from tritongrad.ir.ops import Trait, names_with
from tritongrad.ir.recursion import deep
from tritongrad.tuning import Tuning

_COMPARISONS = names_with(Trait.COMPARISON)


class Definitions:
    def __init__(self, body: Instructions, tuning: Tuning) -> None:
        self.of: dict[Variable, Let | Load] = {}
        self.inlined: set[Variable] = set()
        # Of each inlined expression, as a tree. In a chain of reshapes, each doubles its size.
        nodes, depths = Counter[Variable](), Counter[Variable]()
        for s, _ in walk(body):
            if isinstance(s, Let | Load):
                self.of[s.result.variable] = s
            if isinstance(s, Let) and self._is_trivial(s):
                size = 1 + sum(nodes[x.variable] for x in s.operands)
                depth = 1 + max((depths[x.variable] for x in s.operands), default=0)
                if size <= tuning.c_max_inlined_nodes and depth <= tuning.c_max_inlined_depth:
                    nodes[s.result.variable], depths[s.result.variable] = size, depth
                    self.inlined.add(s.result.variable)

    def _is_trivial(self, let: Let) -> bool:
        """Whether `let` is a constant, or arithmetic on positions."""
        if not let.result.axes:
            return let.op == "constant"
        is_cheap = let.op == "expand" or not (
            let.op in ("hash", "reduce", "take")
            or any(x.dtype.is_floating_point for x in (let.result, *let.operands))
        )
        return is_cheap and all(x.variable in self.inlined or not x.axes for x in let.operands)

    def renamed(self, tile: Tile) -> Let | Load:
        """The definition of `tile`, with the names that this use of it gives to its axes."""
        definition = self.of[tile.variable]
        names = dict(zip(definition.result.axes, tile.axes, strict=True))

        def rename(x: Tile) -> Tile:
            return Tile(x.variable, tuple(names[axis] for axis in x.axes))

        if isinstance(definition, Let):
            operands = [*map(rename, definition.operands)]
            return dataclasses.replace(definition, result=tile, operands=operands)
        old = definition.address
        terms = tuple((rename(x), stride) for x, stride in old.terms)
        address = old._replace(terms=terms, masks=tuple(map(rename, old.masks)))
        return dataclasses.replace(definition, result=tile, address=address)

    def sources(self, tiles: Sequence[Tile]) -> list[Tile]:
        """`tiles`, and every tile that is read to recompute the inlined ones among them."""
        found, pending = dict.fromkeys(tiles), list(tiles)
        while pending:
            if (tile := pending.pop()).variable in self.inlined:
                fresh = [x for x in reads(self.renamed(tile)) if x not in found]
                found.update(dict.fromkeys(fresh))
                pending += fresh
        return list(found)

    def constant(self, tile: Tile) -> Scalar | None:
        let = self.of.get(tile.variable)
        return let.attrs["value"] if isinstance(let, Let) and let.op == "constant" else None

    def stride(self, terms: Sequence[tuple[IndexTerm, int]], axis: Axis, lanes: int) -> int | None:
        """The distance in memory between neighbouring lanes along `axis`, if that is constant."""
        total = 0
        for tile, stride in terms:
            if (slope := self.slope(tile, axis, lanes)) is None:
                return None
            total += slope * stride
        return total

    def strides_in_tensor(self, tile: Tile) -> dict[Axis, int] | None:
        """If `tile` is loaded as an unmasked block of a tensor with a stride of 1: its strides."""
        if not isinstance(self.of.get(tile.variable), Load):
            return None
        load = self.renamed(tile)
        if not isinstance(load, Load) or load.address.masks:
            return None
        strides = {}
        for axis in tile.axes:
            if (stride := self.stride(load.address.terms, axis, axis.block)) is None:
                return None
            strides[axis] = stride
        return strides if 1 in strides.values() else None

    def slope(self, index: IndexTerm, axis: Axis | None, lanes: int) -> int | None:
        """How much an index grows from one lane of a vector to the next, if that is constant."""
        if not isinstance(index, Tile):
            return 1 if index is None or index is axis else 0
        if not axis or axis not in index.axes:
            return 0
        let = self.renamed(index) if index.variable in self.inlined else None
        if not isinstance(let, Let) or index.dtype.itemsize < 4:
            return None
        known = (self.slope(x, axis, lanes) for x in let.operands)
        slopes = [slope for slope in known if slope is not None]
        if len(slopes) < len(let.operands):
            return None
        match let.op, *map(self.constant, let.operands):
            case ("arange",):
                return 1
            case ("cast" | "expand" | "add", *_):
                return sum(slopes)
            case ("mul", int(factor), _) | ("mul", _, int(factor)):
                return sum(slopes) * factor
            case ("quot" | "rem", _, int(divisor)) if slopes[0] == 1:
                # A reshape, in which no vector straddles a multiple of the divisor.
                if divisor % lanes == self._alignment(let.operands[0], axis, lanes) % lanes == 0:
                    return 1 if let.op == "rem" else 0
        return None if any(slopes) else 0

    def compares_positions(self, instruction: Instruction, axis: Axis, lanes: int) -> bool:
        """Whether an instruction compares 64-bit indices with small slopes.

        Only the first lanes need be compared in 64 bits then. The others differ by little.
        """
        if not is_op(instruction, *_COMPARISONS) or reads(instruction)[0].dtype != torch.int64:
            return False
        slopes = (self.slope(x, axis, lanes) for x in reads(instruction))
        return all(slope is not None and abs(slope) < 2**20 for slope in slopes)

    @deep
    def _alignment(self, tile: Tile, axis: Axis, lanes: int) -> int:
        """A number that divides the first lane of each of `tile`'s vectors."""
        let = self.of.get(tile.variable)
        if not isinstance(let, Let) or let.op not in ("constant", "arange", "add", "mul", "cast"):
            return 1
        if let.op == "constant":
            return int(let.attrs["value"]) if not tile.dtype.is_floating_point else 1
        if let.op == "arange":
            return lanes if axis in tile.axes else 1
        factors = [self._alignment(x, axis, lanes) for x in reads(self.renamed(tile))]
        return math.gcd(*factors) if let.op == "add" else math.prod(factors)
