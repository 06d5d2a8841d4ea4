"""Generated source, and the libraries built from it, in files named by their content.

Nothing depends on the folder: it may be damaged, read-only, full, shared or emptied at any moment,
so there are no locks. Triton keeps the binaries that it compiles in its own cache.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import linecache
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

_LIMIT = 256 << 20  # bytes
_BLOCK = 4096  # what even the smallest file takes
# An entry, or a draft of one that a killed process left. Any other file is the user's.
_OWN = re.compile(r"tritongrad_[0-9a-f]{32}\.(py|so)(\.\w+\.draft)?")

_credit: Counter[Path] = Counter()  # what may be written to a folder before it is measured again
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
    # Triton and tracebacks read source through linecache. With no time, an entry never expires.
    linecache.cache[str(path)] = len(source), None, source.splitlines(keepends=True), str(path)
    scope = {**names, "__name__": path.stem}
    exec(compile(source, str(path), "exec", dont_inherit=True), scope)
    return scope


def library(key: str, build: Callable[[], bytes]) -> ctypes.PyDLL:
    """Load the shared library that `build` makes. `key` holds all that it depends on.

    Loading a damaged one could crash, so each file ends in a checksum of its name and content.
    """
    path = _path(key, ".so")

    def sealed(content: bytes) -> bytes:
        return content + hashlib.sha256(path.name.encode() + content).digest()

    if (content := _read(path)) != sealed(content[:-32]):
        _write(path, content := sealed(build()))
    if (checksum := content[-32:]) not in _loaded:
        try:
            _loaded[checksum] = _load_copy(path, content, None)
        except OSError:  # the temporary folder may be full, or mounted noexec
            _loaded[checksum] = _load_copy(path, content, path.parent)
    return _loaded[checksum]


def _load_copy(path: Path, content: bytes, folder: Path | None) -> ctypes.PyDLL:
    """A library stays mapped, so a later change to its file would crash this process."""
    with tempfile.NamedTemporaryFile(prefix=f"{path.name}.", suffix=".draft", dir=folder) as copy:
        copy.write(content)
        copy.flush()
        return ctypes.PyDLL(copy.name)


def _path(key: str, suffix: str) -> Path:
    digest = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:32]
    return directory() / f"tritongrad_{digest}{suffix}"


def _read(path: Path) -> bytes:
    """The entry, if it is there and only this user can have written it. It counts as used."""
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
        # It is private, and others never see half of it.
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
