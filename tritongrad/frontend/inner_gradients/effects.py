"""What a call that uses autograd's API must check before it runs, and do to its tensors afterwards.

h = encoder(w)                  outside: `h` has a history that no guard can see
def f(w, h):
    grad((w * h).sum(), w)      before the call: refuse it, since `h` leads back to `w`
    h.detach_()                 after the call: detach the caller's `h`
    z = randn(3, requires_grad=True)
    return z * 2                after the call: it requires grad, although no input reaches it
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad.compat.torch.torch_autograd import has_gradient_hooks
from tritongrad.errors import CaptureError
from tritongrad.frontend.checks import emit
from tritongrad.frontend.inner_gradients.leaves import is_made_leaf, refuse_late_leaves
from tritongrad.frontend.phis import questions
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.tracer import Tracer
from tritongrad.ir import Location, Loop, Op, Value
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.analysis.derivatives import gradient_edges

# Whether a node's output of this number is computed from the tensor, by a path inside that node.
HiddenPath = Callable[[Any, int, Tensor], bool]


class HistoryQuestion(NamedTuple):
    """A gradient is taken by the input at `position`, and also flows to those at `reached`."""

    position: int
    reached: tuple[int, ...]
    others: tuple[int, ...]  # those of them that have a history
    location: Location | None

    def check(self, inputs: Sequence[Tensor], is_hidden: HiddenPath | None = None) -> None:
        x = inputs[self.position]
        if has_gradient_hooks(x):
            cause = "this gradient is taken by a tensor that has a gradient hook"
            raise CaptureError(cause, "Take it by a clone of the tensor.", self.location)
        edges = _edges_behind(inputs[i] for i in self.others)
        if is_hidden and not x.is_leaf and any(is_hidden(*edge, x) for edge in edges):
            raise CaptureError(
                "this gradient would flow from one result of an earlier compiled call to another. "
                "The results of one call do not depend on each other, so that part of it is lost",
                "Compile the loop round both calls, or take it by a clone of the tensor.",
                self.location,
            )
        if any(_is_edge_of(*edge, x) for edge in edges):
            raise CaptureError(
                "this gradient also flows through an input that was computed outside the call "
                "from the tensor that it is taken by",
                "Compute that input inside the compiled function, or pass it detached.",
                self.location,
            )


def _edges_behind(tensors: Iterable[Tensor]) -> set[tuple[Any, int]]:
    """The edges of autograd's graph that lead to `tensors`, each as (node, output number)."""
    pending: list[tuple[Any, int]] = [(x.grad_fn, x.output_nr) for x in tensors if x.grad_fn]
    edges, nodes = set[tuple[Any, int]](), set[Any]()
    while pending:
        edges.add(edge := pending.pop())
        if (node := edge[0]) not in nodes:
            nodes.add(node)
            pending += (edge for edge in node.next_functions if edge[0])
    return edges


def _is_edge_of(node: Any, number: int, x: Tensor) -> bool:
    if x.is_leaf:
        return getattr(node, "variable", None) is x
    return node is x.grad_fn and number == x.output_nr


def history_question(
    tracer: Tracer, x: Value, reached: Collection[Value], location: Location | None
) -> HistoryQuestion | None:
    """The question for a gradient by `x` that reaches `reached`, if `x` is an input."""
    inputs, source = list(tracer.inputs.values()), _stands_for(tracer, x)
    position = next((i for i, traced in enumerate(inputs) if traced.param is source), None)
    if position is None:
        return None
    found = tuple(i for i, y in enumerate(inputs) if y.param in reached and i != position)
    with tracer.paused():
        others = tuple(i for i in found if source is x and not inputs[i].real.is_leaf)
    return HistoryQuestion(position, found, others, location)


def _stands_for(tracer: Tracer, x: Value) -> Value:
    """The value that a later call may use in the place of `x`, as it would after
    `if not x.requires_grad: x = x.detach().requires_grad_()`. Otherwise `x` itself.
    """
    source = x
    while op := source.made_by("identity", "stop_gradient"):
        source = op.operands[0]
    return source if source in tracer.autograd.found_without_grad else x


