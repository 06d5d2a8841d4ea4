"""An IR function made runnable on one target and device."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, ParamSpec, TypeVar, cast

import torch

from tritongrad import torch_internals
from tritongrad.codegen.c.module import Module
from tritongrad.codegen.host import print_host
from tritongrad.codegen.triton import print_kernel
from tritongrad.compile_lock import lock
from tritongrad.errors import OptionError
from tritongrad.frontend.extern_gradient import pullback
from tritongrad.ir import Function, host, interpret, to_text
from tritongrad.ir.errors import TritongradError
from tritongrad.ir.nodes import walk
from tritongrad.ir.rewrite import with_examples
from tritongrad.passes.lower.architecture import Architecture, power_of_two
from tritongrad.passes.lower.cpu import Cpu
from tritongrad.passes.lower.cpu_matmul import own_matmuls
from tritongrad.passes.lower.plan import ArgumentKind, plan
from tritongrad.passes.optimize.sparse import split_rows
from tritongrad.passes.pipeline import PassManager
from tritongrad.runtime import arguments, native, toolchain
from tritongrad.runtime.arguments import Parameters
from tritongrad.runtime.devices import gpu_architecture
from tritongrad.runtime.dump import Dump
from tritongrad.runtime.observers import is_traced

P = ParamSpec("P")
R = TypeVar("R")

Sizes = Sequence[tuple[int, int]]  # the positions of some symbolic sizes, and an example of each

_YOUNG_OBJECTS = 100_000


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """One compilation at a time, unseen by any dispatch mode of the caller's."""
    with (
        lock,
        torch_internals.without_modes(),
        torch_internals.without_functorch(),
        _collecting_seldom(),
    ):
        yield


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Each pass's IR lives long enough to count as old, and so would set off collections that go
    through all of torch's objects. Those took a fifth of the time."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], _YOUNG_OBJECTS))
    try:
        yield
    finally:
        gc.set_threshold(*before)


def triton_runtime() -> ModuleType:
    """`runtime.launch`, which is imported only for the Triton target, since it imports Triton."""
    try:
        from tritongrad.runtime import launch
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "triton":
            raise
        raise TritongradError(
            "the Triton target needs Triton, which is not installed\n"
            "Install the one that belongs to your build of torch: see docs/getting-started.md."
        ) from error
    return launch


def compiled_once(compile: Callable[P, R]) -> Callable[P, R]:
    """Cache `compile`. Threads that ask at the same time wait for one result."""
    cached = functools.cache(compile)

    def locked(*args: Any) -> R:
        with compiling():
            return cached(*args)

    return cast(Callable[P, R], functools.cache(locked))


def _architecture(target: str, device: torch.device) -> Architecture | None:
    kind, _, name = target.partition(":")
    if kind == "auto":
        kind = {"cpu": "cpu", "cuda": "triton"}.get(device.type, "reference")
    if kind == "cpu" and device.type != "cpu":
        raise OptionError(f"target='cpu' was given tensors on {device}", "Use target='auto'.")
    if kind == "triton":
        return gpu_architecture(name, device)
    return toolchain.this_cpu() if kind == "cpu" else None


class Compiler:
    """What the forward and backward functions of one graph are compiled for, and with."""

    def __init__(
        self, captured: Function, target: str, device: torch.device, dump: Dump | None
    ) -> None:
        self.device, self.dump = device, dump
        self.passes = PassManager(functools.partial(pullback, device=device), self._observe)
        self.architecture = _architecture(target, device)  # None on the reference target
        # Passes make `while` loops too, as for checkpoints, but only the user's can be endless.
        self.may_not_end = any(op.name == "while" for op in walk(captured.ops))

    @property
    def target(self) -> str:
        if self.architecture is None or isinstance(self.architecture, Cpu):
            return "cpu" if self.architecture else "reference"
        return f"triton:{self.architecture.name}"

    def sources(self, program: host.Program) -> tuple[str, dict[str, str]]:
        """The host's Python, and by name the source of each kernel, or loop that C steps."""
        if isinstance(self.architecture, Cpu):
            module = Module(program, self.architecture)
            return module.host, module.sources | module.loops
        return print_host(program), {k.name: print_kernel(k) for k in program.kernels}

    def load(self, program: host.Program) -> Callable[..., list[Any]]:
        if isinstance(self.architecture, Cpu):
            return native.load(Module(program, self.architecture))
        run: Callable[..., list[Any]] = triton_runtime().load(program, self.device)
        return run

    def _observe(self, name: str, function: Function) -> None:
        if self.dump:
            self.dump.add(f"{name}.ir", to_text(function))


