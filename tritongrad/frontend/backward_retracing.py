"""Traces the custom backwards of a captured function again, after a change to what they read.

custom_gradients/backward_reads.py says when that happens. The forward ops stay as they are, and
only the regions of the `custom_gradient` ops are replaced.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad.compat.torch import torch_fakes
from tritongrad.errors import CaptureError
from tritongrad.frontend.custom_gradients.backward_reads import ApplySite, BackwardReads, Hole
from tritongrad.frontend.custom_gradients.custom_backward import (
    Application,
    Context,
    backward_of,
    raised_by_backward,
)
from tritongrad.frontend.intercept.interception import recording
from tritongrad.frontend.retries import Varying, until_captured
from tritongrad.frontend.scalars.sizes_as_ints import disguised
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.state.paths import AccessPath
from tritongrad.frontend.state.snapshot import Snapshot
from tritongrad.frontend.trace.decisions import Decisions
from tritongrad.frontend.trace.input_shapes import InputShapes
from tritongrad.frontend.trace.records import CallContext
from tritongrad.frontend.trace.torch_settings import GlobalState
from tritongrad.frontend.trace.tracer import Tracer
from tritongrad.ir import Function, Op, Value, build
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import custom_parts
from tritongrad.ir.rewrite import Rewriter

_REMEDY = "Set it before the call, or keep it in `ctx`."


class Retraced(NamedTuple):
    function: Function  # its last parameters are the `inputs`
    inputs: Sequence[Tensor]  # what the backwards now find in the roots
    paths: Sequence[AccessPath]


def changed(reads: BackwardReads, label: str, why: str) -> CaptureError:
    """The error for a change to `label` that cannot be followed, for the reason `why`."""
    op, site = next(iter(reads.sites.items()))
    is_alone = all(x.name == site.name for x in reads.sites.values())
    reader = f"{site.name}.backward" if is_alone else "a custom backward"
    cause = f"`{label}`, which {reader} reads, has changed since forward, and {why}"
    return CaptureError(cause, _REMEDY, op.location)


def retrace(function: Function, reads: BackwardReads, roots: Sequence[Any], label: str) -> Retraced:
    """Trace the backwards of `function` on the current `roots`. `label` names what has changed."""
    if any(op.name == "gradients" for op in walk(function.ops)):
        raise changed(reads, label, "`gradients` has used it already")
    if not all(site.template for site in reads.sites.values()):
        raise changed(reads, label, "its context holds an object that cannot be copied")
    state, global_state = Snapshot([]), GlobalState()
    for i, root in enumerate(roots):
        state.add_root(i, "", root)

    def new_tracer(shapes: InputShapes, decisions: Decisions) -> Tracer:
        tracer = Tracer(
            shapes=shapes, global_state=global_state, decisions=decisions, call=CallContext(state)
        )
        tracer.sizes.min_data_dependent = 2
        return tracer

    def attempt(tracer: Tracer) -> Retraced:
        with (
            global_state.preserved(),
            torch.inference_mode(False),
            torch.enable_grad(),
            build.block(),
            recording(tracer),
            state.recording(),
        ):
            ops = {op: _retraced(tracer, op, x, reads, roots) for op, x in reads.sites.items()}
        if tracer.refusal:
            raise tracer.refusal
        inputs = list(tracer.inputs.values())
        if tracer.seed or any(isinstance(x.real, torch_fakes.FakeTensor) for x in inputs):
            raise changed(reads, label, "it draws random numbers, or finds a tensor of the call's")
        params = [*function.params, *(x.param for x in inputs)]
        longer = Function(params, function.ops, function.results, function.name)
        return Retraced(_Replacer(ops).function(longer), [x.real for x in inputs], state.paths)

    try:
        return until_captured(new_tracer, attempt, Varying({}))
    except CaptureError as error:  # backward is running, so this is when eager's would raise
        raise raised_by_backward(error) or error from None


def _retraced(
    tracer: Tracer, op: Op, site: ApplySite, reads: BackwardReads, roots: Sequence[Any]
) -> Op:
    def fill(hole: Hole) -> Any:
        renamed, sizes = reads.renamed, tracer.sizes
        if hole.kind is Tensor and hole.device:
            return tracer.wrap(renamed[hole.content], hole.device)
        if hole.kind is torch.Size:
            return disguised(torch.Size(sizes.shape(map(renamed.dim, hole.content))))
        if hole.kind is torch.SymInt:
            return disguised(sizes.size(renamed.dim(hole.content)))
        return (
            SymbolicScalar(renamed[hole.content])
            if hole.kind is SymbolicScalar
            else roots[hole.content]
        )

    assert site.template
    rule, members, outputs = site.template.unflatten([*map(fill, site.holes)])
    rule, ctx = backward_of(rule) if isinstance(rule, type) else rule, Context.of(members)
    inputs = dict(zip(site.positions, custom_parts(op)[1], strict=True))
    applied = Application(tracer, site.name, rule, ctx, inputs, outputs, site.tracked)
    with build.at(op.location):
        region = applied.backward()
    return Op(
        op.name,
        op.operands,
        [Value(x.type) for x in op.results],
        applied.attrs,
        [region],
        op.location,
    )


class _Replacer(Rewriter):
    def __init__(self, ops: dict[Op, Op]) -> None:
        super().__init__()
        self.ops = ops

    def visit(self, op: Op) -> Sequence[Value]:
        return self.copy(self.ops.get(op, op))
