"""Keeps capture from changing the random generators and torch's process-wide settings.

The user's function runs once during capture, and not at all on later calls. So a call such as
`torch.manual_seed(0)` or `random.shuffle(x)` inside it would take effect only once. Capture
compares the settings before and after, undoes any change, and refuses the function.

Another thread may also change them meanwhile, and that must be neither refused nor undone. So if
other threads exist, a change makes capture start over. The second attempt records the names that
this thread's code uses, and blames it only if one of them could make the change.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import random
import threading
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from tritongrad import source
from tritongrad.compat.cpython.python_events import listening
from tritongrad.compat.torch import torch_modes
from tritongrad.errors import CaptureError
from tritongrad.frontend.trace.decisions import StartOver
from tritongrad.ir import Location


class GlobalSetting(NamedTuple):
    """Something global that can be read and restored."""

    label: str
    get: Callable[[], Any]
    put: Callable[[Any], Any]
    names: Collection[str]  # any code that changes it uses one of these names


def _generator(generator: torch.Generator) -> GlobalSetting:
    def get() -> bytes:
        with torch_modes.without_modes(), torch_modes.without_overrides():
            return generator.get_state().numpy().tobytes()

    def put(state: bytes) -> None:
        with torch_modes.without_modes(), torch_modes.without_overrides():
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    # Only seeding changes it here, since draws on fake tensors do not advance it.
    names = {"manual_seed", "manual_seed_all", "seed", "set_rng_state", "default_generator"}
    return GlobalSetting("torch's random generator", get, put, names)


TORCH_GENERATOR = _generator(torch.default_generator)
PROCESS_MODES = (
    GlobalSetting(
        "the default dtype",
        torch.get_default_dtype,
        torch.set_default_dtype,
        {"set_default_dtype", "set_default_tensor_type"},
    ),
    GlobalSetting(
        "the default device",
        torch_modes.default_device,
        lambda device: torch.set_default_device(None if device.type == "cpu" else device),
        {"set_default_device"},
    ),
    GlobalSetting(
        "whether algorithms are deterministic",
        torch.get_deterministic_debug_mode,
        torch.set_deterministic_debug_mode,
        {"use_deterministic_algorithms", "set_deterministic_debug_mode"},
    ),
)
_HOST_GENERATORS = (
    GlobalSetting("Python's random generator", random.getstate, random.setstate, random.__all__),
    GlobalSetting(
        "NumPy's random generator",
        lambda: pickle.dumps(np.random.get_state(legacy=False)),
        lambda state: np.random.set_state(pickle.loads(state)),
        [name for name in dir(np.random.RandomState) if not name.startswith("_")],
    ),
)
_DRAWS = frozenset(name for setting in _HOST_GENERATORS for name in setting.names)
_SETTINGS = (
    TORCH_GENERATOR,
    *_HOST_GENERATORS,
    *PROCESS_MODES,
    *(
        GlobalSetting(
            "autocast's dtype",
            functools.partial(torch.get_autocast_dtype, device),
            functools.partial(torch.set_autocast_dtype, device),
            {"autocast", "set_autocast_dtype"},
        )
        for device in ("cpu", "cuda")
    ),
)


class GlobalState:
    def __init__(self) -> None:
        # A GPU has a generator only once CUDA is in use.
        self._settings = [*_SETTINGS, *map(_generator, torch.cuda.default_generators)]
        self._before = {setting.get: setting.get() for setting in self._settings}
        self._was_alone = threading.active_count() == 1
        self._must_note = self._is_noting = False
        self._names: set[str] = set()  # the names used by the code that this thread has run
        self._changed_at: dict[str, Location | None] = {}  # by the label of a setting

    def note_call(self, name: object) -> None:
        """A native function called `name` has returned. Remember the line if it has drawn."""
        for setting in _HOST_GENERATORS if type(name) is str and name in _DRAWS else ():
            if setting.get() != self._before[setting.get]:
                self._changed_at.setdefault(setting.label, source.caller())

    def has_changed(self, setting: GlobalSetting, since: Any = None) -> bool:
        """Whether this thread has changed `setting` from `since`, by default its initial value."""
        if setting.get() == (self._before[setting.get] if since is None else since):
            return False
        if self._was_alone and threading.active_count() == 1:
            return True
        if not self._is_noting:
            self._must_note = True
            raise StartOver
        return not self._names.isdisjoint(setting.names)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo the changes that the block makes, and refuse them unless it has raised already."""
        self._is_noting = self._must_note
        try:
            with listening(self._note_names) if self._is_noting else contextlib.nullcontext():
                yield
        except Exception:
            self._undo()
            raise
        except BaseException:  # Ctrl-C must get through
            with contextlib.suppress(StartOver):
                self._undo()
            raise
        if changed := self._undo():
            raise CaptureError(
                f"the function changes {changed[0].label}, which compiled code would do only once",
                "Set seeds and defaults before the call. For random numbers, use torch's "
                "functions, such as torch.rand, or pass the numbers in.",
                self._changed_at.get(changed[0].label),
            )

    def _undo(self) -> list[GlobalSetting]:
        changed = list(filter(self.has_changed, self._settings))
        for setting in changed:
            setting.put(self._before[setting.get])
        return changed

    def _note_names(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "call":
            self._names.add(frame.f_code.co_name)
            if not source.is_library(frame.f_globals.get("__name__")):
                self._names.update(frame.f_code.co_names)
