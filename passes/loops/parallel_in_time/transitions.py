"""Finds the state at which each chunk starts, without running the chunks in order.

    for each chunk at once:                          # its transition
        A, b = identity, 0
        for t in chunk:  A, b = A[t] @ A, A[t] @ b + b[t]
    for each chunk in turn:  h = A @ h + b           # the chain

`A[t]` is never built. `b` is where the loop's own body takes a state of zeros, and each column of
`A` is where the linear part of that body takes one vector of a basis.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tritongrad.ir import Carry, Value, build, dims
from tritongrad.ir.types import compute_dtype
from tritongrad.passes.loops.batch_axis import for_each_item
from tritongrad.passes.loops.parallel_in_time.affine import Recurrence, linear_step, reached_from
from tritongrad.passes.loops.parallel_in_time.time_ranges import Timeline

State: TypeAlias = Mapping[Carry, Value]
# The blocks of A, by (source, target). Row k is the target's share of the source's k-th vector.
_Matrix: TypeAlias = Mapping[tuple[Carry, Carry], Value]


class Boundaries(NamedTuple):
    starts: State  # a row for each chunk
    ends: State  # the same: what the chain expects the chunk to end with
    # For each float of the state, its greatest size at any boundary, and the greatest sum of what
    # has become of its earlier values. Errors of rounding grow as that sum does.
    largest: State
    amplified: State


def find_boundaries(recurrence: Recurrence, timeline: Timeline) -> Boundaries:
    """Emit the two loops."""
    blocks = [(x, target) for x in recurrence.state for target in reached_from(recurrence, x)]
    of_one_chunk = functools.partial(_transition, recurrence, timeline, blocks)
    transitions = for_each_item(of_one_chunk, *timeline.chunk_inputs())
    return _chain(recurrence, timeline, blocks, transitions)


def _basis(recurrence: Recurrence, source: Carry, target: Carry) -> Value:
    """One block of the identity matrix."""
    coupled = recurrence.coupled_shape(source)
    type = target.current.type.stacked(size := dims.product(coupled))
    if source is not target or size == 1:
        one = 1 if type.dtype.is_floating_point else ~0
        return build.constant(one if source is target else 0, type)
    is_diagonal = build.equal(build.iota((size, size), 0), build.iota((size, size), 1))
    vectors = build.reshape(build.cast(is_diagonal, type.dtype), (size, *coupled))
    return build.spread(vectors, type.shape, (a + 1 for a in recurrence.state[source].values()))


def _transition(
    recurrence: Recurrence,
    timeline: Timeline,
    blocks: Sequence[tuple[Carry, Carry]],
    lowest: Value,
    *xs: Value,
) -> list[Value]:
    """The `b` of each carry of the state, and then the `blocks` of `A`, for one chunk."""
    loop, count = recurrence.loop, len(recurrence.loop.carries)

    def step(index: Value, carries: Sequence[Value], items: Sequence[Value]) -> list[Value]:
        own = dict(zip(loop.carries, carries, strict=False))
        matrix = dict(zip(blocks, carries[count:], strict=True))

        def advance(targets: Sequence[Carry], *vectors: Value) -> list[Value]:
            state = own | dict(zip(targets, vectors, strict=True))
            return linear_step(loop, targets, [index, *state.values(), *items])

        nexts = timeline.body(index, carries[:count], items)[:count]
        for source in recurrence.state:
            columns = {target: x for (origin, target), x in matrix.items() if origin is source}
            nexts += for_each_item(functools.partial(advance, [*columns]), *columns.values())
        return nexts

    known = timeline.known_starts(recurrence.known, lowest)
    inits = [known.get(x) or build.zeros(x.init.type) for x in loop.carries]
    inits += [_basis(recurrence, *block) for block in blocks]
    finals = timeline.scan(step, inits, timeline.length, lowest, xs)
    return [*(finals[loop.carries.index(x)] for x in recurrence.state), *finals[count:]]


def widened(x: Value) -> Value:
    return build.cast(x, compute_dtype(x.dtype))


def _affine(recurrence: Recurrence, matrix: _Matrix, state: State, offsets: State) -> State:
    """`matrix @ state + offsets`. A carry that `state` lacks is zero."""
    totals = dict(offsets)
    for (source, target), block in matrix.items():
        if source not in state:
            continue
        if not block.dtype.is_floating_point:
            totals[target] |= build.reshape(block, ()) & state[source]
            continue
        free, places = recurrence.state[source], recurrence.state[target]
        shared = sorted(free, key=places.__getitem__)
        x, rows = state[source], [free[axis] for axis in shared]
        coupled = (axis for axis in range(x.rank) if axis not in rows)
        shape = (block.shape[0], *(x.shape[axis] for axis in rows))
        x = build.reshape(build.transpose(x, (*coupled, *rows)), shape)
        weights = build.broadcast(x, block.shape, [0, *(places[axis] + 1 for axis in shared)])
        totals[target] += build.reduce("sum", block * build.cast(weights, block.dtype), [0])
    return totals


def _chain(
    recurrence: Recurrence,
    timeline: Timeline,
    blocks: Sequence[tuple[Carry, Carry]],
    transitions: Sequence[Value],
) -> Boundaries:
    loop = build.LoopBuilder(timeline.chunks, recurrence.loop.reverse)
    inits, floats = {x: widened(x.init) for x in recurrence.state}, recurrence.floats
    first_sizes = {x: build.apply("abs", inits[x]) for x in floats}
    state, echoes = ({x: loop.carry(inits[x]) for x in carries} for carries in (inits, floats))

    def greatest_size(values: State) -> State:
        peaks = {x: loop.carry(first_sizes[x]) for x in floats}
        sizes = {x: build.apply("abs", values[x]) for x in floats}
        return {x: loop.advance(peaks[x], build.apply("max", peaks[x], sizes[x])) for x in floats}

    def stacked(values: State) -> State:
        return {x: loop.stack(build.cast(values[x], x.init.dtype)) for x in values}

    with build.block(loop.ops):
        rows = [widened(loop.scan(x)) for x in transitions]
        offsets = dict(zip(state, rows, strict=False))
        matrix = dict(zip(blocks, rows[len(state) :], strict=True))
        ends = _affine(recurrence, matrix, state, offsets)
        later_echoes = _affine(recurrence, matrix, echoes, ends)
        for currents, nexts in (state, ends), (echoes, later_echoes):
            for x, current in currents.items():
                loop.advance(current, nexts[x])
        found = Boundaries(
            stacked(state), stacked(ends), greatest_size(ends), greatest_size(later_echoes)
        )
    loop.finish()
    return found
