"""Shadow memory for one interpreted launch: stray accesses, races and missing barriers.

Not detected: an overrun that stays inside some argument's storage, a conflict between an atomic and
a plain access, two lanes of one store hitting one address, and store-after-load within a program.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter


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

    def __init__(self, launch: Launch, faults: list[str]) -> None:
        self.launch, self.faults = launch, faults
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
            raise OutOfBounds(self.report(f"out-of-bounds {kind}", f"{stray} lanes"))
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
                self.report(f"race on {kind} of {name}", detail)
        if kind == "store":
            table[0, cells] = now
            return
        table[1, cells[loaded == 0]] = now
        if (fresh := stored == now).any():
            detail = f"byte {cells[fresh.argmax()] * unit}, no tl.debug_barrier() in between"
            self.report(f"load after own store of {name}", detail)

    def report(self, what: str, detail: str) -> str:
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
            self.faults.append(message)
        return message


@contextlib.contextmanager
def checking() -> Iterator[list[Launch]]:
    """Shadow every interpreted launch inside the block. Yields their log."""
    launches, faults, running, stack = [], [], [], contextlib.ExitStack()
    builder, native = interpreter.InterpreterBuilder, interpreter._interpreter

    def around(owner: Any, name: str, hook: Callable[..., Any]) -> None:
        real = getattr(owner, name)
        stack.enter_context(mock.patch.object(owner, name, lambda *a, **k: hook(real, *a, **k)))

    def before(owner: Any, name: str, hook: Callable[..., Any]) -> None:
        around(owner, name, lambda real, *a: (hook(running[-1], *a), real(*a))[1])

    def launch(real: Any, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        launches.append(Launch(executor.fn.__name__))
        running.append(memory := ShadowMemory(launches[-1], faults))
        # Pre-run hooks are given the host tensors that the kernel will really address.
        names = executor.arg_names
        hooks = [
            *executor.pre_run_hooks,
            lambda *a, **k: memory.add_arguments(dict(zip(names, a, strict=False), **k)),
        ]
        try:
            with mock.patch.object(executor, "pre_run_hooks", hooks):
                return real(executor, *args, **kwargs)
        except Exception as error:
            cause: BaseException | None = error
            while cause and not isinstance(cause, OutOfBounds):  # the interpreter wraps errors
                cause = cause.__cause__
            if cause:
                raise cause from None
            raise
        finally:
            running.pop()

    def atomically(real: Any, *args: Any) -> Any:
        with mock.patch.object(running[-1], "atomic", True):
            return real(*args)

    with stack:
        around(interpreter.GridExecutor, "__call__", launch)
        before(builder, "set_grid_dim", lambda m, _, *grid: setattr(m.launch, "grid", grid))
        before(builder, "set_grid_idx", lambda m, _, *program: m.new_epoch(program))
        before(builder, "create_barrier", lambda m, *_: m.new_epoch())
        # Every memory access, through pointers or descriptors, ends in one of these four.
        before(
            native, "load", lambda m, p, mask, _, dtype: m.access("load", p, mask, dtype.itemsize)
        )
        before(
            native, "store", lambda m, p, value, mask: m.access("store", p, mask, value.itemsize)
        )
        before(
            native,
            "atomic_rmw",
            lambda m, _, p, value, mask, __: m.access("atomic", p, mask, value.itemsize),
        )
        before(
            native,
            "atomic_cas",
            lambda m, p, _, value, __: m.access("atomic", p, True, value.itemsize),
        )
        for name in ("create_atomic_load", "create_atomic_store", "create_atomic_poll"):
            if hasattr(builder, name):  # Triton 3.9 builds these from plain loads and stores
                around(builder, name, atomically)
        yield launches
    assert not faults, faults[0]
