"""Captures TorchScript code through the ops that it runs.

That works only until TorchScript optimizes the code, which it does after a few calls. From then on
the code detaches its inputs and supplies its own backward, which capture cannot see, so it is
refused.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from tritongrad.compat.torch import torch_autograd, torch_modes, torch_tensors
from tritongrad.errors import CaptureError
from tritongrad.frontend.trace.tracer import Tracer


@contextlib.contextmanager
def unoptimized(tracer: Tracer) -> Iterator[None]:
    with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        yield
    with torch_modes.without_overrides():
        bases = (x for x in tracer.tensors() if not torch_tensors.is_view(x))
        nodes = [x.grad_fn.name() for x in bases if x.grad_fn]
    if any(map(torch_autograd.is_torchscript_node, nodes)):
        cause = "the function calls TorchScript code, which has given itself a backward of its own"
        raise CaptureError(cause, "Call the Python function or module that was scripted.")
