"""Dead code elimination. It also removes single carries, `xs`, `ys` and results of a branch.

Before:

    func @f(%h0: f32, %xs: f32[9]) {
      %last, %total, %hs = scan %t in 9 carries(%h = %h0, %sum = %h0) xs(%x = %xs) {
        %h1 = mul %h, %x : f32
        %sum1 = add %sum, %h1 : f32      // only the next iteration's %sum reads it
        yield carries(%h1, %sum1) ys(%h1)
      } : f32, f32, f32[9]
      return %last
    }

After `dead_code`:

    func @f(%h0: f32, %xs: f32[9]) {
      %last = scan %t in 9 carries(%h = %h0) xs(%x = %xs) {
        %h1 = mul %h, %x : f32
        yield carries(%h1)
      } : f32
      return %last
    }

An op with no results, such as a `check`, is never dead.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tritongrad.ir import Dim, Function, Loop, Op, Region, Size, Value, build, dims
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import Trait, has_trait
from tritongrad.ir.rewrite import Rewriter


def eliminate_dead_code(function: Function) -> Function:
    """The new function has the same parameters, and shares the ops that need no change.

    Its results may be new values, so callers must not go on with the old ones.
    """
    pruner = _Pruner(dataflow.live(function.ops, function.results))
    with build.block() as ops:
        pruner.run(function.ops)
    return Function(function.params, ops, pruner.values(function.results), function.name)


class _Pruner(Rewriter):
    def __init__(self, live: set[Value | Op]) -> None:
        super().__init__()
        self.live = live

    def run(self, ops: Iterable[Op]) -> None:
        for op in (op for op in ops if op in self.live):
            reads_new_values = self.mapping and not self.mapping.keys().isdisjoint(op.reads)
            if reads_new_values or (op.regions and any(map(self.has_dead_part, walk([op])))):
                super().run([op])
            else:
                build.insert(op)

    def dim(self, dim: Dim) -> Dim:
        """Unlike a full copy, it keeps sizes as they are written: the shared ops do too."""
        return dims.substitute(dim, lambda value: Size.of(self[value]))

    def has_dead_part(self, op: Op) -> bool:
        parts: list[Value | Op] = [op]
        if isinstance(op, Loop):
            parts += (*op.body.params[1:], *(y.whole for y in op.ys))
        elif has_trait(op, Trait.YIELDS):
            parts += op.results
        return not self.live.issuperset(parts)

    def visit(self, op: Op) -> Sequence[Value]:
        """A dead result is returned as it is: nothing will ask for it."""
        if isinstance(op, Loop):
            carries = [carry for carry in op.carries if carry.current in self.live]
            xs = [x for x in op.xs if x.item in self.live]
            self.copy_loop_parts(op, carries, xs, [y for y in op.ys if y.whole in self.live])
            return self.values(op.results)
        if not has_trait(op, Trait.YIELDS):
            return self.copy(op)
        kept = [i for i, result in enumerate(op.results) if result in self.live]
        regions = [self.region(Region((), x.ops, [x.results[i] for i in kept])) for x in op.regions]
        types = [self.type(op.results[i].type) for i in kept]
        results = build.emit(op.name, self.values(op.operands), types, op.attrs, regions, op.tag)
        self.bind([op.results[i] for i in kept], results)
        return self.values(op.results)
