"""An IR function made runnable on one target and device."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad import torch_internals, triton_internals
from tritongrad.codegen.host import print_host
from tritongrad.codegen.triton import print_kernel
from tritongrad.frontend.extern_gradient import pullback
from tritongrad.ir import Function, host, interpret, to_text
from tritongrad.passes.lower.architecture import Architecture
from tritongrad.passes.lower.plan import ArgumentKind, plan
from tritongrad.passes.optimize.sparse import split_rows
from tritongrad.passes.pipeline import PassManager
from tritongrad.runtime import launch
from tritongrad.runtime.dump import Dump

# Lowering a kernel recurses along its longest chain of ops.
_RECURSION_LIMIT = 100_000


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """One compilation at a time, unseen by any dispatch mode of the caller's."""
    with (
        triton_internals.lock,
        torch_internals.without_modes(),
        torch_internals.without_functorch(),
    ):
        yield


@contextlib.contextmanager
def _deep_recursion() -> Iterator[None]:
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(max(before, _RECURSION_LIMIT))
    try:
        yield
    finally:
        sys.setrecursionlimit(before)


class Compiler:
    """What the forward and backward functions of one graph are compiled for, and with."""

    def __init__(self, target: str, device: torch.device, dump: Dump | None) -> None:
        self.device, self.dump = device, dump
        self.passes = PassManager(pullback, self._observe)
        kind, _, name = target.partition(":")
        self.architecture: Architecture | None = None  # None on the reference target
        if kind == "triton" or (kind == "auto" and device.type in ("cpu", "cuda")):
            self.architecture = Architecture(
                name or launch.architecture_of(device),
                torch_internals.allows_tf32(),
                torch.are_deterministic_algorithms_enabled(),
            )

    def _observe(self, name: str, function: Function) -> None:
        if self.dump:
            self.dump.add(f"{name}.ir", to_text(function))


def argument_kind(x: Tensor | int) -> ArgumentKind:
    if isinstance(x, int):
        return "int"
    return "dense" if x.is_contiguous() else x.stride()


class Executable:
    def __init__(
        self, function: Function, compiler: Compiler, sparse: Collection[int] = ()
    ) -> None:
        """The results at `sparse` are kept as rows where they can be. See `split_rows`."""
        self.compiler = compiler
        self.function, self.split = split_rows(compiler.passes.optimize(function, sparse), sparse)
        if self.split:
            compiler.passes.after(f"{function.name}.split_rows", self.function)
        self._runners: dict[tuple[ArgumentKind, ...], Callable[..., list[Any]]] = {}

    def plan(self, kinds: Sequence[ArgumentKind]) -> host.Program:
        """The kernels and host code for arguments with these strides."""
        compiler = self.compiler
        assert compiler.architecture
        with compiling(), _deep_recursion():
            program = plan(self.function, kinds, compiler.architecture, compiler.passes.after)
        if compiler.dump:
            for kernel in program.kernels:
                compiler.dump.add(f"{kernel.name}.py", print_kernel(kernel))
            compiler.dump.add(f"{self.function.name}.host.py", print_host(program))
        return program

    def __call__(self, args: Sequence[Tensor | int]) -> list[Any]:
        with torch_internals.without_autocast():  # its casts are in the IR already
            if self.compiler.architecture is None:
                return interpret(self.function, args, self.compiler.device)
            kinds = tuple(map(argument_kind, args))
            if kinds not in self._runners:
                self._runners[kinds] = launch.load(self.plan(kinds), self.compiler.device)
            return self._runners[kinds](*args)
