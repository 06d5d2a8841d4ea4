"""The nodes of the host IR.

A `Value` names a tensor here. Where it appears in a `Dim`, or a field says so, it names a Python
number. Unlike the other IRs this one is not in SSA form: `Bind` assigns to a loop's carries.

The builder of a host program says only what to allocate. The pass `plan_memory` then adds the
statements that say where that memory comes from, and when it is freed.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from tritongrad.ir import dims
from tritongrad.ir.dims import Dim, Shape
from tritongrad.ir.kernel import Kernel
from tritongrad.ir.nodes import Location, Op, Value

# An argument is a Python int, a contiguous tensor, or a tensor with these strides.
ArgumentKind: TypeAlias = Literal["int", "dense"] | tuple[int, ...]


class Layout(NamedTuple):
    """Where a tensor's elements are, counted from the first element of `buffer`."""

    buffer: Value
    shape: Shape
    strides: Shape
    offset: Dim = 0

    @property
    def is_whole(self) -> bool:
        """Whether this is all of the buffer, in row-major order."""
        shape = self.buffer.shape
        strides = tuple(dims.product(shape[axis + 1 :]) for axis in range(len(shape)))
        return (self.shape, self.strides, self.offset) == (shape, strides, 0)


# Memory


@dataclass
class Allocate:
    """New, uninitialised memory."""

    buffer: Value
    rows: Dim | None = None  # of a tape, whose type has a trip count that is not known yet


@dataclass
class Reuse:
    """Allocates `buffer` by taking over the memory of a dead buffer of the same type."""

    buffer: Value
    donor: Value


@dataclass
class AllocateRing:
    """Several buffers of the ring's type, for the iterations of a loop to use in rotation."""

    ring: Value
    slots: int


@dataclass
class RingSlot:
    """Allocates `buffer` as the next slot of a ring."""

    buffer: Value
    ring: Value


@dataclass
class ArenaSlot:
    """Allocates `buffer` inside a `NativeLoop`, as the first of its slots that holds no carry.

    The slots start at byte `offset` of the loop's arena, and are `stride` bytes apart. There is one
    more of them than the loop has carries.
    """

    buffer: Value
    offset: Dim
    stride: Dim


@dataclass
class Bind:
    """Gives names to views, all at once. A name keeps the memory alive until it is freed."""

    targets: Sequence[Value]
    sources: Sequence[Layout]


@dataclass
class Free:
    """Drops these names. Memory is released once no name refers to it."""

    buffers: Sequence[Value]


# Tapes: the ys of a `while`, whose length is known only once the loop has ended


@dataclass
class RecallCapacity:
    """Defines `capacity` as the rows that the tapes of the `NativeLoop` called `owner` needed on
    the previous call, within the limit on their memory."""

    capacity: Value
    owner: str
    tapes: Sequence[Value]
    location: Location | None


@dataclass
class RecordCapacity:
    """Notes the trip count for the next call's `RecallCapacity`."""

    owner: str
    count: Value


@dataclass
class GrowTapes:
    """Replaces the tapes by longer copies, if the `used` rows fill them."""

    tapes: Sequence[Value]
    used: Value
    location: Location | None


@dataclass
class TrimTapes:
    """Replaces the tapes by views of their first `count` rows."""

    tapes: Sequence[Value]
    count: Value


def bytes_per_row(tapes: Iterable[Value]) -> Dim:
    return sum(dims.product(tape.shape[1:]) * tape.dtype.itemsize for tape in tapes)


# Work on the device


@dataclass
class Launch:
    """Runs a kernel. Its arguments are the tensors and the sizes that the kernel itself names."""

    kernel: Kernel


@dataclass
class TapedLaunch:
    """Launches a `while` kernel that has tapes, and again with longer ones until they suffice.

    Each attempt defines the number `capacity`, runs the `allocations`, launches the kernel, and
    reads the tensor `count` into the number of the same name.
    """

    kernel: Kernel
    count: Value
    capacity: Value
    tapes: Sequence[Value]
    location: Location | None
    also_read: Sequence[Value] = ()  # other integers to read in the same wait for the device
    allocations: Sequence[Allocate] = ()  # of the tapes
    counts: Value | None = None  # with `also_read`: the buffer that has each integer in one row