class Executable:
    def __init__(
        self,
        function: Function,
        compiler: Compiler,
        sparse: Collection[int] = (),
        read: Collection[int] = (),
    ) -> None:
        """The results at `sparse` are kept as rows where they can be. See `split_rows`.

        For `read`, see `plan`.
        """
        self.compiler, self._read = compiler, read
        self.function, self.split = split_rows(compiler.passes.optimize(function, sparse), sparse)
        if self.split:
            compiler.passes.after(f"{function.name}.split_rows", self.function)
        self.load = compiled_once(self._load)
        self.parameters = Parameters(self.function, compiler.device)

    def plan(self, kinds: Sequence[ArgumentKind], sizes: Sizes = ()) -> host.Program:
        """The kernels and host code for arguments with these strides, and about these sizes."""
        compiler = self.compiler
        assert compiler.architecture
        with compiling():
            function = with_examples(self.function, dict(sizes)) if sizes else self.function
            after, may_not_end = compiler.passes.after, compiler.may_not_end
            program = plan(function, kinds, compiler.architecture, after, may_not_end, self._read)
            if isinstance(compiler.architecture, Cpu):
                program = own_matmuls(program, compiler.architecture)
        if compiler.dump:
            host_source, kernels = compiler.sources(program)
            for name, text in kernels.items():
                compiler.dump.add(name + (".c" if compiler.target == "cpu" else ".py"), text)
            compiler.dump.add(f"{self.function.name}.host.py", host_source)
        return program

    def __call__(self, args: Sequence[Any], owned: int = 0) -> list[Any]:
        """Run it, with gradients off. The caller may write to the first `owned` results.

        The arguments must have their parameters' types: see `Parameters.conformed`.
        """
        found = None if is_traced() else arguments.survey(args)
        if found is None:
            args = self.parameters.resolved(args)
            found = None if is_traced() else arguments.survey(args)
        if found is None:  # a tracer must see each op, and a fake tensor has no memory
            with torch_internals.without_autocast():
                results = interpret(self.function, args, self.compiler.device, in_place=False)
            return [*map(arguments.dense_copy, results[:owned]), *results[owned:]]
        kinds, storages = found
        return arguments.separated(self.load(*kinds)(*args), owned, storages)

    def _load(self, *kinds: ArgumentKind, sizes: Sizes = ()) -> Callable[..., list[Any]]:
        """Calls to torch run without autocast: its casts are in the IR already."""
        compiler, function = self.compiler, self.function
        without_autocast = torch_internals.without_autocast()
        if compiler.architecture is None:
            return without_autocast(lambda *args: interpret(function, args, compiler.device))
        with torch_internals.without_autocast():
            run = compiler.load(program := self.plan(kinds, sizes))
        calls_torch = any(isinstance(s, host.Call) for s, _ in host.walk(program.body))
        run = without_autocast(run) if calls_torch else run
        return self._by_size(run, kinds, sizes, program.limits) if program.limits else run

    def _by_size(
        self,
        run: Callable[..., list[Any]],
        kinds: Sequence[ArgumentKind],
        sizes: Sizes,
        limits: Mapping[int, int],
    ) -> Callable[..., list[Any]]:
        """`run`, or a program planned for the powers of two that hold a call's sizes."""
        planned = tuple(limits.items())
        other = compiled_once(lambda *found: self._load(*kinds, sizes=(*sizes, *found)))

        def dispatch(*args: Any) -> list[Any]:
            found = tuple((i, power_of_two(args[i])) for i in limits)
            return run(*args) if found == planned else other(*found)(*args)

        return dispatch
