"""Has a counted loop issue its loads some iterations before it needs them.

Given `stages`, Triton copies them to shared memory in the background. It will not for a load of
under 4 bytes a thread, nor in a loop that holds a barrier, an assertion or another loop. Such a
load is carried in registers instead:

    for t in n:                             first = load xs(0) mask(0 < n)
      x = load xs(t)          becomes       for t in n, carrying x = first:
      ...                                     following = load xs(t + 1) mask(t + 1 < n)
                                              ...
                                              yield following

An unrolled loop carries one load for each copy of its body, and each copy hands them down by one.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import torch

from tritongrad.compat.triton import triton_limits
from tritongrad.ir import kernel
from tritongrad.ir.dims import cdiv
from tritongrad.ir.kernel import Kernel, Let, Load, Repeat, State, Statement, Store, Tile, Variable
from tritongrad.ir.nodes import Location
from tritongrad.passes.lower.machine import resources
from tritongrad.passes.lower.machine.gpu import Gpu
from tritongrad.passes.lower.pipelining import work


def ask_triton(loop: Repeat, source: Kernel, gpu: Gpu) -> None:
    """Set the loop's stages, as far as there is room in shared memory."""
    tuning, loaded = gpu.tuning, resources.loaded_per_iteration(loop)
    threads = source.warps * gpu.facts.warp_size
    if not any(isinstance(s, Load) and _is_pipelined(s, loop, threads) for s in loop.body):
        return
    is_long = loop.unrolled > 1 or any(resources.lets(loop.body, "reduce", "dot"))
    depth = tuning.gpu_long_prefetch_depth if is_long else tuning.gpu_prefetch_depth
    loop.stages = 1 + min(depth, tuning.gpu_max_prefetched_bytes // loaded)
    while loop.stages > 1 and resources.shared_bytes(source.body) > gpu.facts.shared_bytes:
        loop.stages -= 1


def left_by_triton(loop: Repeat, threads: int) -> list[Load]:
    """The loads that can be made early, and that Triton would make only when they are needed."""
    loads = (s for s in _independent_of_state(loop) if isinstance(s, Load))
    return [s for s in loads if not _is_pipelined(s, loop, threads)]


def _is_pipelined(load: Load, loop: Repeat, threads: int) -> bool:
    return triton_limits.pipelines_load(load, threads) and triton_limits.pipelines_loop(loop)


def registers_for(loads: Sequence[Load], threads: int) -> int:
    """The registers of one thread that hold one iteration's `loads`."""
    return sum(cdiv(s.result.size, threads) * cdiv(s.result.dtype.itemsize, 4) for s in loads)


def carry_in_registers(loop: Repeat, loads: Sequence[Load]) -> list[Statement]:
    """Changes the loop in place, and returns the statements that must come before it."""
    assert loop.index and loop.length
    recipe, distance = _needed_for(loads, loop), loop.unrolled
    before, ahead = _EarlyLoads(loop, recipe, loads), _EarlyLoads(loop, recipe, loads)
    if loop.reverse:
        first = [before.load(before.plus(loop.length, -1 - i)) for i in range(distance)]
    else:
        first = [before.load(before.constant(i, loop.index.dtype)) for i in range(distance)]
    following = ahead.load(ahead.plus(loop.index, -distance if loop.reverse else distance))
    state = [*loop.state]
    for load, last, *inits in zip(loads, following, *first, strict=True):
        queue = [_like(last) for _ in inits]
        if last.dtype == load.result.dtype:
            queue[0] = load.result
        else:
            ahead.define(load.result, "ne", [queue[0], ahead.constant(0, last.dtype)])
        state += map(State, inits, queue, [*queue[1:], last], map(_like, queue))
    replaced = {id(s) for s in loads}
    loop.state = state
    loop.body[:] = [*ahead.statements, *(s for s in loop.body if id(s) not in replaced)]
    return before.statements


def _independent_of_state(loop: Repeat) -> Iterator[Let | Load]:
    """The statements that can run for any value of the index, in any iteration.

    A loop that reads what it writes must wait for that. An integer's divisor that varies could
    be zero past the loop's end.
    """
    stored = {s.address.buffer for s in kernel.walk(loop.body) if isinstance(s, Store)}
    varying = {x.variable for s in kernel.walk([loop]) for x in kernel.defines(s)}
    unknown = set(varying)
    varying.update([loop.index.variable] if loop.index else [])
    for s in loop.body:
        if not isinstance(s, Let | Load) or any(x.variable in unknown for x in kernel.reads(s)):
            continue
        if isinstance(s, Load):
            is_safe = s.address.buffer not in stored
        else:
            is_safe = s.op not in ("quot", "rem") or s.operands[1].variable not in varying
        if is_safe and work.is_elementwise(s):
            unknown.remove(s.result.variable)
            yield s


def _needed_for(loads: Sequence[Load], loop: Repeat) -> list[Let | Load]:
    """`loads`, and the statements of the body that their addresses follow from, in order."""
    needed, found = {s.result.variable for s in loads}, []
    for s in reversed(loop.body):
        if isinstance(s, Let | Load) and s.result.variable in needed:
            needed.update(x.variable for x in kernel.reads(s))
            found.append(s)
    return found[::-1]


def _like(tile: Tile, dtype: torch.dtype | None = None) -> Tile:
    return Tile(Variable(dtype or tile.dtype, tile.variable.name), tile.axes)


class _EarlyLoads:
    """Emits copies of `recipe` for other iterations. Past the loop's end they load nothing."""

    def __init__(self, loop: Repeat, recipe: Sequence[Let | Load], loads: Sequence[Load]) -> None:
        self.statements: list[Statement] = []
        self._loop, self._recipe, self._loads = loop, recipe, loads
        self._location: Location | None = loop.location

    def define(self, result: Tile, op: str, operands: Sequence[Tile], **attrs: int) -> Tile:
        self.statements.append(Let(result, op, operands, attrs, self._location))
        return result

    def constant(self, value: int, dtype: torch.dtype) -> Tile:
        return self.define(Tile(Variable(dtype)), "constant", [], value=value)

    def plus(self, x: Tile, n: int) -> Tile:
        return self.define(Tile(Variable(x.dtype, "ahead")), "add", [x, self.constant(n, x.dtype)])

    def load(self, index: Tile) -> list[Tile]:
        """What each load gives in the iteration `index`. A bool stays the byte that was read: to
        test it would be to wait for it."""
        loop, exists = self._loop, Tile(Variable(torch.bool, "exists"))
        assert loop.index and loop.length
        if loop.reverse:
            self.define(exists, "le", [self.constant(0, index.dtype), index])
        else:
            self.define(exists, "lt", [index, loop.length])
        copies, results = {loop.index.variable: index.variable}, {}

        def copy_of(x: Tile) -> Tile:
            return Tile(copies.get(x.variable, x.variable), x.axes)

        for s in self._recipe:
            result = _like(s.result)
            if isinstance(s, Let):
                operands = [*map(copy_of, s.operands)]
                self.statements.append(dataclasses.replace(s, result=result, operands=operands))
            else:
                terms = tuple((copy_of(x), stride) for x, stride in s.address.terms)
                masks = (*map(copy_of, s.address.masks), exists)
                read = _like(result, torch.uint8) if result.dtype == torch.bool else result
                address = s.address._replace(terms=terms, masks=masks)
                self.statements.append(Load(read, address, s.location))
                if read is not result:
                    self.define(result, "ne", [read, self.constant(0, read.dtype)])
                results[s.result.variable] = read
            copies[s.result.variable] = result.variable
        return [results[s.result.variable] for s in self._loads]
