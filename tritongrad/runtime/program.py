"""A compiled program: plain data, which the runtime loads and `explain` describes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tritongrad.ir import Function, host
from tritongrad.ir.host import ArgumentKind

# For some symbolic sizes: the position of the parameter, and a power of two that holds the size.
SizeLimits: TypeAlias = tuple[tuple[int, int], ...]


class Signature(NamedTuple):
    """What a function is specialised for, beyond the types of its parameters."""

    kinds: tuple[ArgumentKind, ...]
    sizes: SizeLimits = ()  # to plan for, in place of the sizes that capture saw
    read: tuple[int, ...] = ()  # results that the caller reads at once, so Python ints will do
    may_not_end: bool = True  # whether a `while` may be endless, so that Ctrl-C must reach it
    ranks: tuple[int, ...] = ()  # how many plans each loop passes over, as timings have decided


@dataclass(frozen=True)
class Sources:
    """The generated code of one program."""

    host: str  # a Python module that defines `run`
    kernels: Mapping[str, str]  # by name

    # Only the C target has the rest.
    host_loops: Mapping[str, str] = field(default_factory=dict)  # the ones that run in C, by name
    library: str = ""  # the C file to build
    prelude: str = ""  # the start of that file, which each of its kernels needs
    symbols: Mapping[str, str] = field(default_factory=dict)  # by kernel. Equal kernels share one.


@dataclass(frozen=True)
class CompiledProgram:
    """One IR function, lowered and printed for one signature and one target."""

    target: str
    function: Function
    signature: Signature
    lowered: host.Program  # the launches and buffers, and how each loop runs and why
    sources: Sources

    @property
    def limits(self) -> SizeLimits:
        """The program is right only while these sizes are at most their limits."""
        return tuple(self.lowered.limits.items())
