"""Generated source, in files named by their content.

Triton keeps the binaries that it compiles from them in its own cache, under the same source.
"""

from __future__ import annotations

import contextlib
import hashlib
import linecache
import os
import tempfile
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


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # others never see half a file
        draft = Path(scratch, path.name)
        draft.write_bytes(content)
        draft.replace(path)
