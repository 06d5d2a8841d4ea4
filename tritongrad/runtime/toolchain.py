"""Finds the system's C compiler, and runs it."""

from __future__ import annotations

import functools
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tritongrad import source
from tritongrad.errors import FallbackWarning
from tritongrad.ir.errors import TritongradError
from tritongrad.runtime.compiler_failures import CompilerFailure

_FLAGS = (
    *("-std=gnu11", "-O2", "-march=native", "-fPIC", "-shared", "-pipe", "-w"),
    *("-fwrapv", "-fno-math-errno", "-fno-trapping-math"),
    # Fused multiply-adds would let backward's replay of a comparison disagree with forward's.
    "-ffp-contract=off",
)
# How GCC and Clang report that they, and not the source, are at fault.
_CRASH = re.compile(r"(internal compiler error|Killed signal|frontend command failed).*")
_INSTALL = "Install one with `apt install gcc` or `dnf install gcc`, or name one in $CC."


class Toolchain(NamedTuple):
    name: str  # of the compiler, which may come after a launcher in the command
    command: Sequence[str]
    macros: str  # predefined ones: they give the compiler's version and the CPU's features

    def key(self, text: str, include: Path) -> str:
        """All that the library built from `text`, with the headers in `include`, depends on."""
        return "\0".join([*self.command, self.macros, _headers(include), text])

    def build(self, text: str, include: Path, seconds: float | None = None) -> bytes:
        """Raises `CompilerFailure` if the compiler crashes, or takes more than `seconds`.

        An error in `text` is tritongrad's bug, and a broken compiler is for the user to mend. For
        those it raises `TritongradError`.
        """
        with tempfile.TemporaryDirectory() as scratch:
            output = Path(scratch, "kernels.so")
            command = [*self.command, "-iquote", str(include), "-xc", "-", "-o", str(output), "-lm"]
            if seconds:  # a timeout kills only the compiler's driver, and this limit its children
                script = f'ulimit -t {math.ceil(seconds) + 1} 2>/dev/null; exec "$@"'
                command = ["/bin/sh", "-c", script, "sh", *command]
            try:
                done = subprocess.run(
                    command, input=text.encode(), capture_output=True, timeout=seconds
                )
            except subprocess.TimeoutExpired as error:
                raise CompilerFailure.timed_out(self.name, error.timeout) from None
            # Ctrl-C reaches the compiler too, but Python raises only in the main thread. In another
            # this must not pass for a crash, or the user would wait for a search for its cause.
            if done.returncode == -signal.SIGINT:
                raise KeyboardInterrupt
            if done.returncode < 0:
                raise CompilerFailure.crashed(self.name, done.returncode)
            if done.returncode and (crash := _CRASH.search(done.stderr.decode(errors="replace"))):
                would_recur = "Killed" not in crash[0]
                raise CompilerFailure(f"{self.name} crashes on it ({crash[0]})", False, would_recur)
            if done.returncode or not output.exists():
                raise TritongradError(
                    f"{self.name} could not build the kernels:\n"
                    f"{done.stderr.decode(errors='replace')[:2000] or 'it made no library'}\n"
                    "Name another compiler in $CC, or use target='reference'."
                )
            return output.read_bytes()


@functools.cache
def _headers(include: Path) -> str:
    return "".join(path.read_text() for path in sorted(include.glob("*.h")))


def find() -> Toolchain | None:
    return _find(os.environ.get("CC", ""))


def _split(command: str) -> tuple[list[str], list[str]]:
    """The words up to the compiler, as in `ccache gcc`, and then its flags."""
    words = [command] if shutil.which(command) else [*map(os.path.expanduser, shlex.split(command))]
    end = 1 + max((i for i, word in enumerate(words) if shutil.which(word)), default=0)
    return words[:end], words[end:]


def _misquoted(command: str) -> str | None:
    try:
        shlex.split(command)
    except ValueError as error:
        return f"cannot be split into words ({str(error).lower()})"
    return None


def environment_for_triton() -> dict[str, str]:
    """Triton builds its launcher with $CC too, but takes all of it for the name of a program."""
    chosen = os.environ.get("CC")
    if chosen is None or shutil.which(chosen):
        return {}
    if fault := _misquoted(chosen):
        raise TritongradError(f"the command in $CC, {chosen!r}, {fault}\nMend it, or unset it.")
    return {"CC": _split(chosen.strip() or "cc")[0][-1]}


@functools.cache
def _find(chosen: str) -> Toolchain | None:
    """The flags in $CC come last, so they win."""
    candidates, fault = [chosen] if chosen.strip() else ["gcc", "cc", "clang"], _misquoted(chosen)
    for program, flags in map(_split, () if fault else candidates):
        command = [*program, *_FLAGS, *flags]
        try:
            macros = subprocess.run(
                [*command, "-dM", "-E", "-xc", "-"], input=b"", capture_output=True, check=True
            ).stdout.decode(errors="replace")
        except (OSError, subprocess.CalledProcessError):
            continue
        if "__STDC__" in macros.split():
            return Toolchain(program[-1], command, "\n".join(sorted(macros.splitlines())))
        fault = "runs, but is no C compiler"
    fault = fault or "does not run"
    cause = f"the command in $CC, {chosen!r}, {fault}" if chosen else "found no C compiler"
    message = f"{cause}, so CPU tensors take the slow reference target"
    warnings.warn(
        source.describe(source.caller(), message, _INSTALL), FallbackWarning, stacklevel=2
    )
    return None
