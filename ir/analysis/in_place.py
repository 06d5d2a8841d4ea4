"""Finds the carries that can be updated in place.

    scan %t in %n carries(%table = %init) {
      %old = gather %table, %i
      %updated = scatter %table, %row, %t <mode = "set">      writes to %table's own memory
      yield carries(%updated)
    }

A carry is an *in-place buffer* if the loop only gathers from it and scatters to it, and never reads
a version of it that a scatter has replaced. All its versions can then share one allocation, and an
iteration costs only the rows that it touches. Any other carry is copied when it is scattered to.
"""

from __future__ import annotations

from collections.abc import Iterable

from tritongrad.ir.nodes import Carry, Loop, Op, Region, Value, walk
from tritongrad.ir.ops import Trait, has_trait


def find_in_place_buffers(ops: Iterable[Op]) -> dict[Value, Carry]:
    """Maps each version of an in-place buffer to its carry in the outermost loop that has it."""
    buffers: dict[Value, Carry] = {}
    for loop in walk(ops):
        for carry in loop.carries if isinstance(loop, Loop) else ():
            versions = [carry.current]
            if carry.current in buffers or not _is_carried_in_place(
                loop.regions[0], carry, versions
            ):
                continue
            if any(version.made_by("scatter") for version in versions):
                buffers.update(dict.fromkeys(versions, carry))
    return buffers


def _is_carried_in_place(body: Region, carry: Carry, versions: list[Value]) -> bool:
    return _follow(body, carry.current, versions) is carry.next


def _follow(region: Region, version: Value, versions: list[Value]) -> Value | None:
    """The buffer's last version in `region`, or None if the buffer would have to be copied.

    Each new version is added to `versions`.
    """
    replaced: set[Value] = set()
    for op in region.ops:
        if not replaced.isdisjoint(op.reads):
            return None
        after = _through(op, version, versions) if version in op.reads else version
        if after is None:
            return None
        if after is not version:
            replaced.add(version)
            versions.append(version := after)
    is_clean = replaced.isdisjoint(region.results) and region.results.count(version) <= 1
    return version if is_clean else None


def _through(op: Op, version: Value, versions: list[Value]) -> Value | None:
    """The buffer's version after `op`, which reads it. None if `op` would need a copy."""
    if op.name in ("gather", "scatter"):
        if version in op.operands[1:]:
            return None
        return op.result if op.name == "scatter" else version
    if isinstance(op, Loop) and version in op.operands:
        carry = next((c for c in op.carries if c.init is version), None)
        if not carry or op.operands.count(version) > 1 or version in op.body.captures:
            return None
        versions.append(carry.current)
        return carry.final if _is_carried_in_place(op.body, carry, versions) else None
    if not has_trait(op, Trait.CONTROL_FLOW):
        return None
    ends = [(region, _follow(region, version, versions)) for region in op.regions]
    if all(end is version and version not in region.results for region, end in ends):
        return version  # the regions only read it
    # Every branch must return the buffer, at the same position.
    if op.name != "cond" or any(end not in region.results for region, end in ends):
        return None
    positions = {region.results.index(end) for region, end in ends}
    return op.results[positions.pop()] if len(positions) == 1 else None
