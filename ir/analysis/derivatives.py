"""Where gradients flow, and the `gradients` op, which asks for them in the middle of a program."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tritongrad.ir import build
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.nodes import Function, Op, Value, walk
from tritongrad.ir.ops import OperandRef, custom_parts
from tritongrad.ir.types import is_differentiable

DEFAULT_GROUP = 8


def is_reverse_only(op: Op) -> bool:
    """Whether forward mode passes tangents straight through `op`, as it does for `no_grad`."""
    return op.name in ("stop_gradient", "custom_gradient") and op.attrs.get("reverse_only", False)


def gradient_edges(op: Op, forward_mode: bool = False) -> Iterator[tuple[Value, Value]]:
    """The paths that torch's autograd would record, even those along which only zeros flow."""
    edges = dataflow.data_edges(op)
    if forward_mode and is_reverse_only(op):
        return iter([(op.operands[0], op.result)])
    if op.name == "stop_gradient":
        return iter(())
    if op.name == "custom_gradient":
        edges = ((x, result) for x in custom_parts(op)[1] for result in op.results)
    return ((source, target) for source, target in edges if is_differentiable(target.dtype))


def sent_edges(op: Op) -> Iterator[tuple[Value, Value]]:
    """The `gradient_edges`, without the inputs for which a custom backward returns None."""
    if op.name != "custom_gradient" or "ignored" not in op.attrs:
        return gradient_edges(op)
    inputs = [x for i, x in enumerate(custom_parts(op)[1]) if i not in op.attrs["ignored"]]
    return ((source, target) for source, target in gradient_edges(op) if source in inputs)


def read_by_custom_gradients(function: Function) -> set[int]:
    """The positions of the parameters on which the values that a custom backward reads depend.

    A second derivative can reach those parameters even if the first does not.
    """
    custom = [op for op in walk(function.ops) if op.name == "custom_gradient"]
    reached = dataflow.sources(function.ops, function.results, gradient_edges) if custom else set()
    read = [x for op in custom if reached.intersection(op.results) for x in op.regions[0].captures]
    found = dataflow.sources(function.ops, read, gradient_edges) if read else set()
    return {i for i, x in enumerate(function.params) if x in found}


def first_order_edges(op: Op) -> Iterator[tuple[Value, Value]]:
    """The `sent_edges`, but none through `gradients`, whose results may not depend on a `wrt`."""
    return iter(()) if op.name == "gradients" else sent_edges(op)


class Request(NamedTuple):
    """The operands of a `gradients` op.

    It asks for the gradients of `ys`, whose cotangents are `seeds`, with respect to each of `wrt`.
    No gradient flows through `stops`.
    """

    ys: Sequence[Value]
    seeds: Sequence[Value]
    wrt: Sequence[Value]
    stops: Sequence[Value] = ()

    def emit(
        self,
        group: int = DEFAULT_GROUP,
        weights_first: bool = True,
        zero_means_unused: bool = False,
    ) -> Sequence[Value]:
        """Append the op. Its definition in `ops/markers.py` explains these attributes."""
        operands = list(dict.fromkeys(x for values in self for x in values))
        refs = {
            name: tuple(OperandRef(operands.index(x)) for x in values)
            for name, values in self._asdict().items()
        }
        attrs = {**refs, "group": group, "weights_first": weights_first}
        attrs |= {"zero_means_unused": True} if zero_means_unused else {}
        attrs |= {"forward": True} if self.is_forward else {}
        return build.emit("gradients", operands, [x.type for x in self.answered], attrs)

    @property
    def is_forward(self) -> bool:
        return False

    @property
    def answered(self) -> Sequence[Value]:
        """The values for each of which the op has a result."""
        return self.ys if self.is_forward else self.wrt

    @staticmethod
    def of(op: Op) -> Request:
        return (TangentRequest if op.attrs.get("forward") else Request)(
            *([op.operands[ref.position] for ref in op.attrs[name]] for name in Request._fields)
        )

    def edges(self, op: Op) -> Iterator[tuple[Value, Value]]:
        return (edge for edge in gradient_edges(op, self.is_forward) if edge[1] not in self.stops)

    def path(self) -> list[Op]:
        """The ops, of this block and those around it, on the way from `wrt` to `ys`, in order."""
        ops = _ancestors(self.ys, self.stops)
        active = dataflow.dependents(ops, self.wrt, self.edges)
        return [op for op in ops if not active.isdisjoint(op.results)]

    def reached(self) -> set[Value]:
        """Every value that gets a gradient from `ys`."""
        return dataflow.sources(_ancestors(self.ys, self.stops), self.ys, self.edges)


class TangentRequest(Request):
    """A request in forward mode: for the tangents of `ys`, given `seeds` as those of `wrt`."""

    @property
    def is_forward(self) -> bool:
        return True


def _ancestors(values: Sequence[Value], stops: Collection[Value]) -> list[Op]:
    return dataflow.ancestors(values, lambda value: value not in stops)
