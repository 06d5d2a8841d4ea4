"""Compile a call without running it, and report what came out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tritongrad.compat.torch import torch_fakes
from tritongrad.driver.module import compiled_function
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
    and loops. Under `fullgraph=True` the first break is raised instead.
    """
    compiled = compiled_function(fn_or_module)
    try:
        return Report(Compilation.of_call(compiled, args, kwargs))
    except Exception as error:
        obstacle = compiled.fall_back(error).obstacle
        if not obstacle or obstacle.bug or _has_no_values(compiled.__wrapped__, args, kwargs):
            raise
    survey = Survey(compiled, obstacle)
    survey.run(args, kwargs)
    name = getattr(compiled.__wrapped__, "__name__", type(compiled.__wrapped__).__name__)
    return PartialReport(name, compiled.options.target, survey)


def _has_no_values(*roots: Any) -> bool:
    leaves = Reachable([("", roots)]).leaves.values()
    return any(
        isinstance(x, Tensor) and (x.is_meta or isinstance(x, torch_fakes.FakeTensor))
        for x in leaves
    )