def always_runs(tracer: Tracer, final: Value) -> bool:
    """Whether the loop with the result `final` is known to run at least one iteration."""
    phi = tracer.phis.by_value.get(final)
    return phi is not None and len(phi.sources) == 1


def recorded_edges(tracer: Tracer, op: Op) -> Iterator[tuple[Value, Value]]:
    """The `gradient_edges`, but none from a loop's start to its end unless it may not run."""
    carries = {carry.final: carry for carry in op.carries} if isinstance(op, Loop) else {}
    for source, target in gradient_edges(op):
        is_last = target in carries and always_runs(tracer, target)
        yield carries[target].next if is_last else source, target


class AutogradEffects(NamedTuple):
    questions: Sequence[HistoryQuestion]
    detached: Sequence[int]  # the inputs that the call detaches in place
    recorded: Sequence[int]  # the results that are computed from a leaf that the call made

    def check(self, inputs: Sequence[Tensor], is_hidden: HiddenPath) -> None:
        for question in self.questions:
            question.check(inputs, is_hidden)

    def apply(self, inputs: Sequence[Tensor], results: list[Tensor]) -> None:
        for x in (inputs[i] for i in self.detached):
            x.requires_grad_(False) if x.is_leaf else x.detach_()
        for i in self.recorded:
            if not results[i].requires_grad:
                with torch.enable_grad():  # as eagerly, backward ends at a leaf that nobody holds
                    results[i] = results[i] - results[i].new_zeros(()).requires_grad_()


def summary(
    tracer: Tracer, asked: Sequence[HistoryQuestion], results: Sequence[Value]
) -> AutogradEffects | None:
    """The effects of the finished trace, or None if it has none."""
    refuse_late_leaves(tracer)
    record = tracer.autograd
    detached = [i for i, key in enumerate(tracer.inputs) if key in record.detached_inputs]
    from_leaves = _dependents(tracer, record.leaves)
    recorded = [i for i, x in enumerate(results) if x in from_leaves]
    effects = AutogradEffects(list(dict.fromkeys(asked)), detached, recorded)
    return effects if any(effects) else None


def _dependents(tracer: Tracer, values: Collection[Value]) -> set[Value]:
    ops = tracer.root.ops if values else ()
    return dataflow.dependents(ops, values, lambda op: recorded_edges(tracer, op))


def is_returned_leaf(tracer: Tracer, x: Tensor, returned: Iterable[Tensor]) -> bool:
    """Whether `x`, one of the `returned` tensors, is a leaf that the call has made."""

    def is_leaf(y: Tensor) -> bool:
        return is_made_leaf(tracer, y) and not tracer.storage(y).is_input

    found = questions.origins(tracer, x, is_leaf)[0] if tracer.new_leaves else []
    if not any(map(is_leaf, found)):
        return False
    others = {tracer.storage(y).value for y in returned if y is not x}
    if not all(map(is_leaf, found)) or others & _dependents(tracer, [tracer.alias(x).read()]):
        raise CaptureError(
            "the function returns a tensor that it made require grad, and others may depend on it",
            "Return it detached, or make it outside and pass it in.",
        )
    return True


def refuse_listed_leaves(tracer: Tracer, sites: frozenset[LoopSite]) -> None:
    """The call returns a list from the loops at `sites`. Its items are rows, and not leaves."""

    def is_leaf(x: Tensor) -> bool:
        return is_made_leaf(tracer, x) and not tracer.storage(x).is_input

    items = tracer.phis.appended if tracer.new_leaves else ()
    if any(is_leaf(y) for x in items for y in questions.origins(tracer, x, is_leaf)[0]):
        cause = "the function returns a list, and a loop collects tensors that it made require grad"
        emit.refuse(cause, "Append them detached, or return their stack.", sites)


def as_leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_()
