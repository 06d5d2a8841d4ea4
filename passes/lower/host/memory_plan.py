"""Decides where each buffer of a host program comes from, and when it is freed.

    %a = allocate                                  %a = allocate
    launch @first(%x, %a)                          launch @first(%x, %a)
    %b = allocate                                  %b = allocate
    launch @second(%a, %b)          becomes        launch @second(%a, %b)
    %c = allocate                                  %c = reuse %a
    launch @third(%b, %c)                          free %a
    return %c                                      launch @third(%b, %c)
                                                   free %b
                                                   return %c

- Every tensor is freed after its last use.
- A buffer that has just died goes to an allocation of its type, if that is the next thing to
  happen. Holding it for longer could raise the peak, and the allocator does that job better.
- The next state of a loop in Python comes from a ring of buffers, so no iteration allocates it.
- A loop that only launches kernels may become a `NativeLoop`, with all its buffers in one arena.
- The tapes of a `while` are allocated, grown and trimmed.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import torch

from tritongrad.ir import Dim, Size, TensorType, Value, host
from tritongrad.ir.host import Layout, Statement
from tritongrad.ir.types import INDEX
from tritongrad.passes.lower.analysis import layouts

_CACHE_LINE = 64
# Room to align a slot of an arena, and to keep it out of the cache sets of its neighbours.
_SLOT_GAP = 5 * _CACHE_LINE
# These take no time on the device, so a dead buffer may wait across them for its next owner.
_BOOKKEEPING = host.Allocate | host.Define | host.TrimTapes


def plan_memory(program: host.Program, max_native_statements: int = 0) -> host.Program:
    """A loop can become a `NativeLoop` only if it has at most `max_native_statements`."""
    results = [x.buffer for x in program.results if isinstance(x, Layout)]
    body = _Planner(max_native_statements).block(program.body, results)
    return dataclasses.replace(program, body=body)


class _Planner:
    def __init__(self, max_native_statements: int) -> None:
        self.max_native_statements = max_native_statements
        self.loop_names = (f"host_loop_{number}" for number in itertools.count())

    def block(self, body: Sequence[Statement], kept: Collection[Value]) -> list[Statement]:
        """Plan `body`. The tensors in `kept` are for the code around it to free."""
        return _release([planned for s in body for planned in self.expand(s)], kept)

    def nested(self, body: Sequence[Statement]) -> list[Statement]:
        return self.block(body, host.last_binding(body).targets)

    def expand(self, s: Statement) -> Sequence[Statement]:
        """`s` with its bodies planned, among the statements that manage its memory."""
        match s:
            case host.If():
                return [dataclasses.replace(s, bodies=[*map(self.nested, s.bodies)])]
            case host.TapedLaunch():
                return _taped_launch(s)
            case host.For() if s.replay:  # only its capture allocates
                return [dataclasses.replace(s, body=self.nested(s.body))]
            case host.For() if self.can_be_native(s):
                start, stop = (s.length - 1, -1) if s.reverse else (0, s.length)
                return _native_loop(next(self.loop_names), s, start, stop)
            case host.For():
                rings, body = _with_rings(self.nested(s.body))
                return [*rings, dataclasses.replace(s, body=body)]
            case host.While():
                return self.native_while(s) if self.can_be_native(s) else self.python_while(s)
        return [s]

    def python_while(self, loop: host.While) -> list[Statement]:
        rings, body = _with_rings(self.nested(loop.body))
        return [*rings, *_with_growing_tapes(dataclasses.replace(loop, body=body), 0)]

    def native_while(self, loop: host.While) -> list[Statement]:
        """The native loop comes back to Python only to have its tapes grown. That is slow beside
        its iterations, so the tapes start at the length that they last needed."""
        name, stop = next(self.loop_names), next(iter(loop.tapes), None)
        carries = host.last_binding(loop.body).targets
        body = _release(_native_loop(name, loop, Size.of(loop.index), stop), carries)
        outer = dataclasses.replace(loop, body=body, increments_index=False)
        if not loop.tapes:
            return [outer]
        capacity = Value(INDEX, "capacity")
        return [
            host.RecallCapacity(capacity, name, loop.tapes, loop.location),
            *_with_growing_tapes(outer, Size.of(capacity)),
            host.RecordCapacity(name, loop.count),
        ]

    def can_be_native(self, loop: host.For | host.While) -> bool:
        """Whether a loop only branches and launches kernels, on buffers of fixed sizes."""
        statements = [s for s, _ in host.walk(loop.body)]
        return len(statements) <= self.max_native_statements and all(
            isinstance(s, host.Launch | host.Bind)
            or (isinstance(s, host.If) and isinstance(s.condition, Layout))
            or (isinstance(s, host.Allocate) and loop.index not in s.buffer.type.symbols)
            for s in statements
        )


# Lifetimes


def _release(body: list[Statement], kept: Collection[Value]) -> list[Statement]:
    """`body`, in which each tensor that it defines is reused or freed once it is dead."""
    last_use = {x: i for i, s in enumerate(body) for x in host.tensors_defined(s)}
    for i, s in enumerate(body):
        for inner, _ in host.walk([s]):
            last_use.update({x: i for x in host.tensors_used(inner) if last_use.get(x, i) < i})
    for x in kept:
        last_use.pop(x, None)
    for i, reuse in _reuses(body, _by_position(last_use)):
        body[i], last_use[reuse.donor] = reuse, i
    dying, released = _by_position(last_use), list[Statement]()
    for i, s in enumerate(body):
        released += [s, host.Free(dying[i])] if dying[i] else [s]
    return released


def _reuses(
    body: Sequence[Statement], dying: dict[int, list[Value]]
) -> Iterator[tuple[int, host.Reuse]]:
    """The positions of the allocations that can take over a dead buffer, and how."""
    donors: set[Value] = set()  # they own their memory, and its size is that of their type
    dead: list[Value] = []
    shared = set(_shared_buffers(body))
    for i, s in enumerate(body):
        if isinstance(s, host.Allocate) and s.rows is None:
            donors.add(s.buffer)
            if donor := next((x for x in dead if x.type == s.buffer.type), None):
                dead.remove(donor)
                yield i, host.Reuse(s.buffer, donor)
        elif not isinstance(s, _BOOKKEEPING):
            if _is_matmul(s):
                donors.update(host.tensors_defined(s))
            dead = [x for x in dying[i] if x in donors and x not in shared]


def _shared_buffers(body: Sequence[Statement]) -> Iterator[Value]:
    """The buffers whose memory may live on under another name."""
    for s, _ in host.walk(body):
        if isinstance(s, host.Bind) or (isinstance(s, host.Call) and s.op.name == "extern"):
            yield from host.tensors_used(s)


def _is_matmul(s: Statement) -> bool:
    return isinstance(s, host.Call) and s.op.name == "dot"


def _by_position(positions: dict[Value, int]) -> dict[int, list[Value]]:
    found = defaultdict(list)
    for x, position in positions.items():
        found[position].append(x)
    return found


# Tapes


def _with_growing_tapes(loop: host.While, rows: Dim) -> list[Statement]:
    if not loop.tapes:
        return [loop]
    body = [host.GrowTapes(loop.tapes, loop.index, loop.location), *loop.body]
    return [
        *(host.Allocate(tape, rows) for tape in loop.tapes),
        dataclasses.replace(loop, body=body),
        host.TrimTapes(loop.tapes, loop.count),
    ]


def _taped_launch(launch: host.TapedLaunch) -> list[Statement]:
    allocations = [host.Allocate(tape, Size.of(launch.capacity)) for tape in launch.tapes]
    before: list[Statement] = []
    counts = None
    if launch.also_read:
        # Each integer is 16 bytes from the next, since kernels expect a new buffer to be aligned.
        read = [launch.count, *launch.also_read]
        counts = Value(TensorType(torch.int64, (len(read), 2)), "counts")
        rows = [Layout(counts, (), (), 2 * i) for i in range(len(read))]
        before = [host.Allocate(counts), host.Bind(read, rows)]
    return [
        *before,
        dataclasses.replace(launch, allocations=allocations, counts=counts),
        host.TrimTapes(launch.tapes, launch.count),
    ]


# Slots


def _with_rings(body: list[Statement]) -> tuple[list[host.AllocateRing], list[Statement]]:
    """The rings for a loop's planned `body`, and that body with its next state taken from them."""
    end = host.last_binding(body)
    plain = host.Allocate | host.Reuse | host.Free | host.Launch
    if not all(s is end or isinstance(s, plain) or _is_matmul(s) for s in body):
        return [], body  # another statement could give a buffer a second name, or another size
    carried_by: dict[Value, list[Value]] = defaultdict(list)
    for carry, source in zip(end.targets, end.sources, strict=True):
        carried_by[source.buffer].append(carry)

    def iterations_alive(buffer: Value) -> int:
        return 1 + max(map(iterations_alive, carried_by.get(buffer, ())), default=0)

    rings = {
        s.buffer: Value(s.buffer.type, f"{s.buffer.label}_ring")
        for s in body
        if isinstance(s, host.Allocate) and s.buffer in carried_by
    }
    return [host.AllocateRing(ring, iterations_alive(x)) for x, ring in rings.items()], [
        host.RingSlot(s.buffer, rings[s.buffer])
        if isinstance(s, host.Allocate) and s.buffer in rings
        else s
        for s in body
    ]


