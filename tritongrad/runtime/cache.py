"""Generated source, and the libraries built from it, in files named by their content.

Triton keeps the binaries that it compiles in its own cache, under the same source.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import linecache
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any


def folder() -> Path:
    if chosen := os.environ.get("TRITONGRAD_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tritongrad"


def execute(source: str, names: dict[str, Any]) -> dict[str, Any]:
    """Run `source` as a module with these globals, and return them.

    What runs is always `source` itself, so a damaged or unwritable cache changes nothing.
    """
    content = source.encode()
    digest = hashlib.sha256(content).hexdigest()[:32]
    path = folder() / f"{digest}.py"
    with contextlib.suppress(OSError):
        if not path.exists() or path.read_bytes() != content:
            _write(path, content)
    # Triton and tracebacks read source through linecache. With no time, an entry never expires.
    linecache.cache[str(path)] = len(source), None, source.splitlines(keepends=True), str(path)
    scope = {**names, "__name__": f"tritongrad_{digest}"}
    exec(compile(source, str(path), "exec", dont_inherit=True), scope)
    return scope


def library(key: str, build: Callable[[], bytes]) -> ctypes.PyDLL:
    """Load the shared library that `build` makes. `key` holds all that it depends on.

    Loading a damaged one could crash, so each file ends in its checksum.
    """
    path = folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    with contextlib.suppress(OSError):
        if (content := path.read_bytes()) == _sealed(content[:-32]):
            return ctypes.PyDLL(str(path.absolute()))
    content = _sealed(build())
    with contextlib.suppress(OSError):
        _write(path, content)
        return ctypes.PyDLL(str(path.absolute()))
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, path.name)).write_bytes(content)
        return ctypes.PyDLL(str(path))


def _sealed(content: bytes) -> bytes:
    return content + hashlib.sha256(content).digest()


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # others never see half a file
        draft = Path(scratch, path.name)
        draft.write_bytes(content)
        draft.replace(path)
