"""Shadow memory for one interpreted launch: stray accesses, races and missing barriers.

Not detected: an overrun that stays inside some argument's storage, a conflict between an atomic and
a plain access, two lanes of one store hitting one address, and store-after-load within a program.
"""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves


class OutOfBounds(RuntimeError):
    """A kernel was about to touch memory that belongs to none of its arguments."""


@dataclass
class Launch:
    """One launch. Bytes count every unmasked lane; an atomic update both loads and stores."""

    name: str
    grid: tuple[int, ...] = ()  # always three axes once the launch has begun
    bytes_loaded: int = 0
    bytes_stored: int = 0


class ShadowMemory:
    """Shadow memory for one launch.

    Programs run one after another. Time is cut into epochs, a new one at each program start
    and each barrier, and every cell remembers the epoch of its last store and first load.
    """

    def __init__(self, launch: Launch, faults: list[str], hazards: list[str]) -> None:
        self.launch, self.faults, self.hazards = launch, faults, hazards
        self.spans: list[tuple[int, int, str]] = []  # disjoint storages: start, end, argument
        self.cells: dict[int, tuple[int, Any]] = {}  # start: cell size, [stored, loaded] epochs
        self.programs: list[Any] = [None]  # the program of each epoch; epoch 0 means "never"
        self.first_epoch = 0  # of the running program
        self.atomic = False
        self.reported: set[tuple[str, str]] = set()

    def add_arguments(self, arguments: dict[str, Any]) -> None:
        found = []
        for name, value in arguments.items():
            for leaf in tree_leaves(value):
                tensor = leaf if isinstance(leaf, torch.Tensor) else getattr(leaf, "base", None)
                if isinstance(tensor, torch.Tensor):  # descriptors and wrappers have a .base
                    storage = tensor.untyped_storage()
                    found.append((storage.data_ptr(), storage.data_ptr() + storage.nbytes(), name))
        for start, end, name in sorted(found):
            if self.spans and start < self.spans[-1][1]:  # aliases must share their cells
                start, other_end, other = self.spans.pop()
                end, name = max(end, other_end), f"{other}/{name}"
            self.spans.append((start, end, name))

    def new_epoch(self, program: tuple[int, ...] | None = None) -> None:
        if program is not None:
            self.first_epoch = len(self.programs)
        self.programs.append(program or self.programs[-1])

    def access(self, kind: str, pointers: Any, mask: Any, size: int) -> None:
        """Check and record a "load", "store" or "atomic" before it happens."""
        addresses = pointers[np.broadcast_to(np.asarray(mask, bool), pointers.shape)].astype(
            np.int64
        )
        parts = [
            (s, addresses[(addresses >= s[0]) & (addresses <= s[1] - size)] - s[0])
            for s in self.spans
        ]
        if stray := addresses.size - sum(offsets.size for _, offsets in parts):
            raise OutOfBounds(self.report(self.faults, f"out-of-bounds {kind}", f"{stray} lanes"))
        self.launch.bytes_loaded += addresses.size * size * (kind != "store")
        self.launch.bytes_stored += addresses.size * size * (kind != "load")
        if kind != "atomic" and not self.atomic:
            for span, offsets in parts:
                if offsets.size:
                    self.track(kind, span, offsets, size)

    def track(self, kind: str, span: tuple[int, int, str], offsets: Any, size: int) -> None:
        start, end, name = span
        unit, table = self.cells.get(start) or (
            size,
            np.zeros((2, -((start - end) // size)), np.int32),
        )
        if size % unit or (offsets % unit).any():  # a cast pointer: go down to single bytes
            unit, table = 1, table.repeat(unit, axis=1)
        self.cells[start] = unit, table
        cells = (offsets[:, None] // unit + np.arange(size // unit)).ravel()
        stored, loaded = table[:, cells]
        now = len(self.programs) - 1
        for verb, epochs in [("stored", stored), ("loaded", loaded)][: 1 + (kind == "store")]:
            if (clash := (epochs > 0) & (epochs < self.first_epoch)).any():
                i = clash.argmax()
                detail = f"byte {cells[i] * unit}, {verb} by program {self.programs[epochs[i]]}"
                self.report(self.faults, f"race on {kind} of {name}", detail)
        if kind == "store":
            table[0, cells] = now
            return
        table[1, cells[loaded == 0]] = now
        if (fresh := stored == now).any():
            detail = f"byte {cells[fresh.argmax()] * unit}, no tl.debug_barrier() in between"
            self.report(self.hazards, f"load after own store of {name}", detail)

    def report(self, into: list[str], what: str, detail: str) -> str:
        """Add a finding, once per launch and source line."""
        frame: Any = sys._getframe()
        while (
            frame.f_globals.get("__name__", "").partition(".")[0] == "triton"
            or frame.f_globals is globals()
        ):
            frame = frame.f_back
        line = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        message = f"{self.launch.name} ({line}), program {self.programs[-1]}: {what}: {detail}"
        if (what, line) not in self.reported:
            self.reported.add((what, line))
            into.append(message)
        return message
