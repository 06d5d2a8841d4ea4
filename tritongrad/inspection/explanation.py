"""Compile a call without running it, and report what came out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tritongrad.driver.module import compiled_function
from tritongrad.inspection.compilation import Compilation
from tritongrad.inspection.report import Report


def explain(fn_or_module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Report on the call `fn_or_module(*args, **kwargs)`. It runs no kernel and needs no GPU.

    Given the result of `compile`, it describes what that would run for this call: with its
    options, and with the sizes that its earlier calls have made symbolic.
    """
    return Report(Compilation.of_call(compiled_function(fn_or_module), args, kwargs))
