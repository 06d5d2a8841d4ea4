"""Recognises a loop whose state is much larger than the rows that it reads and writes.

    for u, b, c in zip(us, bs, cs):                  u and y are [channels]
        h = decay * h + u[:, None] * b               b and c are [16]
        ys.append((h * c).sum(-1))                   h is [channels, 16]

Its states are cheaper to compute again than to store, so it runs in chunks of a few steps. Autodiff
tapes one state for each chunk, and on a GPU an iteration of its kernel takes a whole chunk.
"""

from __future__ import annotations

from typing import NamedTuple

import networkx

from tritongrad.ir import Carry, Loop, Op, Value, dims
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.ops import Trait, axis_links, has_trait
from tritongrad.tuning import Tuning


class Recurrence(NamedTuple):
    """Carries that depend on one another, and the ops that lead from them back to them."""

    carries: list[Carry]
    ops: list[Op]


def recurrences(loop: Loop) -> list[Recurrence]:
    """Each comes after those that it reads. No other op has to wait for the previous iteration."""
    ops, graph = loop.body.ops, networkx.DiGraph()
    reached = [dataflow.dependents(ops, [carry.current]) for carry in loop.carries]
    graph.add_nodes_from(range(len(reached)))
    for i, values in enumerate(reached):
        graph.add_edges_from((i, j) for j, x in enumerate(loop.carries) if x.next in values)
    groups, found = networkx.condensation(graph), []
    for group in networkx.topological_sort(groups):
        members = sorted(groups.nodes[group]["members"])
        carries = [loop.carries[i] for i in members]
        producers = dataflow.producers(ops, [carry.next for carry in carries])
        values = set().union(*(reached[i] for i in members))
        found.append(Recurrence(carries, [x for x in producers if values.intersection(x.results)]))
    return found


def stays_in_place(op: Op) -> bool:
    """Whether `op` only combines, repeats or reduces elements, and moves none along an axis."""
    if op.regions or has_trait(op, Trait.MAY_FAULT, Trait.SHIFTS):
        return False
    if has_trait(op, Trait.VIEW):
        linked, shape = axis_links(op, 0), op.operands[0].shape
        return all(axis in linked for axis, size in enumerate(shape) if size != 1)
    return op.name == "reduce" or has_trait(op, Trait.ELEMENTWISE, Trait.IDENTITY, Trait.GENERATOR)


def elements(x: Value) -> int:
    return dims.estimate(x.type.numel)


def largest_carry(*loops: Loop) -> Value:
    carries = (carry.current for loop in loops for carry in loop.carries)
    return max(carries, key=elements)


def has_large_state(loop: Loop, tuning: Tuning, least_bytes: int) -> bool:
    """Whether the state is large, and the states of all iterations come to `least_bytes`."""
    if loop.count or not loop.carries or dims.estimate(loop.trips) < 2 * tuning.chunk_steps:
        return False
    state = largest_carry(loop).type
    rows = [elements(item) for _, item in (*loop.xs, *loop.ys)]
    least = max(tuning.large_state_ratio * max(rows, default=0), tuning.large_state_elements)
    is_long = dims.estimate(state.nbytes * loop.trips) >= least_bytes
    return is_long and dims.estimate(state.numel) >= least


def has_fixed_shapes(loop: Loop) -> bool:
    """Whether no size in the body differs from one iteration to the next."""
    return all(loop.body.defined.isdisjoint(op.sizes) for op in loop.body.ops)


def has_simple_recurrences(loop: Loop, tuning: Tuning) -> bool:
    """Whether a step is a few ops, which a thread can do on its own part of the state."""
    if not has_fixed_shapes(loop):
        return False
    ops = [op for recurrence in recurrences(loop) for op in recurrence.ops]
    work = [op for op in ops if not has_trait(op, Trait.VIEW, Trait.IDENTITY)]
    state = max((elements(carry.current) for carry in loop.carries), default=0)
    if any(elements(x) > state for op in work for x in op.results):  # as between all pairs
        return False
    return all(map(stays_in_place, ops)) and len(work) <= tuning.max_chunked_ops
