"""Runs Triton's compiler in another process, which can be stopped if it never ends.

In this process nothing could interrupt the compiler's C++, and its crash would be the user's. One
process serves all compilations. It starts with the first of them, and exits when it has been idle.

It is a new interpreter and not a fork, so it inherits no CUDA context, thread or lock. It has a
session of its own, so Ctrl-C reaches only the caller, who then ends it and its `ptxas`.
"""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tritongrad.compat.triton import triton_worker
from tritongrad.errors import InternalError
from tritongrad.runtime.compiler_failures import CompilerFailure

_COMMAND = [sys.executable, "-P", triton_worker.__file__]
_START_SECONDS = 300  # to import Triton, from a slow network disk say


class Job(NamedTuple):
    """One launch of a kernel, as far as it decides the binary."""

    source: str
    path: str  # that the binary's line numbers refer to
    name: str
    pointers: Sequence[tuple[str, int, int]]  # the dtype, address and size in bytes of each
    integers: Sequence[int]
    options: Mapping[str, Any]
    gpu: str  # such as "sm_90"
    warp_size: int


class Binary(NamedTuple):
    shared_bytes: int
    files: Mapping[str, Path]  # in Triton's cache, by their language: "source", "ptx" and so on


class CannotCompile(Exception):
    """The machine is at fault, not the kernel. There can be no second process, as in a sandbox or
    a frozen application, or Triton lacks a tool or a folder to write to."""


class _Process:
    def __init__(self, environment: Mapping[str, str]) -> None:
        """Each job brings an environment, but Triton reads some variables as it is imported."""
        self.connection, theirs = multiprocessing.Pipe()
        # The compiler prints pages of IR when it fails, which the user should not have to see.
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self.child = subprocess.Popen(
                [*_COMMAND, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                env={**environment, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,
            )

    def start(self, request: object) -> bool:
        """Hand over a job. False if the process has exited, which it may do when idle."""
        try:
            if self.connection.poll():  # it is closed, and a write would raise SIGPIPE
                return False
            self.connection.send(request)
            return self.connection.poll(_START_SECONDS) and self.connection.recv() == "started"
        except (EOFError, ConnectionError):
            return False

    def finish(self, seconds: float) -> tuple[str, Any]:
        """The answer to the job that has started."""
        if not self.connection.poll(seconds):
            raise CompilerFailure.timed_out("Triton", seconds)
        try:
            answer: tuple[str, Any] = self.connection.recv()
        except (EOFError, ConnectionError):
            raise CompilerFailure.crashed("Triton", self.child.wait()) from None
        return answer

    def last_words(self) -> str:
        self.log.seek(0)
        return self.log.read().decode(errors="replace").strip().rpartition("\n")[2]

    def close(self) -> None:
        self.connection.close()
        self.log.close()


_lock = threading.Lock()
_process: _Process | None = None


def compile(job: Job, environment: Mapping[str, str], seconds: float) -> Binary:
    """Compile into Triton's cache. Raises `CompilerFailure` if the compiler rejects the job,
    crashes, or takes more than `seconds`."""
    with _lock:
        try:
            process = _started((job._asdict(), dict(environment), seconds), environment)
            outcome, details = process.finish(seconds)
        except BaseException:  # Ctrl-C too: the process may still be at work on this job
            stop()
            raise
    if outcome == "rejected":
        raise CompilerFailure.rejected("Triton", details)
    if outcome == "crashed":
        raise CompilerFailure.crashed(*details)
    if outcome == "system":
        raise CannotCompile(details)
    if outcome == "bug":
        raise InternalError(
            f"tritongrad has a bug: it cannot hand {job.name} to Triton\n{details}",
            "Your program is not at fault. Please report it, with this message.",
        )
    shared_bytes, files = details
    return Binary(shared_bytes, {Path(x).suffix[1:]: Path(path) for x, path in files.items()})


def _started(request: object, environment: Mapping[str, str]) -> _Process:
    global _process
    if _process and _process.start(request):
        return _process
    stop()
    # A frozen application's executable is no interpreter. It would run the user's program again.
    if getattr(sys, "frozen", False) or not sys.executable:
        raise CannotCompile("there is no Python interpreter to start")
    try:
        _process = _Process(environment)
    except OSError as error:
        raise CannotCompile(str(error)) from error
    if not _process.start(request):
        raise CannotCompile(_process.last_words() or "the process gave no answer")
    return _process


@atexit.register
def stop() -> None:
    """End the process, if there is one, and any program that it has started."""
    global _process
    if process := _process:
        _process = None
        if process.child.returncode is None:  # or else its number may be another's by now
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.child.pid, signal.SIGKILL)
        process.child.wait()
        process.close()


def _forget() -> None:
    """After a fork the process is still the parent's. The child starts its own if it needs one."""
    global _lock, _process
    if _process:
        _process.child.returncode = 0  # so that `Popen` does not warn that it is still running
        _process.close()
    _lock, _process = threading.Lock(), None


os.register_at_fork(after_in_child=_forget)
