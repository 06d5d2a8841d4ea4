"""Leaves to Python a step whose gradient would be wrong once it is given its own results.

    def step(q, p):
        (g,) = torch.autograd.grad(energy(q, p), q, create_graph=True)
        q = q + p
        return q, p - g * q         the new `p` is computed from the new `q`

    step(*step(q, p))               eagerly, the second gradient also flows from that `p` to `q`

The results of a compiled call do not depend on each other. The second call notices that a path is
missing, but cannot bring it back. So it is the first call that must run in Python.
"""

from __future__ import annotations

import itertools

from tritongrad.errors import CaptureError
from tritongrad.frontend.capture import Captured
from tritongrad.ir import Value
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.analysis.derivatives import gradient_edges
from tritongrad.passes.autodiff.connectivity.result_dependences import result_dependences


def refuse_feedback(captured: Captured) -> None:
    """Raise if two dependent results could come back as two inputs that one gradient reaches."""
    effects = captured.autograd
    if not effects or not (questions := [x for x in effects.questions if x.reached]):
        return
    function = captured.function
    params, results = function.params[captured.size_count :], function.results
    is_set = [x.requires_grad or i in captured.new_leaves for i, x in enumerate(captured.inputs)]
    wrt = [*itertools.compress(params, is_set)]
    tracked = dataflow.dependents(function.ops, wrt, gradient_edges)
    tracked.update(results[j] for j in effects.recorded)
    for j, dependents in result_dependences(function, [x in tracked for x in results]).items():
        for question in (x for x in questions if _fits(results[j], params[x.position])):
            if any(_fits(results[k], params[i]) for k in dependents for i in question.reached):
                raise CaptureError(
                    "if this function is given its own results, this gradient also flows from one "
                    "of them to another, and the results of a compiled call have no such path",
                    "Take it by a clone of the tensor. If it is never given them, use fullgraph.",
                    question.location,
                )


def _fits(result: Value, param: Value) -> bool:
    """Whether `result` may have the dtype and shape of `param`."""
    if result.dtype != param.dtype or result.rank != param.rank:
        return False
    pairs = zip(result.shape, param.shape, strict=True)
    return all(m == n for m, n in pairs if isinstance(m, int) and isinstance(n, int))
