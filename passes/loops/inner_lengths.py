"""Bound the lengths of a loop's inner loops before it runs, so that it can be one kernel.

The backward pass of a loop with an inner `while` has the trip counts that forward has saved. Each
iteration runs the inner loop again with a tape, and then in reverse. A kernel cannot allocate that
tape. But the host can, once for all iterations, if it knows the longest.

Before:

    func @f(%h0: f32, %counts: i64[9]) {
      %last = scan %t in 9 carries(%h = %h0) xs(%n = %counts) {
        %tape = scan %i in %n {
          yield ys(%h)
        } : f32[%n]
        %h1 = reduce %tape <kind = "sum", axes = [0]> : f32
        yield carries(%h1)
      } : f32
      return %last
    }

After `simplify(rewrite_loops(before, bound_inner_lengths))`:

    func @f(%h0: f32, %counts: i64[9]) {
      %longest = reduce %counts <kind = "max", axes = [0]> : i64
      %bound = size <dim = %longest> : i64
      %last = scan %t in 9 carries(%h = %h0) xs(%count = %counts) {
        %n = min %count, %bound : i64
        %tape = scan %i in %n {
          yield ys(%h)
        } : f32[%n]
        %h1 = reduce %tape <kind = "sum", axes = [0]> : f32
        yield carries(%h1)
      } : f32
      return %last
    }

The `min` changes no value. It states the bound, for `at_most` to find.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence

from tritongrad.ir import Dim, Loop, Op, Size, Value, build, dims
from tritongrad.ir.nodes import defined_in, walk
from tritongrad.ir.ops import Trait, has_trait
from tritongrad.ir.rewrite import Rewriter


def bound_inner_lengths(loop: Loop) -> Sequence[Value] | None:
    """Emit `loop` with those bounds, and return its results. None if it needs none, or if some
    length is not read from a tensor that exists before the loop."""
    inside = defined_in(loop)
    inner_loops = [op for op in walk(loop.body.ops) if isinstance(op, Loop)]
    shapes = (y.whole.shape for inner in inner_loops for y in inner.ys)
    lengths = [x for shape in shapes for x in dims.symbols(*shape) if x in inside]
    rows = {x.item: x.whole for scan in (loop, *inner_loops) for x in scan.xs}
    sources = {x: _sources(x, inside, rows) for x in lengths if not x.made_by("parts")}
    if not sources or not all(sources.values()):
        return None
    largest = functools.cache(_largest)
    bounds = {x: _maximum(map(largest, tables)) for x, tables in sources.items()}
    return _Bounder({x: build.size(Size.of(most)) for x, most in bounds.items()}).copy(loop)


def at_most(dim: Dim, inside: Collection[Value]) -> Dim | None:
    """An upper bound on `dim` that mentions none of the values `inside` a loop, if one is known."""
    bounds: dict[Value, Dim] = {}
    for monomial, factor in () if isinstance(dim, int) else dim.terms:
        for length in (x for x in monomial if x in inside):
            op = length.made_by("min")
            if not op or factor < 0 or not op.operands[1].made_by("size", "constant"):
                return None
            bounds[length] = build.as_dim(op.operands[1])
    if any(x in inside for x in dims.symbols(*bounds.values())):
        return None
    return dims.substitute(dim, lambda x: bounds.get(x, Size.of(x)))


def _sources(length: Value, inside: Collection[Value], rows: Mapping[Value, Value]) -> list[Value]:
    """Outer tensors whose largest element is at least `length`, or none if that is not known."""
    found, pending = [], [length]
    while pending:
        value = pending.pop()
        if value not in inside or value.constant is not None:
            found.append(value)
        elif value in rows:
            pending.append(rows[value])
        elif not (op := value.op):
            return []
        elif op.name == "cond":
            pending += [branch.results[op.results.index(value)] for branch in op.regions]
        elif op.name in ("select", "min"):
            pending += op.operands[1:]
        elif op.name == "gather" or (has_trait(op, Trait.VIEW) and len(op.operands) == 1):
            pending.append(op.operands[0])
        else:
            return []
    return found


def _largest(counts: Value) -> Value:
    """The largest of `counts`, or 0 if there may be none."""
    if (number := counts.constant) is not None:
        return build.size(int(number))
    size = counts.type.numel
    flat = build.reshape(counts, [size])
    is_never_empty = isinstance(size, int) and size > 0
    return build.reduce("max", flat if is_never_empty else build.pad(flat, 0, 0, 1), [0])


def _maximum(values: Iterable[Value]) -> Value:
    most = functools.reduce(functools.partial(build.apply, "max"), values)
    most.name = most.name or "longest"
    return most


class _Bounder(Rewriter):
    """Puts each length's `min` just before the first op of a region that reads it."""

    def __init__(self, bounds: Mapping[Value, Value]) -> None:
        super().__init__()
        self.unbounded = dict(bounds)

    def visit(self, op: Op) -> Sequence[Value]:
        for length in [x for x in op.reads if x in self.unbounded]:
            self.bind([length], [build.apply("min", self[length], self.unbounded.pop(length))])
        return self.copy(op)
