"""TilePositions in a tensor, kept affine for as long as they can be.

A view of a view is then one sum of strides, and known ranges remove divisions and masks:

    (rows * 64 + lanes) // 64,  with lanes in [0, 64)        becomes        rows
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch

from tritongrad.ir.kernel import Axis, Tile, joint_axes
from tritongrad.passes.lower.kernels.builder import TileBuilder

_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "max": max,
    "min": min,
}
_INT32_LIMIT = 2**31 - 1


@dataclass(frozen=True)
class Coordinate:
    """A position along one axis: `offset + sum(tile * factor)`.

    It is in range in the lanes where all of its masks are true.
    """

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

    def __sub__(self, other: Coordinate | int) -> Coordinate:
        return self + other * -1

    def masked(self, masks: Iterable[Tile]) -> Coordinate:
        return replace(self, masks=tuple(dict.fromkeys((*self.masks, *masks))))

    def masked_like(self, masks: Iterable[Tile]) -> Coordinate:
        """Add those of `masks` that are scalars, or that share an axis with this coordinate."""
        own = set(joint_axes([tile for tile, _ in self.terms]))
        return self.masked(mask for mask in masks if not mask.axes or own.intersection(mask.axes))

    @property
    def unmasked(self) -> Coordinate:
        return replace(self, masks=())


Index: TypeAlias = tuple[Coordinate, ...]  # one for each axis of a tensor


def replaced(index: Sequence[Coordinate], axis: int, coordinate: Coordinate) -> Index:
    return (*index[:axis], coordinate, *index[axis + 1 :])


def masks_of(index: Iterable[Coordinate]) -> tuple[Tile, ...]:
    return tuple(dict.fromkeys(mask for coordinate in index for mask in coordinate.masks))


def axes_of(index: Sequence[Coordinate]) -> tuple[Axis, ...]:
    return joint_axes([*(tile for c in index for tile, _ in c.terms), *masks_of(index)])


def lanes_of(index: Sequence[Coordinate]) -> int:
    """The size of the tile that reading at `index` gives."""
    return math.prod(axis.block for axis in axes_of(index))


class IndexBuilder:
    """Emits the arithmetic on coordinates that cannot stay affine."""

    def __init__(self, tiles: TileBuilder) -> None:
        self._tiles = tiles
        self._ranges: dict[Tile, tuple[int, int]] = {}  # inclusive, and true of unmasked lanes
        self._origins: dict[Tile, Coordinate] = {}  # the coordinate that each tile was made from

    # Ranges

    def bounds(self, coordinate: Coordinate) -> tuple[float, float]:
        """The least and the greatest value that a coordinate can have."""
        low = high = float(coordinate.offset)
        for tile, factor in coordinate.terms:
            ends = [end * factor for end in self._ranges.get(tile, (-math.inf, math.inf))]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def assume_below(self, tile: Tile, size: Coordinate) -> Tile:
        """Note that `tile` is in [0, size), if that size is constant. Returns the tile."""
        if not size.terms:
            self._ranges[tile] = 0, size.offset - 1
        return tile

    def assume_within(self, tile: Tile, low: int, high: int) -> Tile:
        """Note the range of `tile`, unless a sum of such tiles could wrap. Returns the tile."""
        if max(abs(low), abs(high)) < _INT32_LIMIT:
            self._ranges[tile] = low, high
        return tile

    def follow_range(self, op: str, operands: Sequence[Tile], result: Tile) -> None:
        """Note the range of a computed position: a read at `max(t - 1, 0)` needs no mask."""
        if op in _MONOTONIC and all(x in self._ranges for x in operands):
            corners = itertools.product(*(self._ranges[x] for x in operands))
            ends = [*itertools.starmap(_MONOTONIC[op], corners)]
            self.assume_within(result, min(ends), max(ends))

    def fits_int32(self, coordinate: Coordinate) -> bool:
        return max(map(abs, self.bounds(coordinate))) < _INT32_LIMIT // 2

    # Between coordinates and tiles

    def lanes(self, axis: Axis) -> Tile:
        """The number of each lane of `axis`."""
        lanes = self._tiles.let("arange", [], torch.int32, [axis], f"lanes{axis.block}")
        self._ranges.setdefault(lanes, (0, axis.block - 1))
        return lanes

    def tile(self, coordinate: Coordinate, dtype: torch.dtype | None = None) -> Tile:
        """The value of `coordinate`, by default in 32 bits if it is known to fit."""
        tiles = self._tiles
        if dtype is None:
            is_narrow = all(tile.dtype == torch.int32 for tile, _ in coordinate.terms)
            dtype = torch.int32 if is_narrow and self.fits_int32(coordinate) else torch.int64
        total = None
        for tile, factor in coordinate.terms:
            term = tiles.cast(tile, dtype)
            term = term if factor == 1 else tiles.apply("mul", term, factor)
            total = tiles.apply("add", total, term) if total else term
        if total is None:
            total = tiles.constant(coordinate.offset, dtype)
        elif coordinate.offset:
            total = tiles.apply("add", total, coordinate.offset)
        self._origins[total] = coordinate.unmasked
        return total

    def coordinate(self, tile: Tile) -> Coordinate:
        """The inverse of the method `tile`, so that an index that was computed stays affine."""
        return self._origins.get(tile) or Coordinate.of(tile)

    def forget_terms(self, tile: Tile) -> None:
        """From now on `coordinate(tile)` has just the one term."""
        self._origins.pop(tile, None)

    def address_terms(self, coordinate: Coordinate) -> tuple[tuple[Tile, int], ...]:
        """The terms, each in 64 bits if its product could overflow 32."""
        terms = []
        for tile, factor in coordinate.terms:
            fits = self.fits_int32(Coordinate(((tile, factor),)))
            terms.append((tile if fits else self._tiles.cast(tile, torch.int64), factor))
        return tuple(terms)

    # Arithmetic

    def compare(self, op: str, a: Coordinate, b: Coordinate, name: str = "") -> Tile:
        dtype = torch.promote_types(self.tile(a).dtype, self.tile(b).dtype)
        return self._tiles.apply(op, self.tile(a, dtype), self.tile(b, dtype), name=name)

    def times(self, a: Coordinate, b: Coordinate) -> Coordinate:
        if not b.terms or not a.terms:
            return (a * b.offset if not b.terms else b * a.offset).masked(masks_of([a, b]))
        product = self._tiles.apply("mul", self.tile(a, torch.int64), self.tile(b, torch.int64))
        return Coordinate.of(product).masked(masks_of([a, b]))

    def divide(self, x: Coordinate, divisor: Coordinate) -> tuple[Coordinate, Coordinate]:
        """The quotient and the remainder. Terms that are multiples of the divisor stay affine."""
        exact, rest = Coordinate(), x.unmasked
        if not divisor.terms:
            n = divisor.offset
            exact = Coordinate(tuple((t, f // n) for t, f in x.terms if f % n == 0), x.offset // n)
            rest = Coordinate(tuple((t, f) for t, f in x.terms if f % n), x.offset % n)
            low, high = self.bounds(rest)
            if low >= 0 and high < n:
                return exact.masked_like(x.masks), rest.masked_like(x.masks)
            if low < 0:  # `quot` rounds towards zero, so divide all of x, which is not negative
                exact, rest = Coordinate(), x.unmasked
        dtype = torch.promote_types(self.tile(rest).dtype, self.tile(divisor).dtype)
        operands = self.tile(rest, dtype), self.tile(divisor, dtype)
        quotient, remainder = (
            self._tiles.let(op, operands, dtype, is_position=True) for op in ("quot", "rem")
        )
        if not divisor.terms and (high := self.bounds(rest)[1]) < math.inf:
            self._ranges[quotient] = 0, int(high) // divisor.offset
        self.assume_below(remainder, divisor)
        return (
            (exact + Coordinate.of(quotient)).masked_like(x.masks),
            Coordinate.of(remainder).masked_like(x.masks),
        )

    def count_blocks(self, extent: Coordinate, block: int) -> Coordinate:
        """`extent / block`, rounded up."""
        return self.divide(extent + (block - 1), Coordinate(offset=block))[0]

    def guarded(self, x: Coordinate, size: Coordinate) -> Coordinate:
        """`x`, masked where it may be outside [0, size)."""
        masks = []
        if self.bounds(x)[0] < 0:
            masks.append(self.compare("le", Coordinate(), x, "valid"))
        if self.bounds(x - size)[1] >= 0:
            masks.append(self.compare("lt", x, size, "valid"))
        return x.masked(masks)

    def read_concatenation(
        self, x: Coordinate, sizes: Sequence[Coordinate], read: Callable[[int, Coordinate], Tile]
    ) -> Tile:
        """Position `x` of pieces laid end to end. `read(piece, position in it)` reads one piece,
        and is not called for a piece that `x` cannot be in."""
        result, end = None, sum(sizes, Coordinate())
        for piece, size in reversed(list(enumerate(sizes))):
            start = end - size
            local = x - start
            if self.bounds(local)[1] >= 0 and self.bounds(local - size)[0] < 0:
                tile = read(piece, self.guarded(local, size))
                if result:
                    tile = self._tiles.select(self.compare("lt", x, end), tile, result)
                result = tile
            end = start
        return result or read(0, self.guarded(x, sizes[0]))
