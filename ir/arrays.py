"""Finds the carries that can be updated in place.

A carry is an array if its body only gathers from it and scatters to it, and never looks at a
version that a scatter has replaced. All its versions can then be one buffer, and a trip costs the
rows it touches. Any other carry keeps its value semantics, at the price of a copy.
"""

from __future__ import annotations

from collections.abc import Iterable

from tritongrad.ir.nodes import Carry, Loop, Op, Region, Value, walk


def find_arrays(ops: Iterable[Op]) -> dict[Value, Carry]:
    """Maps each version of an array to the carry of the outermost loop that has it."""
    arrays: dict[Value, Carry] = {}
    for loop in walk(ops):
        for carry in loop.carries if isinstance(loop, Loop) else ():
            versions = [carry.current]
            if carry.current in arrays or not _carries(loop.regions[0], carry, versions):
                continue
            if any(version.made_by("scatter") for version in versions):
                arrays.update(dict.fromkeys(versions, carry))
    return arrays


def _carries(body: Region, carry: Carry, versions: list[Value]) -> bool:
    return _follow(body, carry.current, versions) is carry.next


def _follow(region: Region, version: Value, versions: list[Value]) -> Value | None:
    """The array's last version in `region`, or None if it needs a copy."""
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
    if op.name in ("gather", "scatter"):
        if version in op.operands[1:]:
            return None
        return op.result if op.name == "scatter" else version
    if isinstance(op, Loop) and version in op.operands:
        carry = next((c for c in op.carries if c.init is version), None)
        if not carry or op.operands.count(version) > 1 or version in op.body.captures:
            return None
        versions.append(carry.current)
        return carry.final if _carries(op.body, carry, versions) else None
    if op.name != "cond" and not isinstance(op, Loop):
        return None
    ends = [(region, _follow(region, version, versions)) for region in op.regions]
    if all(end is version and version not in region.results for region, end in ends):
        return version
    positions = {region.results.index(end) if end in region.results else -1 for region, end in ends}
    return (
        op.results[min(positions)]
        if op.name == "cond" and positions == {abs(min(positions))}
        else None
    )
