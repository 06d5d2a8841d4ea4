"""Emits kernel IR, with common subexpressions merged and loop invariants hoisted as it goes.

    for t:                                   w = load weights(k)
      w = load weights(k)                    for t:
      a = mul h, w             becomes         a = mul h, w
      b = mul h, w                             c = add a, a
      c = add a, b

Hoisting is what keeps the weights of a recurrent cell on chip.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tritongrad.ir import Dim, Location, kernel
from tritongrad.ir.kernel import Address, Axis, Statement, Tile, Variable, joint_axes
from tritongrad.ir.kernel.ops import COMBINE, identity
from tritongrad.ir.nodes import Scalar
from tritongrad.ir.ops import Trait, names_with
from tritongrad.ir.types import compute_dtype
from tritongrad.passes.lower.kernels.cleanup import remove_dead_statements, sort_like_source

_COMPARISONS = names_with(Trait.COMPARISON)


@dataclass(eq=False)
class KernelScope:
    """The body of the kernel, or of a loop or branch in it."""

    depth: int
    statements: list[Statement] = field(default_factory=list)
    needs: set[KernelScope] = field(default_factory=set)  # the scopes that its statements read from
    is_open: bool = True


class Provenance(NamedTuple):
    """What the statements being emitted are computing."""

    location: Location | None
    source_order: int  # the place of that value in the tensor IR
    hoist_limit: KernelScope  # the innermost branch around that value, which it must not leave


class TileBuilder:
    def __init__(self) -> None:
        self.root = KernelScope(0)
        self.scalars: dict[Variable, Dim] = {}  # the kernel's integer parameters
        self._open = [self.root]
        self._provenance = Provenance(None, 0, self.root)
        self._homes: dict[Variable, KernelScope] = {}  # the scope that defines each variable
        self._emitted: dict[Hashable, tuple[Variable, list[int]]] = {}
        self._from_narrow_loads: set[Variable] = set()
        self._source_orders: dict[int, int] = {}  # by the id of a statement
        self._axis_orders = itertools.count()

    # Where statements go

    @property
    def scope(self) -> KernelScope:
        """The innermost open scope."""
        return self._open[-1]

    @property
    def provenance(self) -> Provenance:
        return self._provenance

    @contextlib.contextmanager
    def emitting(
        self,
        location: Location | None = None,
        source_order: int | None = None,
        hoist_limit: KernelScope | None = None,
    ) -> Iterator[None]:
        """Change the given parts of the provenance, for the statements that are emitted inside."""
        outer = self._provenance
        self._provenance = Provenance(
            location or outer.location,
            outer.source_order if source_order is None else source_order,
            hoist_limit or outer.hoist_limit,
        )
        yield
        self._provenance = outer

    @contextlib.contextmanager
    def nested_scope(self) -> Iterator[KernelScope]:
        self._open.append(scope := KernelScope(len(self._open)))
        yield scope
        self._open.pop().is_open = False

    def is_visible(self, tile: Tile) -> bool:
        return self._homes[tile.variable].is_open

    def is_in_a_body(self, tile: Tile) -> bool:
        """Whether a loop or a branch defines `tile`."""
        return self._homes[tile.variable] is not self.root

    def emit(self, statement: Statement, *within: KernelScope) -> KernelScope:
        """Append `statement` to the outermost scope that has its operands, and is inside both the
        hoisting limit and every scope of `within`. Returns that scope."""
        return self._append(statement, self._provenance.hoist_limit, *within)

    def _append(self, statement: Statement, *within: KernelScope) -> KernelScope:
        assert id(statement) not in self._source_orders, "a statement is emitted only once"
        homes = (self._homes[tile.variable] for tile in kernel.reads(statement))
        needs = {scope for scope in (*homes, *within) if scope.is_open}
        home = max(needs, key=lambda scope: scope.depth)
        home.statements.append(statement)
        home.needs |= needs
        self._source_orders[id(statement)] = self._provenance.source_order
        return home

    def emit_loop(self, loop: kernel.Repeat, body: KernelScope, *, may_hoist: bool = False) -> None:
        """Emit a loop whose statements were built in `body`, and define its final state."""
        home = self.emit(loop, *body.needs, self.root if may_hoist else self.scope)
        for carried in loop.state:
            self._homes[carried.final.variable] = home

    def _emit_once(
        self,
        what: Hashable,
        operands: Sequence[Tile],
        statement: kernel.Let | kernel.Load,
        *within: KernelScope,
    ) -> Tile:
        """The result of `statement`, or of an earlier one that differs only in its axes' names."""
        result = statement.result
        axes = list(dict.fromkeys(a for tile in (*operands, result) for a in tile.axes))
        pattern = tuple((tile.variable, *map(axes.index, tile.axes)) for tile in operands)
        kept = frozenset((axes.index(axis), axis.block) for axis in result.axes)
        key = what, result.dtype, pattern, kept
        if key not in self._emitted or not self._homes[self._emitted[key][0]].is_open:
            self._homes[result.variable] = self._append(statement, *within)
            self._emitted[key] = result.variable, [axes.index(axis) for axis in result.axes]
            if isinstance(statement, kernel.Load):
                is_narrow = result.dtype.itemsize < 8
            else:
                is_narrow = statement.op != "dot" and self.has_narrow_load(operands)
            if is_narrow:
                self._from_narrow_loads.add(result.variable)
        variable, positions = self._emitted[key]
        return Tile(variable, tuple(axes[position] for position in positions))

    def has_narrow_load(self, tiles: Iterable[Tile]) -> bool:
        """Whether any of `tiles` depends on a load of under 64 bits, other than through a dot."""
        return any(x.variable in self._from_narrow_loads for x in tiles)

    def finish(self) -> list[Statement]:
        return sort_like_source(remove_dead_statements(self.root.statements), self._source_orders)

    # Axes and variables

    def axis(self, block: int, extent: int | None) -> Axis:
        return Axis(block, next(self._axis_orders), extent)

    def declare(
        self, dtype: torch.dtype, axes: Sequence[Axis], name: str, home: KernelScope
    ) -> Tile:
        """A variable that a loop or a branch will define."""
        variable = Variable(dtype, name)
        self._homes[variable] = home
        return Tile(variable, tuple(axes))

    def argument(self, dim: Dim, name: str) -> Tile:
        """An integer that the host passes in."""
        variable = next((v for v, known in self.scalars.items() if known == dim), None)
        if variable is None:
            variable = self.declare(torch.int64, (), name, self.root).variable
            self.scalars[variable] = dim
        return Tile(variable)

    # Statements

    def let(
        self,
        op: str,
        operands: Sequence[Tile],
        dtype: torch.dtype,
        axes: Sequence[Axis] | None = None,
        name: str = "",
        **attrs: Any,
    ) -> Tile:
        result = Tile(Variable(dtype, name), joint_axes(operands) if axes is None else tuple(axes))
        statement = kernel.Let(result, op, operands, attrs, self._provenance.location)
        limit = self._provenance.hoist_limit if operands else self.root
        return self._emit_once((op, repr(attrs)), operands, statement, limit)

    def load(self, address: Address, *within: KernelScope, version: Hashable = None) -> Tile:
        """Loads with different `version`s are never merged: memory has changed between them."""
        result = Tile(Variable(address.buffer.dtype), address.axes)
        load = kernel.Load(result, address, self._provenance.location)
        what = version, address.buffer, address.offset, tuple(stride for _, stride in address.terms)
        return self._emit_once(what, address.tiles, load, self._provenance.hoist_limit, *within)

    def store(self, address: Address, value: Tile, *, is_atomic_add: bool = False) -> None:
        self.emit(
            kernel.Store(address, value, is_atomic_add, self._provenance.location), self.scope
        )

    def barrier(self) -> None:
        """A memory barrier, unless the last statement is one already."""
        statements = self.scope.statements
        if not statements or not isinstance(statements[-1], kernel.Barrier):
            self.emit(kernel.Barrier(), self.scope)

    def constant(self, value: Scalar, dtype: torch.dtype) -> Tile:
        return self.cast(self.let("constant", [], compute_dtype(dtype), value=value), dtype)

    def cast(self, x: Tile, dtype: torch.dtype) -> Tile:
        if x.dtype == dtype:
            return x
        if torch.float32 not in (x.dtype, dtype) and (_is_half(x.dtype) or _is_half(dtype)):
            return self.cast(self.cast(x, torch.float32), dtype)
        if x.dtype.is_floating_point and dtype in (torch.uint8, torch.int8, torch.int16):
            # A value out of range wraps, as in torch. A GPU's direct conversion would saturate.
            wide = torch.int64 if dtype == torch.uint8 else torch.int32
            return self.cast(self.cast(x, wide), dtype)
        if dtype == torch.bool:
            return self.apply("ne", x, 0)
        return self.let("cast", [x], dtype, x.axes)

    def apply(self, op: str, *operands: Tile | Scalar, name: str = "") -> Tile:
        """Elementwise arithmetic. Half types compute in float32 and are rounded, as in torch."""
        dtype = next(x.dtype for x in operands if isinstance(x, Tile))
        wide = compute_dtype(dtype)
        tiles = [
            self.cast(x, wide) if isinstance(x, Tile) else self.constant(x, wide) for x in operands
        ]
        if op in _COMPARISONS:
            return self.let(op, tiles, torch.bool, name=name)
        return self.cast(self.let(op, tiles, wide, name=name), dtype)

    def select(self, condition: Tile, if_true: Tile, if_false: Tile | Scalar) -> Tile:
        other = if_false if isinstance(if_false, Tile) else self.constant(if_false, if_true.dtype)
        return self.let("select", [condition, if_true, other], if_true.dtype)

    def masked(self, masks: Iterable[Tile], x: Tile, otherwise: Scalar) -> Tile:
        """`x` in the lanes where every mask is true, and `otherwise` in the rest."""
        for mask in masks:
            x = self.select(mask, x, otherwise)
        return x

    def expand(self, x: Tile, axes: Sequence[Axis]) -> Tile:
        """`x` with exactly these axes, in this order."""
        if x.axes == tuple(axes):
            return x
        order = tuple(axes.index(axis) for axis in x.axes)
        return self.let("expand", [x], x.dtype, axes, order=order)

    def reduce(self, kind: str, x: Tile, axis: Axis) -> Tile:
        if axis not in x.axes:
            x = self.expand(x, (*x.axes, axis))
        kept = [other for other in x.axes if other is not axis]
        return self.let("reduce", [x], x.dtype, kept, kind=kind, position=x.axes.index(axis))

    def running_total(self, kind: str, term: Tile, body: KernelScope) -> kernel.State:
        """The state of a loop that combines the `term` of every iteration, lane by lane."""
        init = self.expand(self.constant(identity(kind, term.dtype), term.dtype), term.axes)
        current, final = (self.declare(term.dtype, term.axes, kind, body) for _ in range(2))
        following = self.expand(self.apply(COMBINE[kind], current, term), term.axes)
        return kernel.State(init, current, following, final)


def _is_half(dtype: torch.dtype) -> bool:
    return compute_dtype(dtype) != dtype
