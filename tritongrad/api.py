"""`compile`, the front door."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch

from tritongrad.driver.compiled import CompiledFunction
from tritongrad.driver.module import compile_module, unwrap
from tritongrad.errors import OptionError
from tritongrad.options import Options, rejects_unknown_options

F = TypeVar("F", bound=Callable[..., Any])


@overload
def compile(
    fn_or_module: F,
    *,
    target: str = ...,
    fullgraph: bool = ...,
    dynamic: bool | None = ...,
    checkpoint: str | int = ...,
    mode: str | None = ...,
    parallel_in_time: bool = ...,
) -> F: ...


@overload
def compile(
    *,
    target: str = ...,
    fullgraph: bool = ...,
    dynamic: bool | None = ...,
    checkpoint: str | int = ...,
    mode: str | None = ...,
    parallel_in_time: bool = ...,
) -> Callable[[F], F]: ...


@rejects_unknown_options
def compile(
    fn_or_module: Callable[..., Any] | None = None,
    *,
    target: str = "auto",
    fullgraph: bool = False,
    dynamic: bool | None = None,
    checkpoint: str | int = "auto",
    mode: str | None = None,
    parallel_in_time: bool = True,
) -> Any:
    """Compile a function or module, and its gradient. Also a decorator, with or without options.

    Args:
        target: "triton", "cpu" (native code), "reference" (the IR's interpreter), or "auto" to
            choose by device. "triton:sm_80" or "triton:gfx942" plans for that architecture.
        fullgraph: raise CaptureError for what cannot be compiled, instead of running the call in
            Python with each loop compiled on its own.
        dynamic: None makes a size symbolic once it has changed. True makes every size of the
            arguments symbolic from the start, and False compiles for each shape.
        checkpoint: what loops save for backward: "auto" (the fewest bytes that avoid repeating
            matmuls and reductions), "state" (only their carries), "sqrt" (about the square root of
            the number of iterations, in carries) or a number of carries.
        mode: as in `torch.compile`. "reduce-overhead" allows CUDA graphs and grid barriers.
            "max-autotune" also times the candidate plans on the device, and keeps the fastest.
            "max-autotune-no-cudagraphs" only does the timing. None is "default", which does none
            of this.
        parallel_in_time: whether a long loop that is linear in its state may run in chunks, all at
            once. That reorders its arithmetic.
    """
    options = Options(target, fullgraph, dynamic, checkpoint, mode, parallel_in_time)
    return (
        functools.partial(_compile, options=options)
        if fn_or_module is None
        else _compile(fn_or_module, options)
    )


def _compile(fn: Any, options: Options) -> Any:
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(_compile(fn.__func__, options))
    if not callable(fn):
        cause = f"compile takes a function or a module, but got {type(fn).__name__} {fn!r:.40}"
        raise OptionError(cause, "Pass options by keyword, as in compile(fn, target='triton').")
    fn, _ = unwrap(fn)
    return (
        compile_module(fn, options)
        if isinstance(fn, torch.nn.Module)
        else CompiledFunction(fn, options)
    )
