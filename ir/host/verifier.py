"""Checks a host program whose memory has been planned.

Every tensor and number must be defined before its use, and every tensor must be freed exactly once,
after its last use, by the block that defined it. Memory that is handed on must really be dead.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from tritongrad.ir import dims, kernel
from tritongrad.ir.dims import Dim
from tritongrad.ir.errors import VerifyError
from tritongrad.ir.host import nodes
from tritongrad.ir.host.nodes import Layout, Program, Statement
from tritongrad.ir.host.printer import line_of
from tritongrad.ir.kernel.ops import require
from tritongrad.ir.nodes import Value
from tritongrad.ir.types import PREDICATE


def verify(program: Program) -> None:
    """Raise VerifyError unless the program is well formed. Its kernels have their own `verify`."""
    verifier = _Verifier(program)
    try:
        verifier.check_program()
    except VerifyError as error:
        line = f"\n    {line_of(program, verifier.current)}" if verifier.current else ""
        raise VerifyError(f"host program {program.name}: {error}{line}") from None


class _Verifier:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.current: Statement | None = None  # the one being checked
        self.params = {x.buffer: x for x in program.params if isinstance(x, Layout)}
        self.tensors = set(self.params)  # the names that exist here
        self.numbers = {x for x in program.params if isinstance(x, Value)}
        self.dead: dict[Value, str] = {}  # why each of these may not be used any more
        self.aliased: set[Value] = set(self.params)  # another name may refer to their memory
        self.rings: dict[Value, int] = {}  # the slots of each
        self.kernel_names: set[str] = set()
        self.native: nodes.NativeLoop | None = None  # the one around the current statement
        self.arena_used: Dim = 0

    def check_program(self) -> None:
        results = self.program.results
        self.block(self.program.body, [x.buffer for x in results if isinstance(x, Layout)])
        for x in results:
            self.use_operand(x)

    # Uses

    def use_tensor(self, x: Value) -> None:
        if x in self.dead:
            raise VerifyError(f"{x} is used after {self.dead[x]}")
        if x not in self.tensors:
            raise VerifyError(f"the tensor {x} is used where it is not defined")

    def use_numbers(self, values: Iterable[Value]) -> None:
        for x in values:
            if x not in self.numbers:
                raise VerifyError(f"the host does not know the value of {x} here")

    def use_sizes(self, *sizes: Dim) -> None:
        self.use_numbers(dims.symbols(*sizes))

    def use_operand(self, x: Layout | Value) -> None:
        if isinstance(x, Value):
            self.use_numbers([x])
            return
        self.use_tensor(x.buffer)
        require(len(x.shape) == len(x.strides), "a view needs one stride for each axis")
        if x != self.params.get(x.buffer) and not x.is_whole:
            self.use_sizes(*x.shape, *x.strides, x.offset)

    def use_expression(self, x: nodes.Expression) -> None:
        if isinstance(x, nodes.Apply):
            require(x.operator in nodes.OPERATORS, f"the host has no operator {x.operator!r}")
            for operand in x.operands:
                self.use_expression(operand)
        elif not isinstance(x, float):
            self.use_sizes(x)

    # Blocks

    def block(self, body: Sequence[Statement], kept: Collection[Value]) -> None:
        """Of the tensors that `body` defines, only those `kept` may outlive it."""
        own: dict[Value, Statement] = {}  # the tensors to free here, and what defined each
        for s in body:
            self.current = s
            for x in nodes.tensors_used(s):
                self.use_tensor(x)
            if isinstance(s, nodes.Free):
                self.free(s, own)
                continue
            defined = nodes.tensors_defined(s)
            fresh = [x for x in defined if x not in self.tensors]
            may_assign = isinstance(s, nodes.Bind | nodes.If)
            require(may_assign or len(fresh) == len(defined), "a live tensor is allocated again")
            self.statement(s, body)
            for x in fresh:
                self.tensors.add(x)
                self.dead.pop(x, None)
                own[x] = s
        for x in own.keys() - set(kept):
            if not self.native:  # there, a name is a bare pointer
                self.current = own[x]
                raise VerifyError(f"{x} is never freed")
            self.tensors.remove(x)
        self.current = None

    def nested(self, body: Sequence[Statement], *numbers: Value) -> None:
        """The body of a loop or branch, in which these further `numbers` are known."""
        require(
            any(isinstance(s, nodes.Bind) for s in body), "a body must end by binding its state"
        )
        outer, current = self.numbers, self.current
        self.numbers = outer | set(numbers)
        self.block(body, nodes.last_binding(body).targets)
        self.numbers, self.current = outer, current

    def loop(self, body: Sequence[Statement], index: Value) -> None:
        before = set(self.tensors)
        self.nested(body, index)
        require(self.tensors == before, "a carry has no value before the loop")

    def replayed_loop(self, s: nodes.For, replay: nodes.Replay) -> None:
        """The body sees only what the replay passes to it, since a graph would keep the rest."""
        self.use_numbers([*replay.sizes, *replay.key])
        self.use_sizes(replay.nbytes)
        for inner, _ in nodes.walk(s.body):
            is_viewed = not isinstance(inner, nodes.Launch) and nodes.tensors_used(inner)
            require({*replay.moved}.isdisjoint(is_viewed or ()), "only a kernel can be shifted")
        outer, carries = (self.tensors, self.numbers), nodes.last_binding(s.body).targets
        self.tensors = {replay.shifts, *replay.moved, *replay.fixed, *self.tensors & {*carries}}
        self.numbers = {*replay.sizes, *replay.key}
        self.loop(s.body, s.index)
        self.tensors, self.numbers = outer

    def free(self, s: nodes.Free, own: dict[Value, Statement]) -> None:
        for x in s.buffers:
            if x not in self.tensors:
                self.use_tensor(x)
            if own.pop(x, None) is None:
                raise VerifyError(f"{x} is freed by another block than the one that defined it")
            self.tensors.remove(x)
            self.dead[x] = "it is freed"

    # Statements

    def statement(self, s: Statement, siblings: Sequence[Statement]) -> None:
        if self.native:
            is_plain = isinstance(s, nodes.ArenaSlot | nodes.Launch | nodes.Bind)
            is_branch = isinstance(s, nodes.If) and isinstance(s.condition, Layout)
            require(is_plain or is_branch, "a native loop cannot run this statement")
        match s:
            case nodes.Allocate(buffer, rows):
                self.use_sizes(*(buffer.shape if rows is None else (rows, *buffer.shape[1:])))
            case nodes.Reuse(buffer, donor):
                require(buffer.type == donor.type, "the two buffers have different types")
                require(donor not in self.aliased, "the donor may live on under another name")
                self.dead[donor] = "its memory is reused"
            case nodes.AllocateRing(ring, slots):
                self.use_sizes(*ring.shape)
                self.rings[ring] = slots
            case nodes.RingSlot():
                self.ring_slot(s, siblings)
            case nodes.ArenaSlot():
                self.arena_slot(s)
            case nodes.Bind():
                self.bind(s)
            case nodes.RecallCapacity():
                self.use_sizes(nodes.bytes_per_row(s.tapes))
                self.numbers.add(s.capacity)
            case nodes.RecordCapacity(_, count) | nodes.TrimTapes(_, count):
                self.use_numbers([count])
            case nodes.GrowTapes():
                self.use_numbers([s.used])
            case nodes.Launch():
                self.launch(s.kernel)
            case nodes.TapedLaunch():
                self.taped_launch(s)
            case nodes.Call():
                self.call(s)
            case nodes.Read():
                self.use_operand(s.source)
                require(not s.source.shape, "only a scalar can be read")
                self.numbers.add(s.value)
            case nodes.Define():
                self.use_expression(s.expression)
                self.numbers.add(s.value)
            case nodes.Check():
                self.use_numbers([s.condition])
            case nodes.For():
                self.use_sizes(s.length)
                if s.replay:
                    self.replayed_loop(s, s.replay)
                else:
                    self.loop(s.body, s.index)
            case nodes.While():
                require(s.condition.type == PREDICATE, "the condition must be one bool")
                self.loop(s.body, s.index)
                self.numbers.add(s.count)
            case nodes.NativeLoop():
                self.native_loop(s)
            case nodes.If():
                self.branch(s)

    def bind(self, s: nodes.Bind) -> None:
        require(len(s.targets) == len(s.sources), "each name needs one view")
        for target, source in zip(s.targets, s.sources, strict=True):
            self.use_operand(source)
            if target.type != source.buffer.type.with_shape(source.shape):
                raise VerifyError(f"{target} is bound to a view of another type")
            self.aliased.update((target, source.buffer))

    def call(self, s: nodes.Call) -> None:
        for x in s.operands:
            self.use_operand(x)
        self.use_numbers([s.seed] if s.seed else [])
        expected = s.op.operands[:-1] if s.seed else s.op.operands
        found = [x.buffer.type.with_shape(x.shape) for x in s.operands]
        require(found == [x.type for x in expected], "the arguments do not have the op's types")
        if s.op.name == "extern":  # it may return a view of an argument
            self.aliased.update([*s.op.results, *(x.buffer for x in s.operands)])

    def branch(self, s: nodes.If) -> None:
        self.use_operand(s.condition)
        require(len(s.bodies) == 2, "a branch has two bodies")
        before, results = set(self.tensors), []
        for body in s.bodies:
            self.nested(body)
            results.append(self.tensors - before)
            self.tensors = set(before)
        require(results[0] == results[1], "the two bodies bind different results")

    def launch(self, launched: kernel.Kernel) -> None:
        require(launched.name not in self.kernel_names, "another kernel has the same name")
        self.kernel_names.add(launched.name)
        require(len({*launched.buffers}) == len(launched.buffers), "a buffer is passed twice")
        self.use_sizes(*launched.scalars.values(), *(extent for extent, _ in launched.grid))
        for s in kernel.walk(launched.body):
            if isinstance(s, kernel.Store) and s.address.buffer in self.params:
                raise VerifyError(f"the kernel writes to the caller's {s.address.buffer}")
        lengths = {x: self.length(x) for x in launched.buffers}
        kernel.verify_bounds(launched, {x: n for x, n in lengths.items() if isinstance(n, int)})

    def length(self, buffer: Value) -> Dim:
        """The number of elements from the first of a buffer to its last."""
        layout = self.params.get(buffer)
        if not layout or 0 in layout.shape:
            return buffer.type.numel
        return 1 + sum((n - 1) * step for n, step in zip(layout.shape, layout.strides, strict=True))

    def taped_launch(self, s: nodes.TapedLaunch) -> None:
        self.numbers.add(s.capacity)
        expected = [nodes.Allocate(tape, dims.Size.of(s.capacity)) for tape in s.tapes]
        require(list(s.allocations) == expected, "each tape must be allocated at the capacity")
        self.use_sizes(nodes.bytes_per_row(s.tapes))
        require(s.count in s.kernel.buffers, "the kernel does not write the trip count")
        self.launch(s.kernel)
        self.numbers.update([s.count, *s.also_read])

    def ring_slot(self, s: nodes.RingSlot, body: Sequence[Statement]) -> None:
        """Follows the slot from carry to carry, for as many iterations as it is left alone."""
        require(s.ring in self.rings and s.ring.type == s.buffer.type, "no ring of this type")
        end, holders = nodes.last_binding(body), {s.buffer}
        for _ in range(self.rings[s.ring]):
            pairs = zip(end.targets, end.sources, strict=False)
            holders = {carry for carry, source in pairs if source.buffer in holders}
        require(not holders, "the ring has too few slots: a carry still holds the next one")

    def arena_slot(self, s: nodes.ArenaSlot) -> None:
        if not self.native:
            raise VerifyError("only a native loop has an arena")
        self.use_sizes(s.offset, s.stride)
        require(_is_at_most(s.buffer.type.nbytes, s.stride), "the slots are too small")
        require(_is_at_most(self.arena_used, s.offset), "the slots overlap earlier ones")
        self.arena_used = s.offset + s.stride * (len(self.native.finals) + 1)
        require(
            _is_at_most(self.arena_used, self.native.arena.type.nbytes), "the arena is too small"
        )

    def native_loop(self, s: nodes.NativeLoop) -> None:
        self.use_sizes(s.start)
        if s.stop is not None and not isinstance(s.stop, Value):
            self.use_sizes(s.stop)
        self.native, self.arena_used = s, 0
        self.loop(s.body, s.index)
        self.native = None
        carries = nodes.last_binding(s.body).targets
        is_complete = all(x in s.finals and s.finals[x].type == x.type for x in carries)
        require(is_complete, "each carry needs a final buffer of its type")


def _is_at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` for all sizes, which are never negative."""
    gap = b - a
    return gap >= 0 if isinstance(gap, int) else all(factor >= 0 for _, factor in gap.terms)
