"""Builds the C. A kernel is a table of calls, so only instructions not yet seen need compiling.

Each instruction's function is named after its text, and is kept on disk for every later process.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

_FOLDER = Path(__file__).parent
_FLAGS = ["-O2", "-shared", "-fPIC", "-fwrapv", "-fno-strict-aliasing"]
_FLAGS += ["-frounding-math", "-ffp-contract=off"]
_PROCESS = ctypes.CDLL(None)  # it finds a function in any library that is loaded
_loaded: set[Path] = set()


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


@functools.cache
def _cache() -> Path:
    included = [path.read_text() for path in sorted(_FOLDER.glob("*.[ch]"))]
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(home, "ptx_run", _digest([_FLAGS, included]))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _build(kind: str, source: str) -> Path:
    if not (path := _cache() / f"{kind}_{_digest(source)}.so").exists():
        with tempfile.TemporaryDirectory(dir=_cache()) as folder:
            built = Path(folder, path.name)
            command = ["gcc", *_FLAGS, f"-I{_FOLDER}", "-o", str(built), "-xc", "-", "-lm"]
            subprocess.run(command, input=source, text=True, check=True)
            built.rename(path)
    return path


@functools.cache
def scheduler() -> ctypes.CDLL:
    return ctypes.CDLL(str(_build("scheduler", '#include "scheduler.c"\n')))


def _missing(bodies: dict[str, str]) -> dict[str, str]:
    """Those that are in no library, even one that another process has just built."""
    if all(hasattr(_PROCESS, name) for name in bodies):
        return {}
    for path in set(_cache().glob("instructions_*.so")) - _loaded:
        ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        _loaded.add(path)
    return {name: body for name, body in bodies.items() if not hasattr(_PROCESS, name)}


def functions(bodies: Iterable[str]) -> dict[str, int]:
    """The address of a compiled function for each of `bodies`."""
    named = {f"ptx_{_digest(body)}": body for body in sorted(set(bodies))}
    while new := _missing(named):
        texts = (f"void {name}(Thread *t, const s32 *o) {{ {x} }}\n" for name, x in new.items())
        _build("instructions", '#include "warp.h"\n' + "".join(texts))
    pointers = {x: ctypes.cast(getattr(_PROCESS, n), ctypes.c_void_p) for n, x in named.items()}
    return {body: pointer.value or 0 for body, pointer in pointers.items()}
