"""The GPU check's jobs that compare values and gradients with eager's: programs, and cases."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from peers import WHILES
from torch import Tensor

import programs
from harness.gpu_device import compile, job, skipped
from harness.gpu_judge import Judge, converted, observe
from harness.gpu_scheduler import Result
from support.samples import cases, kernel_cases
from support.samples.variants import VARIANTS

# By name: the function, what makes its arguments, and its sizes.
PROGRAMS = {
    fn.__name__: (fn, arguments, programs.SIZES[fn.__name__])
    for fn, arguments in programs.ARGUMENTS.items()
} | VARIANTS
CASES: dict[str, Callable[..., None]] = {
    name.removeprefix("case_"): case
    for module in (cases, kernel_cases)
    for name, case in vars(module).items()
    if name.startswith("case_")
}
# These cases are about falling back to eager, which `fullgraph=True` would refuse.
RUN_EAGERLY = "carry_grows_on_every_trip", "arguments_start_to_alias_on_a_later_call"
# The tolerances of these loops are finer than bfloat16 resolves.
ENDLESS_IN_BFLOAT16 = *WHILES, "kepler"

# Every other program's first size is its number of iterations.
_UNCOUNTED = *ENDLESS_IN_BFLOAT16, "equilibrium", "conjugate_gradient", "gated_norm"
_SHORTER_TRIPS = 32, 6, 2


def shorter(name: str, size: Sequence[float]) -> list[tuple[float, ...]]:
    """Sizes that are as wide as `size`, with ever shorter loops."""
    if name == "adaptive_ode":
        return [(size[0], end) for end in (2.0, 0.2) if end < size[1]]
    if name in _UNCOUNTED:
        return []
    return [(trips, *size[1:]) for trips in _SHORTER_TRIPS if trips < size[0]]


def problem(
    device: str, name: str, size: Any, dtype: torch.dtype = torch.float32
) -> tuple[Callable[..., Tensor], list[Tensor]]:
    """A benchmark program or a variant, and its arguments. `size` names a size, or is one."""
    fn, arguments, sizes = PROGRAMS[name]
    torch.manual_seed(0)
    return fn, [converted(x, dtype, device) for x in arguments(*sizes.get(size, size))]


def _compare(device: str, name: str, size: Sequence[float], dtype: torch.dtype) -> Result:
    fn, args = problem(device, name, size, dtype)
    judge = Judge(fn, args, dtype)
    verdict = judge.verdict([*observe(compile(fn), args).values()])
    if not all(x.isfinite().all() for x in judge.eager.values()):
        return {"status": "undecided", "detail": "eager's own results are not finite"}
    return verdict


@job
def program(device: str, name: str, size: str, dtype: str) -> Result:
    """Where rounding swamps a long loop, a shorter one of the same width decides."""
    whole = PROGRAMS[name][2][size]
    for tried in [whole, *shorter(name, whole)]:
        result = _compare(device, name, tried, getattr(torch, dtype))
        if result["status"] == "ok":
            return result if tried == whole else result | {"shortened": tried}
    return result


@job
def case(device: str, name: str) -> Result | None:
    if device == "cpu" and name in kernel_cases.NEED_A_GPU:
        return skipped("it needs a GPU")
    compiler = functools.partial(compile, fullgraph=name not in RUN_EAGERLY)
    with torch.device(device):
        CASES[name](compiler)
    return None


def can_change_type(name: str) -> bool:
    """Whether the case leaves its comparisons to `agree`, which `case_in_bfloat16` replaces."""
    return "agree" in CASES[name].__code__.co_names and name not in RUN_EAGERLY


@job
def case_in_bfloat16(device: str, name: str) -> Result:
    """Makes each of the case's float32 calls in bfloat16."""
    if device == "cpu" and name in kernel_cases.NEED_A_GPU:
        return skipped("it needs a GPU")
    verdicts, half = [], torch.bfloat16

    def agree(compile: Any, fn: Any, *calls: Sequence[Any], **options: Any) -> None:
        if options:  # it asks for a precision, or an order, that bfloat16 cannot give
            return
        twin = converted(fn, half)
        compiled, weights = compile(twin), [*getattr(fn, "parameters", list)()]
        for call in calls:
            if any(getattr(x, "dtype", None) == torch.float32 for x in [*call, *weights]):
                args = [converted(x, half) for x in call]
                found = observe(compiled, [converted(x, half) for x in args], twin)
                verdicts.append(Judge(twin, args, half).verdict([*found.values()]))

    with (
        torch.device(device),
        mock.patch.object(sys.modules[CASES[name].__module__], "agree", agree),
    ):
        CASES[name](compile)
    if not verdicts:
        return skipped("it is about its own types or precision")
    return max(verdicts, key=lambda verdict: verdict.get("error", float("inf")))
