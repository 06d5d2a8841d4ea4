"""Remembers what came of compiling a kernel, in this process and in the cache folder.

So a kernel is judged once. A later process neither waits again for a compiler that never ends, nor
has to start Triton's compiler just to learn that a kernel fits.
"""

from __future__ import annotations

import hashlib
import json
from typing import NamedTuple

from tritongrad.runtime import cache
from tritongrad.runtime.compiler_failures import CompilerFailure


class Verdict(NamedTuple):
    failure: str = ""  # why the kernel did not compile, if it did not
    is_timeout: bool = False
    shared_bytes: int = 0
    spilled_bytes: int = 0  # of one thread
    loop_barriers: int = 0  # in the code of a GPU kernel's loop
    loop_shuffles: int = 0


_known: dict[bytes, Verdict] = {}


def recall(key: str) -> Verdict | None:
    """`key` holds everything that the verdict depends on."""
    if verdict := _known.get(_digest(key)):
        return verdict
    note = cache.read_note(key)
    return Verdict(*json.loads(note)) if note else None


def remember(key: str, outcome: Verdict | CompilerFailure) -> Verdict:
    is_lasting = isinstance(outcome, Verdict) or outcome.would_recur
    verdict = outcome if isinstance(outcome, Verdict) else Verdict(str(outcome), outcome.is_timeout)
    _known[_digest(key)] = verdict
    if is_lasting:
        cache.write_note(key, json.dumps(verdict).encode())
    return verdict


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()
