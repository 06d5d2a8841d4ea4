"""Compile a call without running it, and report what came out, or say why it compiled."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tritongrad.compat.torch import torch_fakes
from tritongrad.driver.compile_history import CompileRecord
from tritongrad.driver.module import compiled_function, unwrap
from tritongrad.errors import InputError
from tritongrad.inspection.compilation import Compilation
from tritongrad.inspection.partial_report import PartialReport
from tritongrad.inspection.reachable import Reachable
from tritongrad.inspection.report import Report
from tritongrad.inspection.survey import Survey


def explain(fn_or_module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Report on the call `fn_or_module(*args, **kwargs)`. It runs no kernel and needs no GPU.

    Given the result of `compile`, it describes what that would run for this call: with its
    options, and with the sizes that its earlier calls have made symbolic.

    A call that cannot be captured whole is run once in Python, on copies, to find all its breaks
    and loops. What it saves to a file or a database is then really written. Under `fullgraph=True`
    nothing runs, and the first break is raised.
    """
    compiled = compiled_function(fn_or_module)
    try:
        return Report(Compilation.of_call(compiled, args, kwargs))
    except Exception as error:
        obstacle = compiled.fall_back(error).obstacle
        if not obstacle or obstacle.bug or _has_no_values(compiled.__wrapped__, args, kwargs):
            raise
        survey = Survey(compiled, error)
    survey.run(args, kwargs)
    name = getattr(compiled.__wrapped__, "__name__", type(compiled.__wrapped__).__name__)
    return PartialReport(name, compiled.options.target, survey)


def compilations(compiled: Callable[..., Any], /) -> list[CompileRecord]:
    """Each compilation of a compiled function or module so far, with the guard that led to it."""
    compiled = compiled.__func__ if inspect.ismethod(compiled) else compiled
    if unwrap(compiled)[1] is None:
        cause = f"compilations got a `{type(compiled).__name__}` that is not compiled"
        raise InputError(cause, "Pass what tritongrad.compile returned.")
    return [record for _, record in sorted(compiled_function(compiled).compilations().items())]


def _has_no_values(*roots: Any) -> bool:
    leaves = Reachable([("", roots)]).leaves.values()
    return any(
        isinstance(x, Tensor) and (x.is_meta or isinstance(x, torch_fakes.FakeTensor))
        for x in leaves
    )