@dataclass
class Call:
    """A `dot` that is left to the vendor's library, or an `extern`. Torch allocates the results."""

    op: Op
    operands: Sequence[Layout]  # without the seed of a random op
    seed: Value | None = None  # a number


# Numbers


@dataclass
class Read:
    """Waits for the device, and reads an integer from it."""

    value: Value
    source: Layout
    what: str = "a size"  # for `explain`


# The arithmetic that the host can do on its numbers, as templates of Python.
OPERATORS = {
    **{"add": "({} + {})", "sub": "({} - {})", "mul": "({} * {})", "sqrt": "({} ** 0.5)"},
    **{name: f"{name}({{}}, {{}})" for name in ("min", "max", "cdiv", "quot", "rem")},
    **{name: f"{name}({{}})" for name in ("int", "float", "bool", "abs")},
    **{"eq": "({} == {})", "ne": "({} != {})", "lt": "({} < {})", "le": "({} <= {})"},
    **{"and": "({} & {})", "or": "({} | {})", "xor": "({} ^ {})", "not": "(not {})"},
    **{"neg": "(-{})", "select": "({1} if {0} else {2})", "hash": "splitmix({}, {})"},
}


class Apply(NamedTuple):
    operator: str
    operands: Sequence[Expression]


Expression: TypeAlias = Dim | float | Apply


@dataclass
class Define:
    """Computes a number on the host."""

    value: Value
    expression: Expression


@dataclass
class Check:
    """Raises an error unless a number is true."""

    condition: Value
    report: str  # see ir/check_errors.py
    location: Location | None


# Control flow. Each body binds the loop's carries, or the branch's results, as its last work.


SHIFT_BYTES = 16  # the unit in which a replay moves addresses: the alignment that Triton asks about


@dataclass
class Replay:
    """How a `For` is replayed as CUDA graphs, which keep the arguments they were captured with."""

    name: str
    # Exists in the body. It says how far the index, each of the `sizes` and the address of each
    # `moved` tensor, in that order, are from their values in the capture.
    shifts: Value
    sizes: Sequence[Value]  # numbers from outside the loop that only kernels need
    moved: Sequence[Value]  # tensors from outside it that only kernels reach
    fixed: Sequence[Value]  # its other tensors, which the body gets as copies that stay put
    key: Sequence[Value]  # its other numbers. Each set of their values has its own graphs.
    nbytes: Dim  # the memory that such a set holds
    max_steps: int  # in one graph
    max_bytes: int  # of all the sets that are kept
    max_kept: int


@dataclass
class For:
    index: Value
    length: Dim
    reverse: bool
    body: Sequence[Statement]
    location: Location | None
    replay: Replay | None = None


@dataclass
class While:
    """Counts `index` up from 0 while the tensor `condition` is true, and then defines `count`."""

    condition: Value
    index: Value
    count: Value
    tapes: Sequence[Value]
    body: Sequence[Statement]
    location: Location | None
    increments_index: bool = True  # False if the body is a `NativeLoop`, which does that


@dataclass
class NativeLoop:
    """A loop that is compiled to machine code, so that its iterations do not go through Python.

    `index` goes from `start` until it reaches `stop`, or until `condition` is false, and keeps that
    value. Then each carry is copied out of the arena, to its buffer in `finals`.
    """

    name: str
    index: Value
    start: Dim
    stop: Dim | Value | None  # a size, a tape whose allocated rows are the limit, or no limit
    reverse: bool
    condition: Value | None
    arena: Value
    finals: Mapping[Value, Value]
    body: Sequence[Statement]
    location: Location | None


@dataclass
class If:
    condition: Layout | Value  # a bare value is a number, so the host need not wait for the device
    bodies: Sequence[Sequence[Statement]]
    location: Location | None


Statement: TypeAlias = (
    (Allocate | Reuse | AllocateRing | RingSlot | ArenaSlot | Bind | Free)
    | (RecallCapacity | RecordCapacity | GrowTapes | TrimTapes)
    | (Launch | TapedLaunch | Call | Read | Define | Check)
    | (For | While | NativeLoop | If)
)


