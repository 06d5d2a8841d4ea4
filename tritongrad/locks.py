"""The process-wide locks. A thread that needs both takes `compilation` first."""

import os
import threading

# Held from capture to loading, as capture patches torch and Triton's compiler reads os.environ.
compilation = threading.RLock()

# Held while Triton interprets or compiles, as its interpreter patches `triton.language`.
triton_language = threading.RLock()


def _acquire_both() -> None:
    compilation.acquire()
    triton_language.acquire()


def _release_both() -> None:
    triton_language.release()
    compilation.release()


# A child would inherit another thread's work half done, with its patches and its locks.
os.register_at_fork(
    before=_acquire_both, after_in_parent=_release_both, after_in_child=_release_both
)
