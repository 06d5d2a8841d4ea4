"""Lets Ctrl-C stop a GPU kernel whose `while` never ends.

Python runs no signal handler while CUDA blocks it, and CUDA cannot cancel a kernel. So such a
kernel reads a flag in device memory every so often, and the host waits for it by polling. If a
signal handler raises meanwhile, the host sets the flag, waits for the kernel to end, and raises the
exception again. The unfinished results never reach the caller. A handler that does not raise leaves
the loop running, as it would an eager one.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

import torch
from torch import Tensor

_SPIN_SECONDS = 0.005  # a shorter kernel would be delayed noticeably by a sleep
_LONGEST_SLEEP = 0.01

_NEVER_SET = torch.zeros((), dtype=torch.int32, device="cpu")


class _StopFlag:
    """Everything needed to set the flag is made in advance, as an allocation could wait for the
    kernel.
    """

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.tensor = _NEVER_SET.to(device, copy=True)
        self.one = torch.ones_like(_NEVER_SET).pin_memory()
        # Torch hands out streams from a pool, so one of these two may be the kernel's own.
        self.streams = [torch.cuda.Stream(device, priority=-1) for _ in range(2)]

    def set(self, busy: torch.cuda.Stream) -> None:
        """A copy on another stream goes ahead while the kernel runs."""
        with torch.cuda.stream(next(x for x in self.streams if x != busy)):
            self.tensor.copy_(self.one)


class _OwnFlags(threading.local):
    """Each thread has its own flags, so that stopping its loop does not stop another thread's."""

    def __init__(self) -> None:
        self.by_device: dict[torch.device, _StopFlag] = {}


_flags = _OwnFlags()


def interruptible(device: torch.device) -> contextlib.AbstractContextManager[Tensor]:
    """A block that yields the stop flag for one launch, and waits for that launch at its end."""
    if device.type == "cpu":  # Triton's interpreter is Python, which signals reach anyway
        return contextlib.nullcontext(_NEVER_SET)
    if torch.cuda.is_current_stream_capturing():  # a graph can hold no wait
        return contextlib.nullcontext(torch.zeros_like(_NEVER_SET, device=device))
    return watching(device)


@contextlib.contextmanager
def watching(device: torch.device) -> Iterator[Tensor]:
    if device not in _flags.by_device:
        _flags.by_device[device] = _StopFlag(device)
    flag, stream = _flags.by_device[device], torch.cuda.current_stream(device)
    try:
        yield flag.tensor
        _wait_for(stream)
    except BaseException:
        del _flags.by_device[device]  # it stays set, so no later launch may get it
        flag.set(stream)
        stream.synchronize()
        raise


def _wait_for(stream: torch.cuda.Stream) -> None:
    done, start = stream.record_event(), time.perf_counter()
    while not done.query():
        if (waited := time.perf_counter() - start) > _SPIN_SECONDS:
            time.sleep(min(waited / 100, _LONGEST_SLEEP))
