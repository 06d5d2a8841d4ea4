"""Requires a region, or the function, to leave torch's modes as it found them.

    if x.sum() > 0:
        torch.set_grad_enabled(False)       refused
    y = x * w

A region is traced once, however often it will run. A switch that outlived it would apply to all
that follows, even on the calls that do not take the branch.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import torch

from tritongrad.errors import CaptureError
from tritongrad.frontend.trace.torch_settings import PROCESS_MODES, GlobalSetting
from tritongrad.frontend.trace.tracer import Tracer

_THREAD_MODES = (
    GlobalSetting("grad mode", torch.is_grad_enabled, torch.set_grad_enabled, ()),
    *(
        GlobalSetting(
            "autocast", functools.partial(get, device), functools.partial(put, device), ()
        )
        for device in ("cpu", "cuda")
        for get, put in (
            (torch.is_autocast_enabled, torch.set_autocast_enabled),
            (torch.get_autocast_dtype, torch.set_autocast_dtype),
        )
    ),
)


@contextlib.contextmanager
def preserved(tracer: Tracer, what: str) -> Iterator[None]:
    """Switch back any mode that the block leaves switched, and refuse that unless it has raised.

    `what` names the block in the message.
    """
    with tracer.paused():
        before = [(mode, mode.get()) for mode in (*_THREAD_MODES, *PROCESS_MODES)]
    try:
        yield
    finally:
        with tracer.paused():
            changed = [(mode, old) for mode, old in before if _is_switched(tracer, mode, old)]
        for mode, old in changed:
            mode.put(old)
    if changed:
        cause = f"{what} changes {changed[0][0].label} and does not restore it"
        raise CaptureError(cause, "Change it in a `with` block, or restore it afterwards.")


def _is_switched(tracer: Tracer, mode: GlobalSetting, old: object) -> bool:
    """Whether this thread has switched `mode`. Other threads may switch the process-wide ones."""
    if mode in PROCESS_MODES and tracer.global_state:
        return tracer.global_state.has_changed(mode, old)
    return bool(mode.get() != old)
