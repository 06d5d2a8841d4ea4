"""What the condition of a user's check comes to, in the form that costs a kernel least."""

from __future__ import annotations

import torch
from torch import Tensor

from tritongrad.compat.torch import torch_modes
from tritongrad.frontend.checks import emit
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Op, Value, build, dims
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.interpreter.tensors import Interpreter
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import Trait, can_fault, has_trait
from tritongrad.ir.rewrite import Rewriter

_MOST_OPS, _MOST_ELEMENTS = 64, 2**16  # to evaluate during capture


def witnesses(condition: Value, wanted: bool) -> list[Value]:
    """Tensors of which some element is true exactly if some element of `condition` is `wanted`.

        not (x > 0).all() or y.isnan().any()        has the witnesses        ~(x > 0), y.isnan()

    The condition waits for all rows of `x`. With its witnesses, each row can be counted alone.
    """
    if op := condition.op:
        if op.name == "not":
            return witnesses(op.operands[0], not wanted)
        if op.name == ("or" if wanted else "and"):
            return [x for operand in op.operands for x in witnesses(operand, wanted)]
        if op.name == "reshape":
            return witnesses(op.operands[0], wanted)
        if wanted and (tested := _operand_of_any(op)):
            return witnesses(tested, True)
        if op.name == "cond" and (found := _of_short_circuit(op, condition, wanted)):
            return found
    return [condition if wanted else ~condition]


def _operand_of_any(op: Op) -> Value | None:
    """`x`, if `op` is the end of `x.any()`, which is `0 < sum(int(x))`."""
    if op.name != "lt" or op.operands[0].constant != 0:
        return None
    total = op.operands[1].made_by("reduce")
    cast = total.operands[0].made_by("cast") if total and total.attrs["kind"] == "sum" else None
    is_count = cast and cast.operands[0].dtype == torch.bool and cast.result.dtype.itemsize >= 4
    return cast.operands[0] if cast and is_count else None


def _of_short_circuit(cond: Op, result: Value, wanted: bool) -> list[Value] | None:
    """The witnesses of `a or b`, or of its like, if `b` is safe to compute whatever `a` is."""
    position, (test,) = cond.results.index(result), cond.operands
    for when in (True, False):
        decided, other = cond.regions[:: 1 if when else -1]
        if decided.results[position].constant is wanted:
            ops = dataflow.producers(other.ops, [other.results[position]])
            if not any(can_fault(op) or op.name == "extern" for op in walk(ops)):
                (copy := Rewriter()).run(ops)
                return witnesses(test, when) + witnesses(copy[other.results[position]], wanted)
    return None


def is_never(condition: Value, wanted: bool) -> bool:
    """Whether constants alone show that `condition` is not `wanted`."""
    with build.block():
        return all(map(_is_all_false, witnesses(condition, wanted)))


def _is_all_false(condition: Value) -> bool:
    if (bounds := emit.known_ranges().of(condition)).is_point:
        return not bounds.low
    tracer = active()
    known = {x.param: x.real for key, x in tracer.inputs.items() if key in tracer.literals}
    seen: set[Value] = set()

    def follows(x: Value) -> bool:
        seen.add(x)
        return len(seen) <= _MOST_OPS

    with torch_modes.without_modes(), torch_modes.without_overrides():
        for op in dataflow.ancestors([condition], follows):
            if op.name != "size" and (value := _evaluated(op, known)) is not None:
                known[op.result] = value
        return condition in known and not known[condition].any()


def _evaluated(op: Op, known: dict[Value, Tensor]) -> Tensor | None:
    """The result of `op`, if known. A 0-d tensor stands for any number of equal elements."""
    if len(op.results) != 1 or op.regions or can_fault(op) or op.name == "extern":
        return None
    if op.name == "constant":
        return torch.tensor(op.attrs["value"], dtype=op.result.dtype, device="cpu")
    if op.name == "gradients" or not all(x in known for x in op.operands):
        return None
    operands, run = [known[x] for x in op.operands], Interpreter(torch.device("cpu"))
    if any(x.device.type != "cpu" for x in operands):
        return None
    if operands and not any(x.ndim for x in operands):
        is_sum_of_zeros = op.name == "reduce" and op.attrs["kind"] == "sum" and not operands[0]
        if is_sum_of_zeros or has_trait(op, Trait.VIEW, Trait.IDENTITY):
            return operands[0]
        if has_trait(op, Trait.ELEMENTWISE):
            return run.primitive(op, *operands)
    types = [x.type for x in (*op.operands, op.result)]
    if op.sizes or any(x.symbols or dims.estimate(x.numel) > _MOST_ELEMENTS for x in types):
        return None
    return run.primitive(op, *(known[x].expand(run.shape(x)) for x in op.operands))
