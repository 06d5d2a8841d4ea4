"""A worker of gpu_scheduler.py: it calls each function that it is sent, and answers with a result.

A function returns a dictionary of what it found, or None. A failed assertion means "wrong".
"""

from __future__ import annotations

import ctypes
import faulthandler
import importlib
import os
import re
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

_PR_SET_PDEATHSIG = 1
_OUT_OF_MEMORY = re.compile("out of memory|ALLOC_FAILED|RESOURCE_EXHAUSTED", re.IGNORECASE)


def _call(function: str, args: tuple[Any, ...]) -> dict[str, Any]:
    module, _, name = function.rpartition(".")
    try:
        return {"status": "ok"} | (getattr(importlib.import_module(module), name)(*args) or {})
    except Exception as error:
        traceback.print_exc()
        detail = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        if isinstance(error, AssertionError):
            return {"status": "wrong", "detail": detail}
        status = "out of memory" if _OUT_OF_MEMORY.search(detail) else "failed"
        return {"status": status, "detail": detail}


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))  # do not outlive the scheduler
    faulthandler.enable()
    pipe = Connection(int(sys.argv[1]))
    os.set_inheritable(pipe.fileno(), False)
    sys.path[:] = pipe.recv()
    while True:
        key, function, args, seconds = pipe.recv()
        print(f"Process {os.getpid()} begins {key}")
        faulthandler.dump_traceback_later(0.9 * seconds)  # so the log shows where a hang was
        result = _call(function, args)
        faulthandler.cancel_dump_traceback_later()
        print(f"Process {os.getpid()} ends {key}: {result['status']}")
        pipe.send(result)


if __name__ == "__main__":
    main()
