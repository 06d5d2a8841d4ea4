"""Torch's fake tensors, which have shapes, dtypes and devices but no values."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator

from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

__all__ = ["FakeTensor", "FakeTensorMode"]

# What an operator raises on fake tensors if its result, or its result's shape, needs real values.
DATA_DEPENDENT = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
# What it raises if nobody has told torch the shape of its result.
NO_FAKE_KERNEL = (
    fake_tensor.UnsupportedOperatorException,
    fake_tensor.UnsupportedFakeTensorException,
)
# The attribute by which torch makes a fake tensor pass for an `nn.Parameter`.
PARAMETER_MARK = "_is_param"


@contextlib.contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """On this thread, stop fake tensors from logging a traceback for each error that they raise."""
    logger, thread = logging.getLogger(fake_tensor.__name__), threading.get_ident()

    def is_from_another_thread(_: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    logger.addFilter(is_from_another_thread)
    try:
        yield
    finally:
        logger.removeFilter(is_from_another_thread)