def _native_loop(
    name: str, loop: host.For | host.While, start: Dim, stop: Dim | Value | None
) -> list[Statement]:
    """`loop` as a `NativeLoop`, with its arena before it and the binding of its carries after."""
    finals = {x: Value(x.type, "final") for x in host.last_binding(loop.body).targets}
    arena_bytes: Dim = 0

    def in_arena(s: Statement) -> Statement:
        nonlocal arena_bytes
        if isinstance(s, host.If):
            return dataclasses.replace(s, bodies=[[*map(in_arena, body)] for body in s.bodies])
        if not isinstance(s, host.Allocate):
            return s
        slot = host.ArenaSlot(s.buffer, arena_bytes, s.buffer.type.nbytes + _SLOT_GAP)
        arena_bytes += slot.stride * (len(finals) + 1) + _CACHE_LINE
        return slot

    body = [*map(in_arena, loop.body)]
    arena = Value(TensorType(torch.uint8, (arena_bytes,)), "slots")
    reverse, condition = (
        (loop.reverse, None) if isinstance(loop, host.For) else (False, loop.condition)
    )
    return [
        *map(host.Allocate, (arena, *finals.values())),
        host.NativeLoop(
            name, loop.index, start, stop, reverse, condition, arena, finals, body, loop.location
        ),
        host.Bind([*finals], [*map(layouts.dense, finals.values())]),
    ]
