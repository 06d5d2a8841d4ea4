"""What the threads of a program do together, as kernel IR on tiles of [terms, threads].

Triton lays out a tile with its last axis across the threads and the others in registers, on every
version. Only a load or a store of several axes may differ, so those are made flat.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from tritongrad.ir.dims import cdiv
from tritongrad.ir.kernel import Address, Axis, Tile
from tritongrad.ir.kernel.ops import identity
from tritongrad.ir.nodes import Scalar
from tritongrad.ir.types import compute_dtype
from tritongrad.passes.lower.kernels.builder import TileBuilder
from tritongrad.passes.lower.machine.model import power_of_two
from tritongrad.passes.lower.threads.forms import Form, Split, Threads, split_of


class Team:
    def __init__(self, tiles: TileBuilder, threads: Threads) -> None:
        self.tiles, self.threads = tiles, threads
        self._terms = functools.cache(self._axis)
        self._across = self._axis(threads.count)
        self._thread = self._lanes(self._across, "thread")

    def _axis(self, lanes: int) -> Axis:
        return self.tiles.axis(lanes, lanes)

    def _lanes(self, axis: Axis, name: str) -> Tile:
        return self.tiles.let("arange", [], torch.int32, [axis], name)

    def _quot(self, x: Tile, n: int) -> Tile:
        return self.tiles.apply("shr", x, n.bit_length() - 1) if n > 1 else x

    def _rem(self, x: Tile, n: int) -> Tile:
        return self.tiles.apply("and", x, n - 1)

    def _sum(self, *terms: tuple[Tile, int]) -> Tile:
        products = (self.tiles.apply("mul", x, n) if n > 1 else x for x, n in terms)
        return functools.reduce(self._add, products)

    def _add(self, x: Tile, y: Tile) -> Tile:
        return self.tiles.let("add", [x, y], x.dtype, self._ordered([*x.axes, *y.axes]))

    def _ordered(self, axes: Sequence[Axis]) -> list[Axis]:
        return sorted(dict.fromkeys(axes), key=lambda axis: axis is self._across)

    def reshape(self, x: Tile, axes: Sequence[Axis]) -> Tile:
        return x if x.axes == tuple(axes) else self.tiles.let("reshape", [x], x.dtype, axes)

    def _flat(self, x: Tile) -> Tile:
        return self.reshape(x, [self._axis(x.size)]) if len(x.axes) > 1 else x

    # Positions

    def axes(self, axes: Sequence[Axis], form: Form) -> tuple[Axis, ...]:
        """The axes that a tile has in this form."""
        pairs = zip(axes, form, strict=True)
        terms = [self._terms(axis.block // split.sharers) for axis, split in pairs if split]
        return (*terms, self._across) if axes else ()

    def _per_warp(self, lanes: int) -> int:
        """How many elements of a vector one warp holds. Neighbours are that many threads apart."""
        return self.threads.warp_size // self.threads.neighbours(lanes)

    def _neighbour(self, lanes: int, count: int) -> Tile:
        """Each thread's number within its group of `count` neighbours."""
        return self._rem(self._quot(self._thread, self._per_warp(lanes)), count)

    def positions(self, lanes: int, split: Split | None) -> Tile:
        """Which lanes of an axis each thread holds."""
        if split is None:
            warp, each = self._quot(self._thread, self.threads.warp_size), self._per_warp(lanes)
            return self._rem(self._sum((warp, each), (self._rem(self._thread, each), 1)), lanes)
        return self._add(*self._term_positions(lanes, split))

    def _term_positions(self, lanes: int, split: Split) -> tuple[Tile, Tile]:
        """The positions of a thread's terms, as a constant for each register plus a start for each
        thread. The two have no bit in common."""
        term, run = self._lanes(self._terms(lanes // split.sharers), "term"), split.run
        offsets = self._sum((self._quot(term, run), run * split.sharers), (self._rem(term, run), 1))
        return offsets, self._sum((self._neighbour(split.results, split.sharers), run))

    def _holder(self, position: Tile, lanes: int) -> Tile:
        """The first thread that holds this position of a vector."""
        each, size = self._per_warp(lanes), self.threads.warp_size
        return self._sum((self._quot(position, each), size), (self._rem(position, each), 1))

    def writers(self, axes: Sequence[Axis], form: Form, is_atomic_add: bool) -> list[Tile]:
        """The masks of a store. Neighbours hold the same bits, and their warp merges their stores
        into one, so only an atomic add must pick one of them. A mask can cost a branch."""
        if not axes:
            return []
        lanes, split = axes[form.index(None)].block, split_of(form)
        sharers, neighbours = split.sharers if split else 1, self.threads.neighbours(lanes)
        masks = []
        if is_atomic_add and sharers < neighbours:
            masks.append(self.tiles.apply("lt", self._neighbour(lanes, neighbours), sharers))
        if lanes * neighbours < self.threads.count:
            masks.append(self.tiles.apply("lt", self._thread, lanes * neighbours))
        return masks

    # Memory

    def _flat_address(self, address: Address, axes: Sequence[Axis], flat: Axis) -> Address:
        def flatten(x: Tile) -> Tile:
            return self.reshape(self.tiles.expand(x, axes), [flat]) if x.axes else x

        terms = tuple((flatten(x), stride) for x, stride in address.terms)
        return address._replace(terms=terms, masks=tuple(map(flatten, address.masks)))

    def load(self, address: Address, axes: Sequence[Axis]) -> Tile:
        if len(axes) > 1:
            flat = self._axis(math.prod(axis.block for axis in axes))
            address = self._flat_address(address, axes, flat)
        return self.reshape(self.tiles.load(address, self.tiles.scope, version=object()), axes)

    def load_from_pair(self, address: Address) -> Tile:
        """Load a vector of a half type by way of each element's pair, as Triton loads ahead only
        what has 4 bytes a thread. See `Forms.reads_whole_pairs` for the addresses that can."""
        tiles, side = self.tiles, self._lanes(self._axis(2), "side")
        (position,) = (x for x, _ in address.terms if x.axes)
        scalars = (term for term in address.terms if not term[0].axes)
        terms = (*scalars, (self._quot(position, 2), 2), (side, 1))
        pair = tiles.load(address._replace(terms=terms), tiles.scope, version=object())
        wide = tiles.cast(pair, compute_dtype(pair.dtype))
        even, odd = (tiles.cast(self._pick(wide, side, i), pair.dtype) for i in range(2))
        return tiles.select(tiles.apply("eq", self._rem(position, 2), 0), even, odd)

    def _pick(self, x: Tile, lanes: Tile, number: int) -> Tile:
        """One lane of an axis that is in registers. Within a thread, this costs no instruction."""
        only = self.tiles.select(self.tiles.apply("eq", lanes, number), x, _neutral("sum", x.dtype))
        return self.tiles.reduce("sum", only, lanes.axes[0])

    def store(self, address: Address, x: Tile, axes: Sequence[Axis], is_atomic_add: bool) -> None:
        if len(axes) > 1:
            x = self._flat(self.tiles.expand(x, axes))
            address = self._flat_address(address, axes, x.axes[0])
        self.tiles.store(address, x, is_atomic_add=is_atomic_add)

    # Across threads

    def reduce_terms(self, kind: str, x: Tile, axis: Axis, split: Split) -> Tile:
        """Each thread reduces its own terms, and shuffles then give all sharers the total."""
        tiles, terms = self.tiles, x.axes[0]
        if (used := split.used_terms(axis)) < terms.block:  # the rest then cost nothing at all
            is_used = tiles.apply("lt", self._lanes(terms, "term"), used)
            x = tiles.select(is_used, x, _neutral(kind, x.dtype))
        total = tiles.reduce(kind, x, terms)
        return self._reduce_in_warp(kind, total, split.sharers, self._per_warp(split.results))

    def reduce_across(self, kind: str, x: Tile, lanes: int) -> Tile:
        """A vector's total, as a scalar. Each warp reduces its part, and then all the parts."""
        each = self._per_warp(lanes)
        parts = self._reduce_in_warp(kind, x, each, 1)
        warp = self._lanes(self._axis(lanes // each), "warp")
        parts = self._take(parts, self._sum((warp, self.threads.warp_size)))
        return self.tiles.reduce(kind, parts, parts.axes[0])

    def _reduce_in_warp(self, kind: str, x: Tile, count: int, apart: int) -> Tile:
        """Give each thread the total of its group, of `count` threads that are so far `apart`."""
        if count == 1:
            return x
        groups = [*map(self._axis, (self.threads.count // count // apart, count, apart))]
        total = self.tiles.reduce(kind, self.reshape(x, groups), groups[1])
        return self.reshape(self.tiles.expand(total, groups), [self._across])

    def exchange(self, vectors: Sequence[Tile], lanes: int, split: Split) -> list[Tile]:
        """Give each thread its terms of these vectors, by one gather through shared memory."""
        tiles, original = self.tiles, vectors[0].dtype
        is_float = original.is_floating_point
        dtype = compute_dtype(original) if is_float or original.itemsize > 2 else torch.int32
        source = self._side_by_side([tiles.cast(x, dtype) for x in vectors], lanes)
        # The start is added last, so that a thread needs one address, and reads runs as vectors.
        offsets, start = (self._holder(x, lanes) for x in self._term_positions(lanes, split))
        if len(vectors) == 1:
            return [tiles.cast(self._take(source, self._add(offsets, start)), original)]
        which = self._lanes(self._axis(power_of_two(len(vectors))), "which")
        neighbours = self.threads.neighbours(lanes)
        row, neighbour = self._quot(which, neighbours), self._rem(which, neighbours)
        first = self._sum((row, self.threads.count), (neighbour, self._per_warp(lanes)))
        taken = self._take(source, self._add(self._add(first, offsets), start))
        return [tiles.cast(self._pick(taken, which, i), original) for i in range(len(vectors))]

    def _take(self, source: Tile, where: Tile) -> Tile:
        flat = self._flat(where)
        taken = self.tiles.let("take", [source, flat], source.dtype, flat.axes, positions=(0,))
        return self.reshape(taken, where.axes)

    def _side_by_side(self, vectors: Sequence[Tile], lanes: int) -> Tile:
        """A flat tile of all the vectors. Each neighbour supplies another of them, and if there
        are more vectors than neighbours, the tile has several rows of threads."""
        tiles, neighbours = self.tiles, self.threads.neighbours(lanes)
        packed, slot = vectors[0], self._neighbour(lanes, neighbours)
        if len(vectors) > neighbours:
            row = self._lanes(self._axis(power_of_two(cdiv(len(vectors), neighbours))), "row")
            slot = self._sum((row, neighbours), (slot, 1))
        for i, x in enumerate(vectors[1:], 1):
            packed = tiles.select(tiles.apply("eq", slot, i), x, packed)
        return self._flat(packed)


def _neutral(kind: str, dtype: torch.dtype) -> Scalar:
    """A term that the compiler can drop. Adding 0.0 would change the sign of a zero."""
    return -0.0 if kind == "sum" and dtype.is_floating_point else identity(kind, dtype)
