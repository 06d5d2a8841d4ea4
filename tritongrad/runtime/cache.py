"""Generated source, the libraries built from it, and notes on it, in files named by their content.

Nothing depends on the folder: it may be damaged, read-only, full, shared or emptied at any moment,
so there are no locks. Triton keeps the binaries that it compiles in its own cache.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tritongrad.compat.cpython.python_library import register_source

_LIMIT = 256 << 20  # bytes
_BLOCK = 4096  # what even the smallest file takes
# The name of an entry, or of a half-written one that a killed process left. Any other file in the
# folder is the user's.
_OWN = re.compile(r"tritongrad_[0-9a-f]{32}\.(py|so|note)(\.\w+\.draft)?")

# Bytes that may still be written to each folder before its size is measured again.
_credit: Counter[Path] = Counter()
_loaded: dict[bytes, ctypes.PyDLL] = {}  # by checksum. A library is never unloaded.


def directory() -> Path:
    if chosen := os.environ.get("TRITONGRAD_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tritongrad").expanduser()
    except RuntimeError:  # a container's user may have no home
        return Path(tempfile.gettempdir(), f"tritongrad-{os.geteuid()}")


def clear() -> int:
    """Remove every entry, and nothing else. Returns how many went."""
    return _shrink(directory(), 0)


def execute(source: str, names: dict[str, Any]) -> dict[str, Any]:
    """Run `source` as a module with these globals, and return them.

    What runs is always `source` itself. The file is for debuggers and profilers.
    """
    path, content = _path(source, ".py"), source.encode()
    if _read(path) != content:
        _write(path, content)
    register_source(str(path), source)  # for Triton, and for tracebacks
    scope = {**names, "__name__": path.stem}
    exec(compile(source, str(path), "exec", dont_inherit=True), scope)
    return scope


def library(key: str, build: Callable[[], bytes]) -> ctypes.PyDLL:
    """Load the shared library that `build` makes. `key` holds all that it depends on.

    Loading a damaged one could crash, so each file is sealed.
    """
    path = _path(key, ".so")
    if (content := _read(path)) != _sealed(path, content[:-32]):
        _write(path, content := _sealed(path, build()))
    if (checksum := content[-32:]) not in _loaded:
        try:
            _loaded[checksum] = _load_copy(path, content, None)
        except OSError:  # the temporary folder may be full, or mounted noexec
            _loaded[checksum] = _load_copy(path, content, path.parent)
    return _loaded[checksum]


def read_note(key: str) -> bytes | None:
    """What `write_note` has kept under `key`, if it is still there and whole."""
    content = _read(path := _path(key, ".note"))
    return content[:-32] if content == _sealed(path, content[:-32]) else None


def write_note(key: str, content: bytes) -> None:
    _write(path := _path(key, ".note"), _sealed(path, content))


def _sealed(path: Path, content: bytes) -> bytes:
    """`content`, and then 32 bytes that are a checksum of it and of the file's name."""
    return content + hashlib.sha256(path.name.encode() + content).digest()


def _load_copy(path: Path, content: bytes, folder: Path | None) -> ctypes.PyDLL:
    """Load a private copy. A library stays mapped, so a change to its file would be a crash."""
    with tempfile.NamedTemporaryFile(prefix=f"{path.name}.", suffix=".draft", dir=folder) as copy:
        copy.write(content)
        copy.flush()
        return ctypes.PyDLL(copy.name)


def _path(key: str, suffix: str) -> Path:
    digest = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:32]
    return directory() / f"tritongrad_{digest}{suffix}"


def _read(path: Path) -> bytes:
    """The entry's bytes, or none if it is missing or another user could have written it.

    Reading marks it as recently used.
    """
    with contextlib.suppress(OSError), open(path, "rb", opener=_open_plain_file) as file:
        status = os.fstat(file.fileno())
        if status.st_uid == os.geteuid() and not status.st_mode & 0o022:
            with contextlib.suppress(OSError):
                os.utime(file.fileno())
            return file.read() or b""
    return b""


def _open_plain_file(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _write(path: Path, content: bytes) -> None:
    folder = path.parent
    _credit[folder] -= max(len(content), _BLOCK)
    if _credit[folder] < 0:  # listing a full folder takes too long to do for each entry
        _credit[folder] = margin = _LIMIT // 16
        _shrink(folder, _LIMIT - margin - len(content))
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A temporary file is private, and the rename means that no reader sees half an entry.
        handle, draft = tempfile.mkstemp(prefix=f"{path.name}.", suffix=".draft", dir=folder)
        try:
            with open(handle, "wb") as file:
                file.write(content)
            os.replace(draft, path)
        except BaseException:
            os.unlink(draft)
            raise


def _shrink(folder: Path, nbytes: int) -> int:
    """Remove the least recently used entries until `nbytes` hold the rest. Returns how many."""
    entries = []
    with contextlib.suppress(OSError):
        for name in filter(_OWN.fullmatch, os.listdir(folder)):
            with contextlib.suppress(OSError):  # another process was quicker
                if (status := (folder / name).lstat()).st_uid == os.geteuid():
                    entries.append((status.st_mtime_ns, max(status.st_size, _BLOCK), name))
    removed = 0
    for _, size, name in sorted(entries, reverse=True):
        if (nbytes := nbytes - size) < 0:
            with contextlib.suppress(OSError):
                (folder / name).unlink()
                removed += 1
    return removed
