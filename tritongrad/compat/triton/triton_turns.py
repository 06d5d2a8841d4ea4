"""Runs the programs of a cooperative kernel together, in Triton's interpreter.

The interpreter runs each program to its end before it starts the next, so the first would wait at
its first grid barrier for ever. Here each program has a thread, and they take turns: one runs until
it reaches a grid barrier or ends, and then the next one does.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction


class _Abandoned(Exception):
    """Ends a program's thread, since the launch has failed elsewhere."""


class _Program(threading.Thread):
    def __init__(self, body: Callable[[], object]) -> None:
        super().__init__(daemon=True)
        self._body = body
        self._may_run, self._has_paused = threading.Semaphore(0), threading.Semaphore(0)
        self._is_abandoned = self.has_ended = False
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            self._wait_for_turn()
            with np.errstate(all="ignore"):  # each thread has its own setting
                self._body()
        except BaseException as error:  # the launching thread raises it
            self.error = error
        self.has_ended = True
        self._has_paused.release()

    def _wait_for_turn(self) -> None:
        self._may_run.acquire()
        if self._is_abandoned:
            raise _Abandoned

    def pause(self) -> None:
        """Called by the program, at a grid barrier."""
        self._has_paused.release()
        self._wait_for_turn()

    def take_turn(self) -> None:
        self._may_run.release()
        self._has_paused.acquire()

    def stop(self) -> None:
        self._is_abandoned = True
        self._may_run.release()
        self.join()


def _launch(function: Callable[..., object], grid: Sequence[int], args: Sequence[Any]) -> None:
    builder, (count,) = interpreter.interpreter_builder, grid
    body = functools.partial(function, *map(interpreter._implicit_cvt, args))
    builder.set_grid_dim(count, 1, 1)
    programs: list[_Program] = []
    try:
        for _ in range(count):
            (program := _Program(body)).start()
            programs.append(program)
        while not programs[0].has_ended:  # all programs pass the same barriers
            for number, program in enumerate(programs):
                builder.set_grid_idx(number, 0, 0)
                program.take_turn()
                if program.error:
                    raise interpreter.InterpreterError(repr(program.error)) from program.error
    finally:
        for program in programs:
            program.stop()


def run_programs_together(scope: Any) -> None:
    """Patch the interpreter, until `scope` is restored, for one cooperative launch."""
    call = JITFunction.__call__

    def call_or_pause(function: Any, *args: Any, **kwargs: Any) -> Any:
        program = threading.current_thread()
        if function.fn.__name__ == "grid_barrier" and isinstance(program, _Program):
            return program.pause()
        return call(function, *args, **kwargs)

    def executor(function: Any, names: Any, grid: Sequence[int], *_: Any) -> Callable[..., None]:
        return lambda *args, **options: _launch(function, grid, args)

    scope.set_attr(JITFunction, "__call__", call_or_pause)
    scope.set_attr(interpreter, "GridExecutor", executor)
