"""Routes the torch calls that ask about a phi, such as `x.requires_grad`, to frontend/phis."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from tritongrad.frontend.intercept import scalar_arguments
from tritongrad.frontend.phis import broadcasts, history, memory_layout, questions
from tritongrad.frontend.trace.tracer import Tracer

_TENSOR: Any = Tensor


def call(tracer: Tracer, func: Any, args: Any, kwargs: Any) -> Any:
    run = functools.partial(scalar_arguments.call, func, args, kwargs)
    if func == _TENSOR.requires_grad.__get__ and not run() and questions.is_asked_by_user():
        tracer.autograd.found_without_grad.add(tracer.storage(args[0]).value)
    if not tracer.phis.by_value:
        return run()
    result = broadcasts.call(tracer, func, args, kwargs, run) if tracer.phis.broadcasted else run()
    if func in memory_layout.FUNCTIONS and args:
        memory_layout.note(tracer, func, args[0], result)
    elif func == _TENSOR.requires_grad.__get__ and result and questions.is_asked_by_user():
        return history.requires_grad(tracer, args[0])
    elif func == _TENSOR.is_leaf.__get__ and not result and questions.is_asked_by_user():
        return history.is_leaf(tracer, args[0])
    return result
