"""The base class of every pass that rebuilds a function op by op.

A `Rewriter` walks the old function, appends new ops to the block being built, and keeps a mapping
from each old value to its new one. docs/extending.md has an example.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

from tritongrad.ir import build, dims
from tritongrad.ir.dims import Dim, Size
from tritongrad.ir.nodes import Carry, Function, Loop, Op, Region, Sequenced, Value
from tritongrad.ir.types import TensorType

AnyOp = TypeVar("AnyOp", bound=Op)


class Rewriter:
    """Copies ops into the block being built. Subclasses override `visit` to change some."""

    def __init__(self, mapping: Mapping[Value, Value] | None = None) -> None:
        self.mapping = dict(mapping or {})

    def __getitem__(self, old: Value) -> Value:
        """The new value for `old`. A value that was never mapped is returned as it is."""
        return self.mapping.get(old, old)

    def values(self, olds: Iterable[Value]) -> list[Value]:
        return [self.mapping.get(old, old) for old in olds]

    def bind(self, olds: Iterable[Value], news: Iterable[Value]) -> None:
        """Map each old value to a new one, which takes over its name if it has none."""
        for old, new in zip(olds, news, strict=True):
            self.mapping[old] = new
            if old.name and not new.name and new.constant is None:
                new.name = old.name

    def dim(self, dim: Dim) -> Dim:
        return dims.substitute(dim, lambda value: build.as_dim(self[value]))

    def type(self, type: TensorType) -> TensorType:
        return type.with_shape(map(self.dim, type.shape)) if type.symbols else type

    def attrs(self, op: Op) -> dict[str, Any]:
        return {k: self.dim(v) if isinstance(v, Size) else v for k, v in op.attrs.items()}

    def run(self, ops: Iterable[Op]) -> None:
        for op in ops:
            with build.at(op.location):
                self.bind(op.results, self.visit(op))

    def visit(self, op: Op) -> Sequence[Value]:
        """Build whatever replaces `op`, and return the new values for its results."""
        return self.copy(op)

    def copy(self, op: Op) -> Sequence[Value]:
        """Append a copy of `op` on the new operands. The ops in its regions are visited."""
        if isinstance(op, Loop):
            loop = self.open_loop(op)
            loop.tag = op.tag
            with build.block(loop.ops):
                self.run(op.body.ops)
            return self.close_loop(op, loop)
        regions = [self.region(region) for region in op.regions]
        types = [self.type(result.type) for result in op.results]
        operands = self.values(op.operands)
        return build.emit(op.name, operands, types, self.attrs(op), regions, op.tag)

    def draft(self, op: AnyOp) -> tuple[AnyOp, Sequence[Value]]:
        """Like `copy`, but the new op is returned and not appended.

        No function holds it yet, so the caller may take it apart with `replace` or `release`.
        """
        with build.block() as ops:
            results = self.copy(op)
        return cast(AnyOp, ops[0]), results

    def copy_loop_parts(
        self, old: Loop, carries: Sequence[Carry], xs: Sequence[Sequenced], ys: Sequence[Sequenced]
    ) -> None:
        """Append a copy of `old` that has only these parts of it, and map their results."""
        loop = build.LoopBuilder(None if old.count else self.dim(old.trips), old.reverse)
        loop.tag = old.tag
        self.bind([old.index], [loop.index])
        self.bind([c.current for c in carries], [loop.carry(self[c.init]) for c in carries])
        self.bind([x.item for x in xs], [loop.scan(self[x.whole]) for x in xs])
        with build.block(loop.ops):
            self.run(old.body.ops)
        finals = [loop.advance(self[carry.current], self[carry.next]) for carry in carries]
        stacks = [loop.stack(self[y.item]) for y in ys]
        loop.finish()
        self.bind([*(c.final for c in carries), *(y.whole for y in ys)], [*finals, *stacks])
        if old.count:
            self.bind([old.count], [loop.count])

    def open_loop(self, old: Loop, length: Dim | None = None) -> build.LoopBuilder:
        """Start a copy of `old`, and map its parameters. A `length` makes a while a scan."""
        loop = build.LoopBuilder(length if old.count else self.dim(old.trips), old.reverse)
        carries = [loop.carry(self[carry.init]) for carry in old.carries]
        self.bind(old.body.params, [loop.index, *carries, *(loop.scan(self[x]) for x, _ in old.xs)])
        return loop

    def close_loop(self, old: Loop, loop: build.LoopBuilder) -> list[Value]:
        """Finish what `open_loop` started. Returns the new values for `old`'s results."""
        finals = [loop.advance(self[carry.current], self[carry.next]) for carry in old.carries]
        stacks = [loop.stack(self[y.item]) for y in old.ys]
        loop.finish()
        return [loop.count, *finals, *stacks] if old.count else [*finals, *stacks]

    def parameters(self, olds: Iterable[Value]) -> list[Value]:
        params = []
        for old in olds:  # one by one: a parameter's type may mention an earlier parameter
            params.append(Value(self.type(old.type), old.name, old.example))
            self.mapping[old] = params[-1]
        return params

    def region(self, old: Region) -> Region:
        params = self.parameters(old.params)
        with build.block() as ops:
            self.run(old.ops)
        return Region(params, ops, self.values(old.results))

    def inline(self, old: Region, arguments: Iterable[Value] = ()) -> list[Value]:
        """Visit a region's ops into the block being built, and return its results."""
        self.bind(old.params, arguments)
        self.run(old.ops)
        return self.values(old.results)

    def function(self, old: Function) -> Function:
        new = self.region(old)
        return Function(new.params, new.ops, new.results, old.name)


def with_examples(function: Function, examples: Mapping[int, int]) -> Function:
    """A copy in which the size parameters at the keys of `examples` have those example values."""
    copy = Rewriter().function(function)
    for position, example in examples.items():
        copy.params[position].example = example
    return copy
