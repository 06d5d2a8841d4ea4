"""Turn a scan's reads of the rows that it has just written into rotating carries.

A Python loop such as `for t in range(1, 9): out[t] = sin(out[t - 1])` keeps `out` in memory, and on
a GPU each iteration waits at a barrier for the row before. A *tap* is such a read, at a fixed
distance from the row that is being written.

Before:

    func @f(%out0: f32[9]) {
      %result = scan %t in 8 carries(%out = %out0) {
        %i = check_index %t <size = 9> : i64
        %previous = gather %out, %i : f32
        %y = sin %previous : f32
        %one = constant <value = 1> : i64
        %u = add %t, %one : i64
        %j = check_index %u <size = 9> : i64
        %out1 = scatter %out, %y, %j <mode = "set"> : f32[9]
        yield carries(%out1)
      } : f32[9]
      return %result
    }

After `carry_taps`:

    func @f(%out0: f32[9]) {
      %zero = constant <value = 0> : i64
      %first = gather %out0, %zero : f32
      %last, %ys = scan %t in 8 carries(%previous = %first) {
        %y = sin %previous : f32
        yield carries(%y) ys(%y)
      } : f32, f32[8]
      %head = slice %out0 <axis = 0, start = 0, step = 1> : f32[1]
      %result = concat %head, %ys <axis = 0> : f32[9]
      return %result
    }

A row that is yet to be written is read from the initial tensor. The loop then only writes its
buffer, which `scan_indexed` turns into `ys`. A linear recurrence can now run parallel in time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tritongrad.ir import Carry, Dim, Function, Loop, Op, Region, Value, build
from tritongrad.ir.check_errors import error_of, message_of
from tritongrad.ir.nodes import walk
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.loops.scan_indexed import Accesses, Affine, is_never_negative, scan_indexed
from tritongrad.passes.optimize.hoist import hoist_invariants
from tritongrad.passes.optimize.simplify import simplify

_MOST_TAPS = 16

Facts = tuple[Affine, ...]  # each is at least zero where an op runs


class _Read(NamedTuple):
    """A gather of one row of the buffer, or of a window of consecutive rows."""

    start: Value  # the first row's position, before a negative one is wrapped
    distances: Sequence[int]  # for each row, how many iterations before this one it is written
    latest: Value | None  # what this iteration has written so far
    is_in_range: bool


class _Buffer(NamedTuple):
    carry: Carry
    position: Affine  # of the row that an iteration writes
    writes: Sequence[Op]
    reads: dict[Op, _Read]


def has_taps(function: Function) -> bool:
    return any(_buffers(op) for op in walk(function.ops))


def carry_taps(function: Function) -> Function:
    """`function` must have been through `scan_indexed`."""
    return scan_indexed(hoist_invariants(simplify(_TapsToCarries().function(function))))


def _buffers(loop: Op) -> list[_Buffer]:
    if not isinstance(loop, Loop) or loop.count or loop.trips == 0:
        return []
    found = (_buffer(loop, carry) for carry in loop.carries if carry.next.made_by("scatter"))
    return [buffer for buffer in found if buffer]


def _buffer(loop: Loop, carry: Carry) -> _Buffer | None:
    """The accesses to a carry, if each iteration writes its own row and reads only nearby ones."""
    accesses, version, writes = Accesses(loop), carry.next, list[Op]()
    while version in loop.body.defined and (write := version.made_by("scatter")):
        writes.insert(0, write)
        version = write.operands[0]
    position, *others = {accesses.position(carry.current, x.operands[2:]) for x in writes} or [None]
    if version is not carry.current or others or not position or abs(position.step) != 1:
        return None
    if any(write.attrs["mode"] != "set" for write in writes):
        return None
    latest = {carry.current: None} | {write.result: write.operands[1] for write in writes}
    regions = (region for op in walk([loop]) for region in op.regions)
    if [x for region in regions for x in region.results if x in latest] != [carry.next]:
        return None
    reads = {}
    for op, facts in _with_facts(loop.body, accesses, ()):
        if not latest.keys().isdisjoint(op.operands[1:]):
            return None
        if op.operands and op.operands[0] in latest and op not in writes:
            if not (read := _read(op, accesses, position, facts)):
                return None
            reads[op] = read._replace(latest=latest[op.operands[0]])
    return _Buffer(carry, position, writes, reads) if reads or writes[1:] else None


def _with_facts(region: Region, accesses: Accesses, facts: Facts) -> Iterator[tuple[Op, Facts]]:
    """Each op at any depth, with what the conditions of the branches around it imply."""
    for op in region.ops:
        yield op, facts
        for side, inner in enumerate(op.regions):
            implied = _implied(op.operands[0], not side, accesses) if op.name == "cond" else ()
            yield from _with_facts(inner, accesses, (*facts, *implied))


def _implied(condition: Value, holds: bool, accesses: Accesses) -> Iterator[Affine]:
    if negation := condition.made_by("not"):
        yield from _implied(negation.operands[0], not holds, accesses)
    if not (test := condition.made_by("lt", "le", "eq", "ne")):
        return
    left, right = map(accesses.affine, test.operands)
    if not left or not right:
        return
    gap = _minus(right, left)
    if test.name in ("lt", "le"):
        gap = _shifted(gap, -(test.name == "lt"))
        yield gap if holds else _minus(Affine(-1, 0), gap)
    elif holds == (test.name == "ne"):
        gaps = gap, _minus(left, right)
        yield from (_shifted(x, -1) for x in gaps if is_never_negative(accesses.bounds(x)[0]))


def _minus(a: Affine, b: Affine) -> Affine:
    return Affine(a.start - b.start, a.step - b.step)


def _shifted(a: Affine, offset: Dim) -> Affine:
    return Affine(a.start + offset, a.step)


def _read(gather: Op, accesses: Accesses, written: Affine, facts: Facts) -> _Read | None:
    def holds(x: Affine) -> bool:
        gaps = (_minus(x, fact) for fact in (Affine(0, 0), *facts))
        return any(is_never_negative(accesses.bounds(gap)[0]) for gap in gaps)

    if gather.name != "gather" or gather.attrs or len(gather.operands) != 2:
        return None
    size, index = gather.operands[0].shape[0], gather.operands[1]
    if not (check := index.made_by("check_index")):
        return None
    unwrapped = _unwrapped(check.operands[0], size)
    start, width = _window(unwrapped) if index.rank else (unwrapped, 1)
    if not (first := accesses.affine(start)) or first.step != written.step or start.rank:
        return None
    if not isinstance(offset := written.start - first.start, int):
        return None
    direction = -written.step if accesses.loop.reverse else written.step
    distances = [(offset - i) * direction for i in range(width)]
    if max(width, *distances) > _MOST_TAPS:
        return None
    # A negative position wraps round to a row that the loop may have written, unless it moves up.
    reach = max(distances)
    wraps_to_old = direction > 0 and (reach <= 1 or is_never_negative(size - reach))
    wraps = unwrapped is not check.operands[0] and not holds(first)
    if wraps and not wraps_to_old:
        return None
    fits = holds(_shifted(first, size if wraps else 0))
    fits &= holds(_minus(Affine(size - width, 0), first))
    return _Read(start, distances, None, fits) if not index.rank or (fits and not wraps) else None


def _unwrapped(index: Value, size: Dim) -> Value:
    """`i`, if `index` is `select(i < 0, i + size, i)`."""
    if (select := index.made_by("select")) and (test := select.operands[0].made_by("lt")):
        _, wrapped, i = select.operands
        if test.operands[0] is i and test.operands[1].constant == 0:
            add = wrapped.made_by("add")
            if add and add.operands[0] is i and build.as_dim(add.operands[1]) == size:
                return i
    return index


def _window(index: Value) -> tuple[Value, int]:
    """The start and the width, if `index` is `start + iota`. Otherwise `index` itself."""
    if (add := index.made_by("add")) and index.rank == 1 and isinstance(index.shape[0], int):
        for start, steps in (add.operands, add.operands[::-1]):
            if (spread := start.made_by("broadcast")) and steps.made_by("iota"):
                return spread.operands[0], index.shape[0]
    return index, 1


class _TapsToCarries(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.reads: dict[Op, tuple[_Buffer, Sequence[Value]]] = {}  # with the buffer's taps
        self.overwritten: set[Op] = set()

    def visit(self, op: Op) -> Sequence[Value]:
        if op in self.reads:
            return [self.read(op, *self.reads[op])]
        if op in self.overwritten:
            return [self[op.operands[0]]]
        if not isinstance(op, Loop) or not (buffers := _buffers(op)):
            return self.copy(op)
        loop, lines = self.open_loop(op), []
        loop.tag = op.tag
        for buffer in buffers:
            depth = max((d for read in buffer.reads.values() for d in read.distances), default=0)
            taps = [loop.carry(self.first_tap(op, buffer, d + 1)) for d in range(depth)]
            self.reads |= dict.fromkeys(buffer.reads, (buffer, taps))
            self.overwritten.update(buffer.writes[:-1])
            lines.append((buffer.writes[-1].operands[1], taps))
        with build.block(loop.ops):
            self.run(op.body.ops)
        for row, taps in lines:
            for tap, newer in zip(taps, [self[row], *taps], strict=False):
                loop.advance(tap, newer)
        return self.close_loop(op, loop)

    def first_tap(self, loop: Loop, buffer: _Buffer, distance: int) -> Value:
        """The row at this distance before the first write, or zeros if there is none."""
        table, (start, step) = self[buffer.carry.init], buffer.position
        row = self.dim(start + step * (loop.trips - 1 + distance if loop.reverse else -distance))
        size = table.shape[0]
        if isinstance(row, int) and isinstance(size, int):
            if -size <= row < size:
                return build.gather(table, [build.size(row % size)])
            return build.zeros(table.type.with_shape(table.shape[1:]))
        index, end = build.size(row), build.size(size)
        index = build.select(index < 0, index + end, index)
        index = build.select(index < 0, end, build.apply("min", index, end))
        return build.gather(build.pad(table, 0, 0, 1), [index])

    def read(self, gather: Op, buffer: _Buffer, taps: Sequence[Value]) -> Value:
        read, table = buffer.reads[gather], self[buffer.carry.init]
        index = self[gather.operands[1]]

        def row(offset: int, distance: int) -> Value:
            if distance > 0:
                return taps[distance - 1]
            if distance == 0 and read.latest:
                return self[read.latest]
            if not index.rank:
                return build.gather(table, [index])
            return build.gather(table, [build.check_index(self[read.start] + offset, size)])

        size, check = table.shape[0], index.op
        if not read.is_in_range and check:
            position = check.operands[0]
            is_valid = (position >= 0) & (position < build.size(size))
            build.check(is_valid, error_of(check), message_of(check))
        rows = [row(*pair) for pair in enumerate(read.distances)]
        if not index.rank:
            return rows[0]
        return build.concat([build.reshape(x, (1, *x.shape)) for x in rows], 0)
