"""The random generators and torch's settings, which capture must leave as it found them.

Another thread may change them meanwhile. That must be neither refused nor undone, so a change
that could be another's makes capture start over, this time noting which code it runs.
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

from tritongrad import source, torch_internals
from tritongrad.errors import CaptureError
from tritongrad.frontend.call_events import listening
from tritongrad.frontend.sizes import StartOver


class Setting(NamedTuple):
    label: str
    get: Callable[[], Any]
    put: Callable[[Any], Any]
    names: Collection[str]  # code that changes it uses one of these


def _generator(generator: torch.Generator) -> Setting:
    def get() -> bytes:
        with torch_internals.without_modes(), torch_internals.plain_calls():
            return generator.get_state().numpy().tobytes()

    def put(state: bytes) -> None:
        with torch_internals.without_modes(), torch_internals.plain_calls():
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    # Fake draws do not advance it.
    names = {"manual_seed", "manual_seed_all", "seed", "set_rng_state", "default_generator"}
    return Setting("torch's random generator", get, put, names)


TORCH_GENERATOR = _generator(torch.default_generator)
PROCESS_MODES = (
    Setting(
        "the default dtype",
        torch.get_default_dtype,
        torch.set_default_dtype,
        {"set_default_dtype", "set_default_tensor_type"},
    ),
    Setting(
        "the default device",
        torch_internals.default_device,
        lambda device: torch.set_default_device(None if device.type == "cpu" else device),
        {"set_default_device"},
    ),
    Setting(
        "whether algorithms are deterministic",
        torch.get_deterministic_debug_mode,
        torch.set_deterministic_debug_mode,
        {"use_deterministic_algorithms", "set_deterministic_debug_mode"},
    ),
)
_SETTINGS = (
    TORCH_GENERATOR,
    Setting("Python's random generator", random.getstate, random.setstate, random.__all__),
    Setting(
        "NumPy's random generator",
        lambda: pickle.dumps(np.random.get_state(legacy=False)),
        lambda state: np.random.set_state(pickle.loads(state)),
        [name for name in dir(np.random.RandomState) if not name.startswith("_")],
    ),
    *PROCESS_MODES,
    *(
        Setting(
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
        self._names: set[str] = set()  # those used by the code that this thread has run

    def has_changed(self, setting: Setting, since: Any = None) -> bool:
        """Whether this thread has changed it, from `since` or from what the call found."""
        if setting.get() == (self._before[setting.get] if since is None else since):
            return False
        if self._was_alone and threading.active_count() == 1:
            return True
        if not self._is_noting:
            self._must_note = True
            raise StartOver
        return not self._names.isdisjoint(setting.names)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Undo what the block changes, and refuse it if nothing else went wrong."""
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
                "Seed and set things outside. Draw with torch.rand and its kin, or pass draws in.",
            )

    def _undo(self) -> list[Setting]:
        changed = list(filter(self.has_changed, self._settings))
        for setting in changed:
            setting.put(self._before[setting.get])
        return changed

    def _note_names(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "call":
            self._names.add(frame.f_code.co_name)
            if not source.is_library(frame.f_globals.get("__name__")):
                self._names.update(frame.f_code.co_names)
