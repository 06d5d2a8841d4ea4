"""Covers an axis of a tensor: with one tile if that fits, and else with a loop over blocks.

100 elements       becomes      at = arange(128), masked by at < 100

9,000 elements     becomes      for block in 9:
                                  at = block * 1024 + arange(1024), masked by at < 9000
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tritongrad.ir import dims, kernel
from tritongrad.ir.kernel import Axis, Tile
from tritongrad.passes.lower.kernels.builder import TileBuilder
from tritongrad.passes.lower.kernels.indexing import Coordinate, IndexBuilder, axes_of
from tritongrad.passes.lower.machine.model import Machine, power_of_two


class TilePositions(NamedTuple):
    """The positions that one tile holds, along one axis of a tensor."""

    axis: Axis | None  # None for a single position
    coordinate: Coordinate


@dataclass
class Span:
    """One pass over an axis. The body of `AxisTiler.span` is built once, for these positions."""

    axis: Axis | None
    coordinate: Coordinate
    kind: str | None = None
    total: Tile | None = None  # once the pass is over: the terms of all blocks, combined

    def accumulate(self, kind: str, term: Tile) -> None:
        """Combine the `term` of every block, lane by lane, as a reduction of this `kind` does."""
        self.kind, self.total = kind, term


class AxisTiler:
    def __init__(
        self, tiles: TileBuilder, indices: IndexBuilder, machine: Machine, tile_limit: int
    ) -> None:
        """A span becomes a loop where one tile would have more than `tile_limit` lanes."""
        self._tiles, self._indices = tiles, indices
        self._machine, self._tile_limit = machine, tile_limit
        self._whole_axes: dict[Coordinate, Axis] = {}
        self._pool: dict[
            tuple[Coordinate, int], TilePositions
        ] = {}  # by extent, and a serial number
        self._limited: set[Tile] = set()

    def assume_at_most(self, size: Tile, most: int) -> None:
        """Note an upper bound that the host guarantees for a symbolic size."""
        self._indices.assume_below(size, Coordinate(offset=most + 1))
        self._limited.add(size)

    def upper_bound(self, extent: Coordinate) -> int | None:
        """The most that an extent can be, if it is constant or the host bounds it."""
        is_known = self._limited.issuperset(tile for tile, _ in extent.terms)
        return int(self._indices.bounds(extent)[1]) if is_known else None

    def whole_axis(self, extent: Coordinate, taken: Sequence[Axis]) -> TilePositions:
        """All of [0, extent) in one tile, along an axis that is not among those `taken`.

        An earlier axis is given again where possible, so that the tiles computed on it are reused.
        """
        if extent == Coordinate(offset=1):
            return TilePositions(None, Coordinate())
        number = 0
        while (extent, number) in self._pool and self._pool[extent, number].axis in taken:
            number += 1
        if (extent, number) not in self._pool:
            with self._tiles.emitting(hoist_limit=self._tiles.root):
                self._pool[extent, number] = self._new_whole_axis(extent)
        return self._pool[extent, number]

    def _new_whole_axis(self, extent: Coordinate) -> TilePositions:
        tiles, indices = self._tiles, self._indices
        axis = self._axis(self._machine.padded(self.upper_bound(extent) or 0), extent)
        lanes, masks = indices.assume_below(indices.lanes(axis), extent), []
        if extent.terms:
            masks = [indices.compare("lt", Coordinate.of(lanes), extent, "valid")]
        elif extent.offset < axis.block:
            masks = [tiles.apply("lt", lanes, extent.offset, name=f"below{extent.offset}")]
        self._whole_axes[Coordinate.of(lanes)] = axis
        return TilePositions(axis, Coordinate.of(lanes).masked(masks))

    def _axis(self, block: int, extent: Coordinate) -> Axis:
        return self._tiles.axis(block, None if extent.terms else extent.offset)

    def axis_counted_by(self, coordinate: Coordinate) -> Axis | None:
        """The result of `whole_axis` whose lanes `coordinate` counts from 0, if there is one."""
        return self._whole_axes.get(coordinate.unmasked)

    def block_of(
        self, number: Coordinate, block: int, extent: Coordinate, name: str
    ) -> TilePositions:
        """The positions in the block with this `number`, of an axis that is cut into blocks."""
        indices = self._indices
        axis = self._axis(block, extent) if block > 1 else None
        position = number * block + (Coordinate.of(indices.lanes(axis)) if axis else 0)
        is_exact = not axis or (not extent.terms and extent.offset % block == 0)
        return TilePositions(axis, self.positions_in(extent, position, is_exact, name))

    def positions_in(
        self, extent: Coordinate, position: Coordinate, is_exact: bool, name: str = "at"
    ) -> Coordinate:
        """`position` as one tile. Unless it `is_exact`, it is masked where it is past `extent`."""
        indices = self._indices
        tile = indices.tile(position, None if indices.fits_int32(extent) else torch.int64)
        tile.variable.name = tile.variable.name or name
        coordinate = Coordinate.of(tile)
        masks = [] if is_exact else [indices.compare("lt", coordinate, extent, f"{name}_valid")]
        indices.forget_terms(tile)
        indices.assume_below(tile, extent)
        return coordinate.masked(masks)

    @contextlib.contextmanager
    def span(
        self,
        extent: Coordinate,
        index: Sequence[Coordinate],
        other_lanes: int,
        max_block: int | None = None,
    ) -> Iterator[Span]:
        """Pass over [0, extent), along an axis that `index` does not have.

        The tiles have `other_lanes` lanes on their other axes, which limits how many they can have
        on this one. `max_block`, if given, is the limit instead.
        """
        tiles, indices = self._tiles, self._indices
        room = max_block or max(self._tile_limit // other_lanes, 1)
        longest = self.upper_bound(extent)
        if longest is not None and self._machine.padded(longest) <= room:
            yield Span(*self.whole_axis(extent, axes_of(index)))
            return
        block = self._loop_block(extent, room)
        count = indices.count_blocks(extent, block)
        length = indices.tile(count)
        with tiles.nested_scope() as body:
            number = indices.assume_below(tiles.declare(length.dtype, (), "block", body), count)
            yield (span := Span(*self.block_of(Coordinate.of(number), block, extent, "at")))
            state = []
            if span.kind and span.total:
                state = [tiles.running_total(span.kind, span.total, body)]
                span.total = state[0].final
        loop = kernel.Repeat(state, body.statements, tiles.provenance.location, number, length)
        tiles.emit_loop(loop, body, may_hoist=bool(state))  # one with no total is there to store

    def _loop_block(self, extent: Coordinate, room: int) -> int:
        """The block of a loop over an axis. A symbolic size that is usually small gets less."""
        machine, scalars = self._machine, self._tiles.scalars
        block = min(room, machine.tuning.span_block)
        if all(tile.variable in scalars for tile, _ in extent.terms):
            size = sum(scalars[tile.variable] * factor for tile, factor in extent.terms)
            typical = power_of_two(dims.estimate(size + extent.offset))
            block = min(block, max(typical, machine.least_span_block))
        elif any(self._tiles.is_in_a_body(tile) for tile, _ in extent.terms):
            # An inner loop's tape may be short, so a block is the rows of one of its iterations.
            rows = power_of_two(max(factor for _, factor in extent.terms))
            block = min(block, max(rows, machine.tuning.min_tape_block))
        return block
