"""Hands a buffer that has just died to the next allocation of its type.

Only to the very next: held for longer it could raise the peak, and the allocator does that better.
A stepped loop's carries go round a few buffers, so that a trip allocates nothing for them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tritongrad.ir import Value, host


def reuse_buffers(program: host.Program) -> None:
    renamed = {x.buffer for x in program.results if isinstance(x, host.Layout)}
    for s, _ in host.walk(program.body):  # these may live on under another name
        if isinstance(s, host.Bind):
            renamed.update(x.buffer for x in s.sources)
        elif isinstance(s, host.Call) and s.op.name == "extern":
            renamed.update(x.buffer for x in s.operands)
    _reuse_in(program.body, renamed)


def _reuse_in(body: Sequence[host.Statement], renamed: set[Value]) -> None:
    last = {x: i for i, s in enumerate(body) for inner, _ in host.walk([s]) for x in _reads(inner)}
    dying: dict[int | None, list[Value]] = defaultdict(list)  # this block's own buffers
    free: list[Value] = []
    for i, s in enumerate(body):
        for block in host.blocks(s):
            _reuse_in(block, renamed)
        if isinstance(s, host.For | host.While):
            _take_turns(s)
        if isinstance(s, host.Allocate):
            s.reuses = next((x for x in free if x.type == s.buffer.type), None)
            free = [x for x in free if x is not s.reuses]
            dying[last.get(s.buffer)].append(s.buffer)
        elif not isinstance(s, host.Define):
            if isinstance(s, host.Call) and s.op.name == "dot":
                dying[last.get(s.op.result)].append(s.op.result)
            free = [x for x in dying[i] if x not in renamed]


def _take_turns(loop: host.For | host.While) -> None:
    *trip, end = loop.body
    assert isinstance(end, host.Bind)
    for s in trip:  # anything else could give a buffer another name, or another size
        is_dot = isinstance(s, host.Call) and s.op.name == "dot"
        if not is_dot and not isinstance(s, host.Allocate | host.Launch):
            return
    carries: dict[Value, list[Value]] = defaultdict(list)
    for target, source in zip(end.targets, end.sources, strict=True):
        carries[source.buffer].append(target)

    def lifetime(buffer: Value) -> int:
        return 1 + max(map(lifetime, carries.get(buffer, ())), default=0)

    for s in trip:
        if isinstance(s, host.Allocate) and s.buffer in carries and not s.reuses:
            s.turns = lifetime(s.buffer)


def _reads(s: host.Statement) -> Iterator[Value]:
    match s:
        case host.Launch() | host.TapedLaunch():
            yield from s.kernel.buffers
        case host.Call():
            yield from (x.buffer for x in s.operands)
        case host.Read():
            yield s.source.buffer
        case host.If(host.Layout(buffer)):
            yield buffer
