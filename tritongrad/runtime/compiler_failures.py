"""The ways in which Triton's compiler or a C compiler can fail on a valid kernel."""

from __future__ import annotations

import signal

_LONGEST_MESSAGE = 200
# A program brings these on itself. Any other signal comes from outside, as from Ctrl-C or a machine
# that is short of memory, and says nothing sure about the kernel.
_FAULTS = (
    signal.SIGSEGV,
    signal.SIGBUS,
    signal.SIGABRT,
    signal.SIGILL,
    signal.SIGFPE,
    signal.SIGTRAP,
)


class CompilerFailure(Exception):
    """The message is a clause about the kernel, which `explain` prints after "as"."""

    def __init__(self, reason: str, is_timeout: bool = False, would_recur: bool = True) -> None:
        """Only a failure that `would_recur` is remembered for later processes."""
        super().__init__(reason)
        self.is_timeout, self.would_recur = is_timeout, would_recur

    @classmethod
    def rejected(cls, compiler: str, message: str) -> CompilerFailure:
        words = " ".join(message.split())
        if len(words) > _LONGEST_MESSAGE:
            words = f"{words[: _LONGEST_MESSAGE // 2]} ... {words[-_LONGEST_MESSAGE // 2 :]}"
        return cls(f"{compiler} fails to compile it ({words})")

    @classmethod
    def timed_out(cls, compiler: str, seconds: float) -> CompilerFailure:
        return cls(f"{compiler} does not compile it within {seconds:g} s", is_timeout=True)

    @classmethod
    def crashed(cls, compiler: str, status: int) -> CompilerFailure:
        """A `status` below zero is a signal."""
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        is_killed = status < 0 and -status not in _FAULTS
        return cls(f"{compiler} crashes on it ({how})", would_recur=not is_killed)
