"""An IR function that can be called. Each call runs the program that fits its arguments."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence
from typing import Any

from tritongrad import source
from tritongrad.compat.torch import torch_modes
from tritongrad.driver import arguments
from tritongrad.driver.arguments import Parameters
from tritongrad.driver.observers import is_traced
from tritongrad.driver.program_store import Compiler, Stored
from tritongrad.errors import FallbackWarning
from tritongrad.ir import Function, interpret
from tritongrad.ir.errors import TritongradError
from tritongrad.ir.host import ArgumentKind
from tritongrad.passes.lower.machine.model import power_of_two
from tritongrad.passes.optimize.sparse_gradients import split_rows
from tritongrad.runtime.program import Signature
from tritongrad.targets.base import Run


class Executable:
    def __init__(
        self,
        function: Function,
        compiler: Compiler,
        sparse: Collection[int] = (),
        read: Collection[int] = (),
        cotangents: Collection[int] = (),
    ) -> None:
        """Optimises `function`, which will not be differentiated any further.

        Args:
            sparse: the results to return as indices and rows, where possible. See `split_rows`.
            read: the integer results that the caller reads at once, which may be Python ints.
            cotangents: the parameters whose strides cannot be known before the call. They are
                made contiguous, so that one program, compiled in advance, serves every call.
                `_prepare_cotangents` has the one exception.
        """
        self.compiler, self._read, self._cotangents = compiler, tuple(read), cotangents
        self.function, self.split = split_rows(compiler.passes.optimize(function, sparse), sparse)
        if self.split:
            compiler.passes.after(f"{function.name}.split_rows", self.function)
        self.parameters = Parameters(self.function, compiler.device)
        self.ranks: tuple[int, ...] = ()  # autotuning sets these before any program is compiled
        self._failed: set[tuple[ArgumentKind, ...]] = set()  # see `_prepare_cotangents`

    def program(self, kinds: Sequence[ArgumentKind], sizes: Sequence[Any] = ()) -> Stored:
        """The program for arguments of these kinds. It may not be loaded yet.

        A kernel may hold a symbolic axis in one tile. Then there is a program for each power of two
        of that size. `sizes` has the size at its parameter's position, or None if it is not known.
        """
        signature = Signature(tuple(kinds), (), self._read, self.compiler.may_not_end, self.ranks)
        while True:
            stored = self.compiler.program(self.function, signature)
            limits = stored.program.limits
            needed = tuple(
                (i, n if sizes[i] is None else power_of_two(sizes[i])) for i, n in limits
            )
            if needed == limits:
                return stored
            signature = signature._replace(sizes=signature.sizes + needed)

    def __call__(self, args: Sequence[Any], owned: int = 0) -> list[Any]:
        """Run the function, with gradients off. The caller may write to the first `owned` results.

        The arguments must have their parameters' types: see `Parameters.conformed`.
        """
        found = None if is_traced() else arguments.survey(args)
        if found is None:
            args = self.parameters.resolved(args)
            found = None if is_traced() else arguments.survey(args)
        if found is None:  # a tracer must see each op, and a fake tensor has no memory
            with torch_modes.without_autocast():
                results = interpret(self.function, args, self.compiler.device, in_place=False)
            return [*map(arguments.dense_copy, results[:owned]), *results[owned:]]
        kinds, storages = found
        for i in self._cotangents:
            if kinds[i] != "dense":
                args = self._prepare_cotangents(args, kinds)
                break
        stored = self.compiler.store.get((self.function, tuple(kinds), ()))
        run = stored.run if stored and not stored.has_limits else None
        return arguments.separated((run or self._load(kinds, args))(*args), owned, storages)

    def _load(self, kinds: Sequence[ArgumentKind], args: Sequence[Any]) -> Run:
        stored = self.program(kinds, args)
        while stored.run is None:
            if not self.compiler.load([stored]):
                stored = self.program(kinds, args)
        return stored.run

    def _prepare_cotangents(self, args: Sequence[Any], kinds: list[ArgumentKind]) -> list[Any]:
        """`args`, with contiguous copies of the cotangents. It updates `kinds` to match.

        The cotangent of a `.sum()` is one number with strides of 0. If it stands for many, it gets
        a program of its own, and is copied only if that cannot be compiled.
        """
        args, target = [*args], self.compiler.target
        least_bytes = target.tuning.min_broadcast_cotangent_bytes
        broadcast = []
        for i in self._cotangents:
            if kinds[i] == "dense":
                continue
            if args[i].nbytes >= least_bytes and not any(kinds[i]):
                broadcast.append(i)
            else:
                args[i], kinds[i] = target.dense_copy(args[i]), "dense"
        if broadcast and tuple(kinds) not in self._failed:
            try:
                self._load(kinds, args)
                return args
            except TritongradError as error:
                self._failed.add(tuple(kinds))
                cause = f"backward copies a broadcast cotangent, as its own program failed: {error}"
                message = source.describe(source.caller(), cause, "The gradients are the same.")
                warnings.warn(message, FallbackWarning, stacklevel=1)
        for i in broadcast:
            args[i], kinds[i] = target.dense_copy(args[i]), "dense"
        return args
