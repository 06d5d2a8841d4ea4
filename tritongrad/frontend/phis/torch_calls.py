"""Finds the questions about phis among the program's calls to torch."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from tritongrad.frontend.phis import history, layout, narrow, questions
from tritongrad.frontend.staging import arguments
from tritongrad.frontend.tracer import Tracer

_TENSOR: Any = Tensor


def call(tracer: Tracer, func: Any, args: Any, kwargs: Any) -> Any:
    run = functools.partial(arguments.call, func, args, kwargs)
    if not tracer.phis.by_value:
        return run()
    result = narrow.call(tracer, func, args, kwargs, run) if tracer.phis.narrow else run()
    if func in layout.FUNCTIONS and args:
        layout.note(tracer, func, args[0], result)
    elif func == _TENSOR.requires_grad.__get__ and result and questions.is_asked_by_user():
        return history.requires_grad(tracer, args[0])
    elif func == _TENSOR.is_leaf.__get__ and not result and questions.is_asked_by_user():
        return history.is_leaf(tracer, args[0])
    return result
