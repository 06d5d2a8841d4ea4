"""Runs a call once, forward and backward, in a sandbox, and records all that it did."""

from __future__ import annotations

import contextlib
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from tritongrad.compat.cpython import python_features
from tritongrad.compat.torch import torch_tensors
from tritongrad.inspection.reachable import Named, Reachable
from tritongrad.inspection.sandbox import Sandbox

Wrap = Callable[[Any], Any]

GRADIENT = "gradient of "
_TIMED_RUNS, _TIMED_SECONDS = 7, 1.0  # timing stops at the first of these


@dataclass
class Trial:
    results: dict[str, Any] = field(default_factory=dict)
    gradients: dict[str, Tensor | None] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)  # what the call can reach, afterwards
    changed: set[str] = field(default_factory=set)  # the names of what it wrote or replaced there
    seconds: float = 0.0
    is_random: bool = False
    error: Exception | None = None
    direction: str = "forward"  # the last direction that was started


class TrialRunner:
    def __init__(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        try:
            signature = python_features.signature(
                fn.forward if isinstance(fn, torch.nn.Module) else fn
            )
            parameters = list(signature.parameters.values())
        except (TypeError, ValueError):  # a builtin has none
            parameters = []
        names = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD][: len(args)]
        names += [f"args[{i}]" for i in range(len(names), len(args))]
        self.roots = [("self", fn), *zip(names, args, strict=True), *kwargs.items()]
        self._keywords = list(kwargs)
        self._is_reentrant = False

    def run(self, wrap: Wrap, nudge: float = 0.0) -> Trial:
        """Call what `wrap` makes of a copy of the function."""
        sandbox = Sandbox(self.roots, nudge)
        with sandbox.entered():
            trial = self._run_in(sandbox, wrap)
        if "use_reentrant=True" in str(trial.error) and not self._is_reentrant:
            self._is_reentrant = True
            return self.run(wrap, nudge)
        return trial

    def best_time(self, wrap: Wrap) -> float | None:
        """The best of a few runs on one copy. The first two may compile, as a module's state
        settles.
        """
        sandbox, times = Sandbox(self.roots), list[float]()
        with sandbox.entered():
            while len(times) < _TIMED_RUNS and sum(times[2:]) < _TIMED_SECONDS:
                if (trial := self._run_in(sandbox, wrap)).error is not None:
                    break  # not every call can be made twice
                times.append(trial.seconds)
        return min(times, default=None)

    def parts(self, sandbox: Sandbox) -> tuple[Any, list[Any], dict[str, Any]]:
        """The copies of the function, its arguments and its keyword arguments."""
        fn, *values = (x for _, x in sandbox.roots)
        args = values[: len(values) - len(self._keywords)]
        return fn, args, dict(zip(self._keywords, values[len(args) :], strict=True))

    def _run_in(self, sandbox: Sandbox, wrap: Wrap) -> Trial:
        trial, before, generators = Trial(), _stamps(sandbox.roots), _generator_states()
        fn, args, kwargs = self.parts(sandbox)
        call = wrap(fn)
        with _timed(trial):
            result = call(*args, **kwargs)
        if trial.error is None:
            trial.results = Reachable([("result", result)], enters_code=False).leaves
            trial.state = Reachable(sandbox.roots).leaves
            after = _stamps(sandbox.roots)
            trial.changed = {x for x in after if x not in before or before[x][1:] != after[x][1:]}
            self._backward(trial, sandbox.wrt)
        trial.is_random = _generator_states() != generators
        return trial

    def _backward(self, trial: Trial, wrt: Mapping[str, Tensor]) -> None:
        """Each result, and each tensor that the call leaves behind, gets a random cotangent."""
        left = {name: x for name, x in trial.state.items() if name in trial.changed}
        outputs = {
            name: y
            for name, y in (trial.results | left).items()
            if isinstance(y, Tensor) and y.requires_grad and (name not in left or not y.is_leaf)
        }
        ys, xs = list(outputs.values()), list(wrt.values())
        trial.gradients = dict.fromkeys(GRADIENT + name for name in wrt)
        if not ys or not xs:
            return
        cotangents, trial.direction = [*map(_cotangent, outputs, ys)], "backward"
        with _timed(trial):
            if self._is_reentrant:  # such a checkpoint can only accumulate into `.grad`
                torch.autograd.backward(ys, cotangents)
                found: Sequence[Tensor | None] = [x.grad for x in xs]
            else:
                found = torch.autograd.grad(ys, xs, cotangents, allow_unused=True)
            trial.gradients = dict(zip(trial.gradients, found, strict=True))


def _cotangent(name: str, y: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(y.shape, generator=generator, device="cpu", dtype=y.dtype).to(y.device)


def _stamps(roots: Sequence[Named]) -> dict[str, tuple[Any, ...]]:
    """For each tensor: itself, which keeps its id from being reused, its id and its version."""
    tensors = Reachable(roots).leaves.items()
    return {
        name: (x, id(x), torch_tensors.version(x))
        for name, x in tensors
        if isinstance(x, Tensor) and not is_lazy(x)
    }


def _generator_states() -> list[bytes]:
    generators = torch.default_generator, *torch.cuda.default_generators
    return [generator.get_state().numpy().tobytes() for generator in generators]


@contextlib.contextmanager
def _timed(trial: Trial) -> Iterator[None]:
    """Add the block's time to `trial`. An exception is stored there, and not raised."""
    _synchronize()
    start = time.perf_counter()
    try:
        yield
        _synchronize()
    except Exception as error:
        trial.error = error
    trial.seconds += time.perf_counter() - start


def _synchronize() -> None:
    for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        if torch.cuda.memory_reserved(index):  # waiting for an unused GPU would set it up
            torch.cuda.synchronize(index)
