"""Torch's modes, which a region must leave as it found them.

A region is traced once, whether it then runs once, often or not at all. So a switch inside it would
act on all that follows, even where the branch is not taken.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import torch

from tritongrad.errors import CaptureError
from tritongrad.frontend.global_state import PROCESS_MODES, Setting
from tritongrad.frontend.tracer import Tracer

_THREAD_MODES = (
    Setting("grad mode", torch.is_grad_enabled, torch.set_grad_enabled, ()),
    *(
        Setting("autocast", functools.partial(get, device), functools.partial(put, device), ())
        for device in ("cpu", "cuda")
        for get, put in (
            (torch.is_autocast_enabled, torch.set_autocast_enabled),
            (torch.get_autocast_dtype, torch.set_autocast_dtype),
        )
    ),
)


@contextlib.contextmanager
def kept(tracer: Tracer, what: str) -> Iterator[None]:
    """Undo what the block switches, and refuse that if nothing else went wrong."""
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
        cause = f"{what} leaves {changed[0][0].label} switched"
        raise CaptureError(cause, "Switch it in a `with` block, or switch it back.")


def _is_switched(tracer: Tracer, mode: Setting, old: object) -> bool:
    """By this thread, as others may change what the whole process shares."""
    if mode in PROCESS_MODES and tracer.global_state:
        return tracer.global_state.has_changed(mode, old)
    return bool(mode.get() != old)
