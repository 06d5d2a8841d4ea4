"""Runs a call's compiled forward and backward, to check them and to time them.

Only the compiled programs run, and those are pure. So no argument is written to, no random number
is drawn from torch's generator, autograd records nothing, and none of the user's Python runs.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad.compat.torch import torch_modes
from tritongrad.driver import call_to_programs
from tritongrad.driver.autograd import saving
from tritongrad.driver.autograd.differentiable import Differentiable
from tritongrad.driver.differences import TOLERANCES, distance, largest
from tritongrad.driver.graph import Graph
from tritongrad.tuning import Tuning

clock = time.perf_counter

_COMPARED_AT_ONCE = 2**22  # elements, which are widened to float64


class Values(NamedTuple):
    """What one run has computed."""

    tensors: dict[tuple[str, int], Tensor]  # the results and the gradients, by name and position
    saved_bytes: int


class Contender:
    """One way to compile the call, lowered and printed."""

    def __init__(self, graph: Graph, inputs: Sequence[Tensor]) -> None:
        assert isinstance(graph.compiled, Differentiable)
        self.graph, self.compiled = graph, graph.compiled
        stored = call_to_programs.usual_programs(self.compiled, *graph.signature(inputs))
        self.programs = {direction: x.program for direction, x in stored.items()}

    @property
    def code(self) -> str:
        """Two contenders with the same code need not both be timed."""
        programs = self.programs.values()
        return repr([(x.sources, [k.warps for k in x.lowered.kernels]) for x in programs])


class Bench:
    """The call's arguments, and a random cotangent for each of its results."""

    def __init__(self, graph: Graph, inputs: Sequence[Tensor]) -> None:
        self.device, self.inputs = graph.captured.device, inputs
        self.arguments = [*map(_private, graph.trial_arguments(inputs))]
        self._cotangents: dict[tuple[int, torch.Size], Tensor] = {}
        self._generator = torch.Generator(self.device).manual_seed(0)

    @torch.no_grad()
    def run(self, contender: Contender) -> Values:
        """Forward, and the backward from all results."""
        owner, args = contender.compiled, self.arguments
        results = owner.forward(args, owner.result_count)
        tensors = {(f"result {j}", j): x for j, x in enumerate(results[: owner.result_count])}
        residuals = results[len(owner.tracked) :]
        given = {id(x) for x in (*args, *tensors.values())}
        saved_bytes = sum(getattr(x, "nbytes", 0) for x in residuals if id(x) not in given)
        if backward := owner.usual_backward():
            saving.copy_volatile(residuals, owner.volatile_residuals)
            seeded = (owner.wirings.widest.tracked[n] for n in backward.seeded)
            seeds = [self._cotangent(j, results[j]) for j in seeded]
            gradients = owner.assemble(backward, [*residuals, *seeds], lambda i: args[i].shape)
            for i, gradient in zip(backward.computed, gradients, strict=True):
                tensors[f"gradient of `{owner.function.params[i].label}`", i] = gradient
        return Values(tensors, saved_bytes)

    def _cotangent(self, position: int, result: Tensor) -> Tensor:
        key = position, result.shape  # the data may decide a size
        if key not in self._cotangents:
            self._cotangents[key] = torch.empty_like(result).normal_(generator=self._generator)
        return self._cotangents[key]

    def seconds(self, contender: Contender) -> float:
        """The time of one run, from the first call of the host to the end of the last kernel."""
        self._wait()
        start = clock()
        self.run(contender)
        self._wait()
        return clock() - start

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def race(self, old: Contender, new: Contender, tuning: Tuning) -> tuple[float, float]:
        """The least time of each. They take turns, so that a busy machine slows both alike."""
        olds, news = list[float](), list[float]()
        while len(news) < tuning.autotune_max_runs:
            olds.append(self.seconds(old))
            news.append(self.seconds(new))
            is_long_enough = sum(olds) + sum(news) >= tuning.autotune_race_seconds
            if is_long_enough and len(news) >= tuning.autotune_min_runs:
                break
            if is_long_enough and min(news) > min(olds) * tuning.autotune_hopeless_ratio:
                break
        return min(olds), min(news)

    def difference(self, actual: Values, expected: Values) -> str | None:
        """How `actual` differs by more than rounding should, if it does."""
        dtypes = {x.dtype for x in (*self.inputs, *expected.tensors.values())}
        if self.device.type == "cuda" and torch_modes.allows_tf32():
            dtypes.add(torch.float16)  # TF32 has its precision
        tolerance = max(TOLERANCES.get(x.to_real(), 0.0) for x in dtypes)
        if actual.tensors.keys() != expected.tensors.keys():
            return "it has other gradients than the default"
        for (name, position), y in expected.tensors.items():
            x = actual.tensors[name, position]
            if x.shape != y.shape:
                return f"its {name} has another shape than the default's"
            parts = [z.to_dense().flatten().split(_COMPARED_AT_ONCE) for z in (x, y)]
            gap, scale = max(map(distance, *parts)), max(map(largest, parts[1]))
            if gap > (tolerance * scale if y.is_floating_point() or y.is_complex() else 0):
                return f"its {name} differs from the default's by {gap:.3g} in {scale:.3g}"
        return None


def _private(x: Any) -> Any:
    """A copy of `x`. A view with gaps stays as it is, since kernels are made for its strides."""
    if not isinstance(x, Tensor):
        return x
    copy = x.detach().clone()
    return copy if copy.stride() == x.stride() else x.detach()