class Scheduled(NamedTuple):
    """How one loop or branch runs."""

    kind: str
    location: Location | None
    schedule: str  # "resident", "single", "cooperative" or "stepped"
    reason: str
    details: str = ""  # its tiles and rewrites
    number: int = 0  # of the loop, in the order in which its function's loops were planned
    rank: int = 0  # of the plan, among the loop's candidates
    is_last: bool = True  # whether that is the host loop, which ends every list


class Rejected(NamedTuple):
    """A plan whose kernel was built, and then turned down."""

    kind: str  # the loop's or branch's op, or "fused" for a straight-line kernel
    location: Location | None
    plan: str
    reason: str


class ReplayNote(NamedTuple):
    """Whether a host loop is replayed, under a `mode=` that allows it."""

    location: Location | None
    obstacle: str | None


@dataclass
class Program:
    name: str
    params: Sequence[Layout | Value]  # a bare value is a Python int
    body: Sequence[Statement]
    results: Sequence[Layout | Value]
    schedules: Sequence[Scheduled]
    limits: Mapping[int, int]  # the most that some integer parameters may be, by their positions
    rejected: Sequence[Rejected] = ()
    replay_notes: Sequence[ReplayNote] = ()

    @property
    def kernels(self) -> list[Kernel]:
        return [s.kernel for s, _ in walk(self.body) if isinstance(s, Launch | TapedLaunch)]

    @property
    def replayed_loops(self) -> dict[str, For]:
        return {s.replay.name: s for s, _ in walk(self.body) if isinstance(s, For) and s.replay}


def blocks(statement: Statement) -> Sequence[Sequence[Statement]]:
    """The bodies of a loop or a branch."""
    if isinstance(statement, For | While | NativeLoop):
        return [statement.body]
    return statement.bodies if isinstance(statement, If) else []


def walk(body: Iterable[Statement], in_loop: bool = False) -> Iterator[tuple[Statement, bool]]:
    """Every statement, and whether a host loop repeats it."""
    for statement in body:
        yield statement, in_loop
        for block in blocks(statement):
            yield from walk(block, in_loop or not isinstance(statement, If))


def last_binding(body: Sequence[Statement]) -> Bind:
    """The statement that sets a loop's carries, or a branch's results."""
    return next(s for s in reversed(body) if isinstance(s, Bind))


def tensors_defined(statement: Statement) -> Sequence[Value]:
    """The names of tensors that exist after a statement, and that it has set."""
    match statement:
        case Allocate() | Reuse() | RingSlot() | ArenaSlot():
            return [statement.buffer]
        case AllocateRing():
            return [statement.ring]
        case Bind():
            return statement.targets
        case TapedLaunch():
            return [allocation.buffer for allocation in statement.allocations]
        case Call():
            return statement.op.results
        case If():
            return last_binding(statement.bodies[0]).targets
    return []


def tensors_used(statement: Statement) -> Sequence[Value]:
    """The tensors that must exist for a statement itself, not counting those nested in it."""
    match statement:
        case Reuse():
            return [statement.donor]
        case RingSlot():
            return [statement.ring]
        case Bind():
            return [source.buffer for source in statement.sources]
        case GrowTapes() | TrimTapes():
            return statement.tapes
        case Launch(kernel):
            return [x for x in kernel.buffers if x is not kernel.stop_flag]
        case TapedLaunch(kernel):
            own = {kernel.stop_flag, *tensors_defined(statement)}
            read = filter(None, [statement.count, *statement.also_read, statement.counts])
            return [x for x in (*kernel.buffers, *read) if x not in own]
        case Call():
            return [operand.buffer for operand in statement.operands]
        case Read(_, Layout(buffer)) | If(Layout(buffer)) | While(buffer):
            return [buffer]
        case For(replay=Replay() as replay):
            return [*replay.moved, *replay.fixed]
        case NativeLoop():
            others = (x for x in (statement.condition, statement.stop) if isinstance(x, Value))
            return [statement.arena, *statement.finals, *statement.finals.values(), *others]
    return []
