"""How the axes of an op's operands map to those of its result.

An operand's axis is *linked* to a result's axis if position i of the one is read only for position
i of the other. The op can then be cut along that axis, and each piece computed by itself:

    transpose <order = [1, 0]>      {0: 1, 1: 0}
    reduce <axes = [1]>             {0: 0, 2: 1}     axis 1 is read across, so it has no link

The attributes that name axes follow from the links. So a pass that adds or merges axes changes the
links, and gets the new attributes from them, with no rule of its own for each op.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from tritongrad.ir.dims import Shape
from tritongrad.ir.nodes import Op, Value

Links: TypeAlias = dict[int, int]  # from an operand's axes to the result's


@dataclass(frozen=True)
class AxisMap:
    # (op, the position of an operand) -> that operand's links
    links: Callable[[Op, int], Links]
    # (the first operand's links, its rank) -> the attributes that name axes.
    # None for an op such as `gather`, whose axes have roles that no attribute can change.
    attributes: Callable[[Links, int], dict[str, Any]] | None = None

    def batched(self, op: Op) -> dict[str, Any] | None:
        """See `ops.batched_attributes`."""
        if self.attributes is None:
            return None
        links = {0: 0} | {source + 1: target + 1 for source, target in self.links(op, 0).items()}
        return {**op.attrs, **self.attributes(links, op.operands[0].rank + 1)}

    def merged(self, op: Op, sizes: Shape) -> dict[str, Any] | None:
        """See `ops.merged_attributes`."""
        if self.attributes is None:
            return None
        operand, links, leading = op.operands[0], self.links(op, 0), range(len(sizes))
        # How many axes the operand and the result each lose.
        lost_before = lost_after = len(sizes) - 1
        if _starts_with(operand, sizes) and all(links.get(axis) == axis for axis in leading):
            pass  # the axes pass through together
        elif _starts_with(operand, sizes) and links.keys().isdisjoint(leading):
            lost_after = 0  # the op reduces them all
        elif any(_starts_with(x, sizes) for x in op.results) and not {*links.values()} & {*leading}:
            lost_before = 0  # the op makes them all
        else:
            return None
        merged = {max(a - lost_before, 0): max(b - lost_after, 0) for a, b in links.items()}
        return {**op.attrs, **self.attributes(merged, operand.rank - lost_before)}


def _starts_with(x: Value, sizes: Shape) -> bool:
    return x.shape[: len(sizes)] == sizes


def same_axes(op: Op, position: int) -> Links:
    return {axis: axis for axis in range(op.operands[position].rank)}


def unlinked(links: Links, rank: int) -> tuple[int, ...]:
    """The axes of an operand that the op reads across."""
    return tuple(axis for axis in range(rank) if axis not in links)


def counted_axis(index: Value) -> int | None:
    """The axis along which `index` counts 0, 1, 2, ..., if it is nothing but that count."""
    op = index.made_by("broadcast")
    source = op.operands[0] if op else index
    if not source.made_by("iota"):
        return None
    return op.attrs["axes"][0] if op else 0


# Every axis passes through in place.
SAME_AXES = AxisMap(same_axes, lambda links, rank: {})
# Every axis passes through in place, except the one that the attribute `axis` names.
ALONG_AXIS = AxisMap(
    lambda op, position: {a: a for a in same_axes(op, position) if a != op.attrs["axis"]},
    lambda links, rank: {"axis": unlinked(links, rank)[0]},
)
