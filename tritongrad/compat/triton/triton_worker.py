"""The script of the process in which Triton's compiler runs under a time limit.

`runtime/compiler_process.py` starts it and sends it jobs. It imports neither torch nor tritongrad,
so that it starts quickly, and it never opens a GPU.

A job goes through the code that a launch goes through, with a driver that only names the GPU. The
binary therefore has the key that the launch will look for in Triton's cache.

Each job is answered twice: with "started", and then with one of these pairs.

    ("compiled", (shared bytes, {file name: its path in Triton's cache}))
    ("rejected", the compiler's message)
    ("crashed", (a program that Triton ran, such as ptxas, minus the signal that ended it))
    ("system", a message)     the machine is at fault, with a full disk or no ptxas say
    ("bug", a traceback)      the source is invalid, or this script does not suit this Triton
"""

from __future__ import annotations

import linecache
import math
import os
import signal
import subprocess
import sys
import traceback
import types
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_IDLE_SECONDS = 60  # after which the process exits, to give its memory back
_GRACE_SECONDS = 10  # that the parent has to end a job before this process ends itself
# Whatever the GPU and the sizes, a kernel that raises one of these was printed wrongly.
_INVALID_SOURCE = NameError, AttributeError, SyntaxError


class _Pointer:
    """What Triton reads of a tensor in order to specialise a kernel."""

    def __init__(self, dtype: str, address: int, nbytes: int) -> None:
        self.dtype, self.data_ptr, self.ptr_range = dtype, lambda: address, lambda: nbytes


def _compile(job: Mapping[str, Any]) -> tuple[int, dict[str, str]]:
    """`job` has the fields of `compiler_process.Job`."""
    import triton
    from triton.backends.compiler import GPUTarget

    name = job["gpu"]
    backend = ("cuda", int(name[3:])) if name.startswith("sm_") else ("hip", name)
    driver = types.SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget(*backend, job["warp_size"]),
    )
    triton.runtime.driver.set_active(driver)
    source, path = job["source"], job["path"]
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    scope = {"__name__": Path(path).stem}
    exec(compile(source, path, "exec", dont_inherit=True), scope)
    kernel: Any = scope[job["name"]]
    args = [*(_Pointer(*pointer) for pointer in job["pointers"]), *job["integers"]]
    binary = kernel.run(*args, grid=(1,), warmup=True, **job["options"])
    return binary.metadata.shared, dict(binary.metadata_group)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _answer(job: Mapping[str, Any]) -> tuple[str, Any]:
    try:
        return "compiled", _compile(job)
    except Exception as error:
        causes = list(_causes(error))
        modules = [x.f_globals.get("__name__") for x, _ in traceback.walk_tb(error.__traceback__)]
        # `triton.knobs` raises if it cannot find a tool.
        if isinstance(error, OSError | MemoryError) or modules[-1] == "triton.knobs":
            return "system", f"{type(error).__name__}: {error}"
        if isinstance(ran := causes[-1], subprocess.CalledProcessError) and ran.returncode < 0:
            return "crashed", (Path(ran.cmd[0]).name, ran.returncode)
        # The front end wraps some errors, and for others only quotes their `repr`.
        is_invalid = any(
            isinstance(cause, kind) or f"{kind.__name__}(" in str(cause)
            for cause in causes
            for kind in _INVALID_SOURCE
        )
        if is_invalid or "triton.compiler.compiler" not in modules:
            return "bug", traceback.format_exc()
        return "rejected", f"{type(causes[-1]).__name__}: {causes[-1]}"


def serve(connection: Connection) -> None:
    # Triton imports torch only to ask whether an argument is a tensor, and that takes seconds.
    torch: Any = sys.modules.setdefault("torch", types.ModuleType("torch"))
    torch.Tensor = type("Tensor", (), {})
    import triton  # noqa: F401  (before the first job's time starts)

    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    while connection.poll(_IDLE_SECONDS):
        try:
            job, environment, seconds = connection.recv()
        except EOFError:
            return
        os.environ.clear()
        os.environ.update(environment)
        connection.send("started")
        # If the parent is killed, nothing else would stop a compiler that never ends.
        signal.alarm(math.ceil(seconds) + _GRACE_SECONDS)
        answer = _answer(job)
        signal.alarm(0)
        connection.send(answer)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
