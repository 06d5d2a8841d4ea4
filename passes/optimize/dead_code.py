"""Dead code elimination, down to single carries, tapes and branch results."""

from __future__ import annotations

from collections.abc import Sequence

from tritongrad.ir import Function, Loop, Op, Region, Value, flow


def eliminate_dead_code(function: Function) -> Function:
    live = flow.live(function.ops, function.results)
    return Function(function.params, _prune(function.ops, live), function.results, function.name)


def _prune(ops: Sequence[Op], live: set[Value | Op]) -> list[Op]:
    return [_prune_inside(op, live) if op.regions else op for op in ops if op in live]


def _prune_inside(op: Op, live: set[Value | Op]) -> Op:
    if isinstance(op, Loop):
        return op.replace(
            carries=[carry for carry in op.carries if carry.current in live],
            xs=[x for x in op.xs if x.item in live],
            ys=[y for y in op.ys if y.whole in live],
            ops=_prune(op.body.ops, live),
        )

    def kept(values: Sequence[Value]) -> Sequence[Value]:
        if op.name not in ("cond", "recompute"):
            return values
        return [value for value, result in zip(values, op.results, strict=True) if result in live]

    regions = [Region(r.params, _prune(r.ops, live), kept(r.results)) for r in op.regions]
    return Op(op.name, op.operands, kept(op.results), op.attrs, regions, op.location)
