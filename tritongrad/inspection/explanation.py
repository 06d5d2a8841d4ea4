"""Compile a call without running it, and report what came out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tritongrad.inspection.compilation import compile_call
from tritongrad.inspection.report import Report
from tritongrad.options import Options
from tritongrad.runtime.module import unwrap


def explain(fn_or_module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Report on the call `fn_or_module(*args, **kwargs)`. It runs no kernel and needs no GPU.

    Given the result of `compile`, it uses that one's options.
    """
    fn, options = unwrap(fn_or_module)
    return Report(compile_call(fn, args, kwargs, options or Options()))
