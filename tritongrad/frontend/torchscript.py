"""TorchScript code is captured by the ops that it runs, as long as it has not been optimized.

After a few calls it detaches its inputs and brings a backward of its own, which capture cannot see.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from tritongrad import torch_internals
from tritongrad.errors import CaptureError
from tritongrad.frontend.tracer import Tracer


@contextlib.contextmanager
def unoptimized(tracer: Tracer) -> Iterator[None]:
    with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        yield
    with torch_internals.plain_calls():
        bases = (x for x in tracer.tensors() if not torch_internals.is_view(x))
        nodes = [x.grad_fn.name() for x in bases if x.grad_fn]
    if any(node.endswith("DifferentiableGraphBackward") for node in nodes):
        cause = "the function calls TorchScript code, which has given itself a backward of its own"
        raise CaptureError(cause, "Call the Python function or module that was scripted.")
