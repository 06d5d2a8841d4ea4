"""Positions along one axis of a tensor, kept affine for as long as they can be."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch

from tritongrad.ir import dims, kernel
from tritongrad.ir.kernel import Axis, Tile, joint_axes
from tritongrad.passes.lower.architecture import Architecture, power_of_two
from tritongrad.passes.lower.tiles import COMBINE, Block, TileBuilder, identity

_INT32_LIMIT = 2**31 - 1


@dataclass(frozen=True)
class Coordinate:
    """`offset + sum(tile * factor)`. It is in range in the lanes where all its masks hold."""

    terms: tuple[tuple[Tile, int], ...] = ()
    offset: int = 0
    masks: tuple[Tile, ...] = ()

    @staticmethod
    def of(tile: Tile) -> Coordinate:
        return Coordinate(((tile, 1),))

    def __add__(self, other: Coordinate | int) -> Coordinate:
        if isinstance(other, int):
            return replace(self, offset=self.offset + other)
        factors = Counter(dict(self.terms))
        factors.update(dict(other.terms))
        terms = tuple((tile, factor) for tile, factor in factors.items() if factor)
        return Coordinate(terms, self.offset + other.offset, self.masks).masked(other.masks)

    def __mul__(self, scale: int) -> Coordinate:
        terms = tuple((tile, factor * scale) for tile, factor in self.terms if scale)
        return Coordinate(terms, self.offset * scale, self.masks)

    def masked(self, masks: Iterable[Tile]) -> Coordinate:
        return replace(self, masks=tuple(dict.fromkeys((*self.masks, *masks))))

    def masked_like(self, masks: Iterable[Tile]) -> Coordinate:
        """Take only those of `masks` that say something about this coordinate."""
        own = set(joint_axes([tile for tile, _ in self.terms]))
        return self.masked(mask for mask in masks if not mask.axes or own.intersection(mask.axes))

    @property
    def bare(self) -> Coordinate:
        return replace(self, masks=())


Index: TypeAlias = tuple[Coordinate, ...]


def masks_of(index: Iterable[Coordinate]) -> tuple[Tile, ...]:
    return tuple(dict.fromkeys(mask for coordinate in index for mask in coordinate.masks))


def axes_of(index: Sequence[Coordinate]) -> tuple[Axis, ...]:
    return joint_axes([*(tile for c in index for tile, _ in c.terms), *masks_of(index)])


def lanes_of(index: Sequence[Coordinate]) -> int:
    return math.prod(axis.block for axis in axes_of(index))


@dataclass
class Span:
    """A pass over one axis: a single tile, or a loop over blocks of it."""

    coordinate: Coordinate
    axis: Axis | None  # None if it goes one element at a time
    loop: Block | None = None
    total: tuple[str, Tile] | None = None  # set it to (kind, tile) to combine the trips' tiles
    result: Tile | None = None


class Coordinates(TileBuilder):
    """Adds index arithmetic, with known ranges to keep it simple, to the tile builder."""

    def __init__(self, architecture: Architecture, tile_limit: int) -> None:
        super().__init__(architecture)
        self.tile_limit = tile_limit
        self.ranges: dict[Tile, tuple[int, int]] = {}  # inclusive, and true of unmasked lanes
        self.whole: dict[Coordinate, Axis] = {}  # the coordinates that are all of one axis
        self._origins: dict[Tile, Coordinate] = {}
        self._pool: dict[tuple[Coordinate, int], tuple[Axis, Coordinate]] = {}
        self._limited: set[Tile] = set()

    def bounds(self, coordinate: Coordinate) -> tuple[float, float]:
        low = high = float(coordinate.offset)
        for tile, factor in coordinate.terms:
            ends = [end * factor for end in self.ranges.get(tile, (-math.inf, math.inf))]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def within(self, tile: Tile, size: Coordinate) -> Tile:
        """Note that `tile` is in [0, size)."""
        if not size.terms:
            self.ranges[tile] = 0, size.offset - 1
        return tile

    def wide_terms(self, coordinate: Coordinate) -> tuple[tuple[Tile, int], ...]:
        """The terms, in 64 bits where a product could overflow 32."""
        return tuple(
            (
                tile if self._fits(Coordinate(((tile, factor),))) else self.cast(tile, torch.int64),
                factor,
            )
            for tile, factor in coordinate.terms
        )

    def _fits(self, coordinate: Coordinate) -> bool:
        return max(map(abs, self.bounds(coordinate))) < _INT32_LIMIT // 2

    def tile(self, coordinate: Coordinate, dtype: torch.dtype | None = None) -> Tile:
        if dtype is None:
            narrow = self._fits(coordinate) and all(
                t.dtype == torch.int32 for t, _ in coordinate.terms
            )
            dtype = torch.int32 if narrow else torch.int64
        total = None
        for tile, factor in coordinate.terms:
            term = self.cast(tile, dtype)
            term = term if factor == 1 else self.apply("mul", term, factor)
            total = self.apply("add", total, term) if total else term
        if total is None:
            total = self.constant(coordinate.offset, dtype)
        elif coordinate.offset:
            total = self.apply("add", total, coordinate.offset)
        self._origins[total] = coordinate.bare
        return total

    def coordinate(self, tile: Tile) -> Coordinate:
        """The inverse of `tile`."""
        return self._origins.get(tile) or Coordinate.of(tile)

    def compare(self, op: str, a: Coordinate, b: Coordinate, name: str = "") -> Tile:
        x, y = self.tile(a), self.tile(b)
        dtype = torch.promote_types(x.dtype, y.dtype)
        return self.apply(op, self.tile(a, dtype), self.tile(b, dtype), name=name)

    def times(self, a: Coordinate, b: Coordinate) -> Coordinate:
        if not b.terms or not a.terms:
            return (a * b.offset if not b.terms else b * a.offset).masked(masks_of([a, b]))
        product = self.apply("mul", self.tile(a, torch.int64), self.tile(b, torch.int64))
        return Coordinate.of(product).masked(masks_of([a, b]))

    def divide(self, x: Coordinate, divisor: Coordinate) -> tuple[Coordinate, Coordinate]:
        """Quotient and remainder. Terms that are multiples of the divisor pass through it."""
        whole, rest = Coordinate(), x.bare
        if not divisor.terms:
            n = divisor.offset
            whole = Coordinate(tuple((t, f // n) for t, f in x.terms if f % n == 0), x.offset // n)
            rest = Coordinate(tuple((t, f) for t, f in x.terms if f % n), x.offset % n)
            low, high = self.bounds(rest)
            if low >= 0 and high < n:
                return whole.masked_like(x.masks), rest.masked_like(x.masks)
            if low < 0:  # division rounds towards zero, so take the whole: it is not negative
                whole, rest = Coordinate(), x.bare
        dtype = torch.promote_types(self.tile(rest).dtype, self.tile(divisor).dtype)
        operands = self.tile(rest, dtype), self.tile(divisor, dtype)
        quotient, remainder = (
            self.let(op, operands, dtype, is_position=True) for op in ("quot", "rem")
        )
        if not divisor.terms and (high := self.bounds(rest)[1]) < math.inf:
            self.ranges[quotient] = 0, int(high) // divisor.offset
        parts = whole + Coordinate.of(quotient), Coordinate.of(self.within(remainder, divisor))
        return parts[0].masked_like(x.masks), parts[1].masked_like(x.masks)

    def guarded(self, x: Coordinate, size: Coordinate) -> Coordinate:
        """`x`, masked where it may be outside [0, size)."""
        masks = []
        if self.bounds(x)[0] < 0:
            masks.append(self.compare("le", Coordinate(), x, "valid"))
        if self.bounds(x + size * -1)[1] >= 0:
            masks.append(self.compare("lt", x, size, "valid"))
        return x.masked(masks)

    def piecewise(
        self, x: Coordinate, sizes: Sequence[Coordinate], read: Callable[[int, Coordinate], Tile]
    ) -> Tile:
        """Read position `x` of pieces laid end to end, as `read(piece, position in it)`."""
        result, end = None, sum(sizes, Coordinate())
        for piece, size in reversed(list(enumerate(sizes))):
            start = end + size * -1
            local = x + start * -1
            if self.bounds(local)[1] >= 0 and self.bounds(local + size * -1)[0] < 0:
                tile = read(piece, self.guarded(local, size))
                result = self.select(self.compare("lt", x, end), tile, result) if result else tile
            end = start
        return result or read(0, self.guarded(x, sizes[0]))

    def lanes(self, axis: Axis) -> Tile:
        lanes = self.let("arange", [], torch.int32, [axis], f"lanes{axis.block}")
        self.ranges.setdefault(lanes, (0, axis.block - 1))
        return lanes

    def limit(self, size: Tile, most: int) -> None:
        """Note that the host sees to it that a symbolic size is at `most` this."""
        self.ranges[size] = 0, most
        self._limited.add(size)

    def longest(self, extent: Coordinate) -> int | None:
        """The most that an extent can be, if it is constant or limited."""
        is_known = self._limited.issuperset(tile for tile, _ in extent.terms)
        return int(self.bounds(extent)[1]) if is_known else None

    def whole_axis(
        self, extent: Coordinate, taken: Sequence[Axis]
    ) -> tuple[Axis | None, Coordinate]:
        """An axis that covers `extent` in one tile. Few are made, so that results can be reused."""
        if extent == Coordinate(offset=1):
            return None, Coordinate()
        number = 0
        while (extent, number) in self._pool and self._pool[extent, number][0] in taken:
            number += 1
        if (extent, number) not in self._pool:
            axis = self.axis(self.architecture.padded(self.longest(extent) or 0))
            floor, self.floor = self.floor, self.root
            lanes, masks = self.within(self.lanes(axis), extent), []
            if extent.terms:
                masks = [self.compare("lt", Coordinate.of(lanes), extent, "valid")]
            elif extent.offset < axis.block:
                masks = [self.apply("lt", lanes, extent.offset, name=f"below{extent.offset}")]
            self.floor = floor
            self.whole[Coordinate.of(lanes)] = axis
            self._pool[extent, number] = axis, Coordinate.of(lanes).masked(masks)
        return self._pool[extent, number]

    def count_blocks(self, extent: Coordinate, block: int) -> Coordinate:
        return self.divide(extent + (block - 1), Coordinate(offset=block))[0]

    def block_of(
        self, number: Coordinate, block: int, extent: Coordinate, name: str
    ) -> tuple[Axis | None, Coordinate]:
        """The positions in one block of an axis that is cut into blocks."""
        axis = self.axis(block) if block > 1 else None
        position = number * block + (Coordinate.of(self.lanes(axis)) if axis else 0)
        tile = self.tile(position, None if self._fits(extent) else torch.int64)
        tile.variable.name = tile.variable.name or name
        whole_blocks = not axis or (not extent.terms and extent.offset % block == 0)
        coordinate = Coordinate.of(tile)
        masks = [] if whole_blocks else [self.compare("lt", coordinate, extent, f"{name}_valid")]
        self._origins.pop(tile, None)
        self.within(tile, extent)
        return axis, coordinate.masked(masks)

    @contextlib.contextmanager
    def span(
        self, extent: Coordinate, around: Sequence[Coordinate], lanes: int, most: int | None = None
    ) -> Iterator[Span]:
        """Pass over a new axis beside those `around`, in tiles that have `lanes` on other axes.

        They have `most` on this one, if that is given.
        """
        taken, room = axes_of(around), most or max(self.tile_limit // lanes, 1)
        longest = self.longest(extent)
        if longest is not None and self.architecture.padded(longest) <= room:
            axis, coordinate = self.whole_axis(extent, taken)
            yield (span := Span(coordinate, axis))
            span.result = span.total and span.total[1]
            return
        block = min(room, self.architecture.span_block)
        if all(tile.variable in self.scalars for tile, _ in extent.terms):
            size = sum(self.scalars[tile.variable] * factor for tile, factor in extent.terms)
            typical = power_of_two(dims.estimate(size + extent.offset))
            block = min(block, max(typical, self.architecture.least_span_block))
        count = self.count_blocks(extent, block)
        length = self.tile(count)
        with self.block() as body:
            index = self.within(self.declare(length.dtype, (), "block", body), count)
            maybe_axis, coordinate = self.block_of(Coordinate.of(index), block, extent, "at")
            yield (span := Span(coordinate, maybe_axis, body))
            state = [self.running_total(*span.total, body)] if span.total else []
        loop = kernel.Repeat(state, body.statements, self.location, index, length)
        self.place_loop(loop, body, hoisted=bool(state))
        span.result = state[0].final if state else None

    def place_loop(self, loop: kernel.Repeat, body: Block, *, hoisted: bool = False) -> None:
        home = self.place(loop, *body.needs, *([] if hoisted else [self.open[-1]]))
        for carried in loop.state:
            self._homes[carried.final.variable] = home

    def running_total(self, kind: str, term: Tile, body: Block) -> kernel.State:
        init = self.expand(self.constant(identity(kind, term.dtype), term.dtype), term.axes)
        current, final = (self.declare(term.dtype, term.axes, kind, body) for _ in range(2))
        return kernel.State(
            init, current, self.expand(self.apply(COMBINE[kind], current, term), term.axes), final
        )
