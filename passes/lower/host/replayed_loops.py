"""Prepares host loops to be replayed as CUDA graphs, by `runtime/cuda_graphs.py`.

A graph keeps the addresses and the numbers that it was captured with, but each call brings new
tensors, and each iteration has a new index. So what a loop reads from outside is reached in one
of three ways:

    for t in 100:                            w1 = bind w
      a = matmul(h, w)                       for t in 100 replay fixed(w1) moved(xs, us):
      b = matmul(us[t], a)       becomes       a = matmul(h, w1)
      launch step(b, xs, t)                    launch row(us, u, t, shifts)
                                               b = matmul(u, a)
                                               launch step(b, xs, t, shifts)

- Our kernels add `shifts`, from memory, to their arguments: see `kernels/relocation.py`.
- A library cannot. Its weights, like the carries, are copied once a call to memory that stays put.
- A library's operand that changes with the iteration is first copied by a kernel of ours.

The outermost loop that can be replayed is, with all the loops in it.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from tritongrad.ir import Location, Op, TensorType, Value, dims, host
from tritongrad.ir.host import Layout, Statement
from tritongrad.passes.lower.analysis import layouts
from tritongrad.passes.lower.host import replay_obstacles as obstacles
from tritongrad.passes.lower.kernels.context import KernelContext
from tritongrad.passes.lower.kernels.fused_kernel import single_op_kernel
from tritongrad.passes.lower.kernels.relocation import relocatable
from tritongrad.passes.lower.machine.gpu import Gpu

Rewrite = Callable[[Statement], Iterable[Statement]]


def replay_loops(program: host.Program, gpu: Gpu) -> host.Program:
    """`program` must not have its memory planned yet."""
    notes: list[host.ReplayNote] = []
    numbers = itertools.count()

    def rewrite(s: Statement) -> Iterable[Statement]:
        if isinstance(s, host.For | host.While):
            reason = obstacles.obstacle(s, gpu)
            notes.append(host.ReplayNote(s.location, reason))
            if isinstance(s, host.For) and not reason:
                return _replayed(f"replay_{next(numbers)}", s, gpu)
        return [_with_bodies(s, rewrite)]

    return dataclasses.replace(program, body=_each(program.body, rewrite), replay_notes=notes)


def _each(body: Sequence[Statement], rewrite: Rewrite) -> list[Statement]:
    return [new for s in body for new in rewrite(s)]


def _with_bodies(s: Statement, rewrite: Rewrite) -> Statement:
    if isinstance(s, host.For | host.While):
        return dataclasses.replace(s, body=_each(s.body, rewrite))
    if isinstance(s, host.If):
        return dataclasses.replace(s, bodies=[_each(body, rewrite) for body in s.bodies])
    return s


def _replayed(name: str, loop: host.For, gpu: Gpu) -> list[Statement]:
    views = _OuterViews(name, loop, gpu)
    body = _each(loop.body, views.rewrite)
    statements = [s for s, _ in host.walk(body)]
    kernels = [s.kernel for s in statements if isinstance(s, host.Launch)]
    own_tensors = {*_tensors_in(body), *views.fixed.values()}
    own_numbers = {*_counters(loop), *(s.value for s in statements if isinstance(s, host.Define))}

    viewed = (x for s in statements for x in obstacles.views_taken(s))
    needed = [x for s in statements for x in obstacles.fixed_numbers(s)]
    needed += (x for view in viewed for x in _sizes_of(view))
    key = [x for x in dict.fromkeys(needed) if x not in own_numbers]
    passed = dims.symbols(*(size for x in kernels for size in x.scalars.values()))
    sizes = [x for x in dict.fromkeys(passed) if x not in own_numbers and x not in key]
    moved = [*dict.fromkeys(y for x in kernels for y in x.buffers if y not in own_tensors)]

    tuning, nbytes = gpu.tuning, obstacles.step_bytes(loop)
    replay = host.Replay(
        name,
        shifts=Value(TensorType(torch.int64, (1 + len(sizes) + len(moved),)), "shifts"),
        sizes=sizes,
        moved=moved,
        fixed=[*views.fixed.values()],
        key=key,
        nbytes=nbytes if own_numbers.isdisjoint(dims.symbols(nbytes)) else dims.estimate(nbytes),
        max_steps=max(tuning.gpu_max_graph_launches // obstacles.count_launches(body), 1),
        max_bytes=tuning.gpu_max_graph_bytes,
        max_kept=tuning.gpu_kept_graph_shapes,
    )

    def relocate(s: Statement) -> Iterator[Statement]:
        if isinstance(s, host.Launch):
            yield host.Launch(relocatable(s.kernel, replay, loop.index))
        else:
            yield _with_bodies(s, relocate)

    before = [host.Bind(replay.fixed, [*views.fixed])] if views.fixed else []
    return [*before, dataclasses.replace(loop, body=_each(body, relocate), replay=replay)]


def _tensors_in(body: Sequence[Statement]) -> set[Value]:
    """The tensors that a loop's body names itself, with its carries."""
    return {x for s, _ in host.walk(body) for x in host.tensors_defined(s)}


def _counters(loop: host.For) -> set[Value]:
    return {s.index for s, _ in host.walk([loop]) if isinstance(s, host.For)}


def _sizes_of(view: Layout) -> list[Value]:
    return [*dims.symbols(*view.shape, *view.strides, view.offset)]


class _OuterViews:
    """Rewrites a loop's body so that the host takes no view whose address a replay would change."""

    def __init__(self, name: str, loop: host.For, gpu: Gpu) -> None:
        self.gpu, self.index, self.own = gpu, loop.index, _tensors_in(loop.body)
        defined = (s.value for s, _ in host.walk(loop.body) if isinstance(s, host.Define))
        self.own_numbers = {*_counters(loop), *defined}
        self.names = (f"{name}_row_{number}" for number in itertools.count())
        self.fixed: dict[Layout, Value] = {}  # the name for each view that the loop never changes

    def rewrite(self, s: Statement) -> Iterator[Statement]:
        location = s.op.location if isinstance(s, host.Call) else None
        views = []
        for view in obstacles.views_taken(s):
            sizes, is_own = _sizes_of(view), view.buffer in self.own
            value = Value(view.buffer.type.with_shape(view.shape), view.buffer.name)
            if is_own and self.index not in sizes:
                views.append(view)
            elif self.own_numbers.isdisjoint(sizes):
                views.append(layouts.dense(self.fixed.setdefault(view, value)))
            else:
                yield from self.copy(view, value, location)
                views.append(layouts.dense(value))
        if isinstance(s, host.Call):
            yield dataclasses.replace(s, operands=views)
        elif isinstance(s, host.Bind):
            yield dataclasses.replace(s, sources=views)
        else:
            yield _with_bodies(s, self.rewrite)

    def copy(self, view: Layout, result: Value, location: Location | None) -> Iterator[Statement]:
        source = Value(result.type, result.name)
        op = Op("copy", [source], [result], {}, (), location)
        known = {source: view, result: layouts.dense(result)}
        context = KernelContext(self.gpu, known, set(_sizes_of(view)))
        grid = self.gpu.fused_grid(dict(enumerate(result.shape)), 1, sums_columns=False)
        yield host.Allocate(result)
        if 0 not in result.shape:
            yield host.Launch(single_op_kernel(next(self.names), op, context, grid))
