"""Reads a `while` kernel's other integer results in the same copy as its trip count.

    launch(count, reached)                 launch(count, reached)
    n = int(count)               becomes   n, r = read(count, reached)
    return [..., reached]                  return [..., r]

So the host waits for the device once, and not again when it looks at that result.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from tritongrad.ir import host


def read_with_counts(program: host.Program, wanted: Collection[int]) -> host.Program:
    """`wanted` are the positions of integer results that the caller will read."""
    results, body = [*program.results], list[host.Statement]()
    buffers = {j: x.buffer for j in wanted if isinstance(x := results[j], host.Layout)}
    for s in program.body:
        if isinstance(s, host.TapedLaunch):
            fresh = {x.buffer: x for x in _last_allocations(body)}
            found = {j: x for j, x in buffers.items() if x in fresh and not x.rank}
            if found := {j: x for j, x in found.items() if x in s.kernel.buffers}:
                s.also_read = [*dict.fromkeys(found.values())]
                joined = [fresh.get(x) for x in (s.count, *s.also_read)]
                body = [x for x in body if all(x is not other for other in joined)]
                results = [found.get(j, x) for j, x in enumerate(results)]
        body.append(s)
    return dataclasses.replace(program, body=body, results=results)


def _last_allocations(body: list[host.Statement]) -> list[host.Allocate]:
    """The allocations at the end of `body`, to whose buffers nothing has been written yet."""
    found = []
    for s in reversed(body):
        if isinstance(s, host.Allocate):
            found.append(s)
        elif not isinstance(s, host.Define):
            break
    return found
