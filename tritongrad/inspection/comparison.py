"""`compare`: run a call eagerly and compiled, and say whether the two agree."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tritongrad.compat.cpython.python_warnings import ignoring_warnings
from tritongrad.compat.torch import torch_fakes, torch_modes, torch_nn
from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.driver.compiled import CompiledFunction
from tritongrad.driver.differences import ABSENT, TOLERANCES, Row, distance, judge, largest
from tritongrad.driver.module import unwrap
from tritongrad.errors import CaptureError, FallbackWarning, InputError, OptionError
from tritongrad.inspection.reachable import Reachable
from tritongrad.inspection.trial import GRADIENT, Trial, TrialRunner
from tritongrad.options import Options

Verdict = Literal["agree", "differ", "inconclusive"]

_ROWS_SHOWN = 40  # the most agreeing rows to print
_NOISE_MARGIN = 10  # one sample of rounding noise is seldom that many times another
_SENSITIVE = "eager itself moves this far if its inputs are rounded differently"


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. It is true if the two runs agree, and prints as a table."""

    verdict: Verdict
    reason: str
    rows: Mapping[str, Row] = dataclasses.field(default_factory=dict)
    eager_seconds: float | None = None  # forward and backward, at the best of a few runs
    compiled_seconds: float | None = None
    compilation_seconds: float | None = None

    def __bool__(self) -> bool:
        return self.verdict == "agree"

    def __repr__(self) -> str:
        verdict = f"{self.verdict.capitalize()}: {self.reason}"
        return "\n\n".join(filter(None, ["\n".join(self._table()), self._times(), verdict]))

    def _table(self) -> Iterator[str]:
        agreeing = [row for row in self.rows.values() if row.agrees]
        hidden = {x.name for x in sorted(agreeing, key=lambda x: -(x.error or 0))[_ROWS_SHOWN:]}
        if rows := [row for row in self.rows.values() if row.name not in hidden]:
            width = max(len(row.name) for row in rows)
            yield f"{'':{width}}    error  tolerance"
            for name, error, tolerance, agrees, note in rows:
                numbers = "" if error is None else f"{error:7.1e}  {tolerance:9.0e}"
                mark = "ok" if agrees else "DIFFERS"
                yield f"{name:{width}}  {numbers:18}  {mark}{note and ': '}{note}"
        if hidden:
            yield f"{len(hidden)} more agree, with no larger error."

    def _times(self) -> str:
        eager, compiled = self.eager_seconds, self.compiled_seconds
        if eager is None or compiled is None:
            return ""
        return (
            f"Eager takes {eager * 1e3:,.3f} ms, and compiled {compiled * 1e3:,.3f} ms: "
            f"{eager / compiled:.2f} times as fast. "
            f"Compiling took {self.compilation_seconds:.1f} s."
        )


def compare(fn_or_module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Run `fn_or_module(*args, **kwargs)` and its backward, eagerly and compiled, on copies.

    Given the result of `compile`, it uses that one's options.
    """
    if not callable(fn_or_module):
        cause = f"compare takes a function or a module, but got {type(fn_or_module).__name__}"
        raise OptionError(cause, "Pass the arguments after it, as in compare(fn, x).")
    fn, options = unwrap(fn_or_module)
    options = options or Options()
    call = TrialRunner(fn, args, kwargs)
    found = Reachable(call.roots)
    for name, x in found.leaves.items():
        if isinstance(x, Tensor) and (x.is_meta or isinstance(x, torch_fakes.FakeTensor)):
            return Comparison("inconclusive", f"`{name}` has no values. Only `explain` takes that.")
    modules = (x for x in found.objects.values() if isinstance(x, torch.nn.Module))
    if any(map(torch_nn.awaits_first_call, modules)):
        return Comparison(
            "inconclusive", "a lazy module has no parameters yet. TrialRunner it once first."
        )
    compiled = CompiledFunction(fn, dataclasses.replace(options, fullgraph=True))

    def compiled_for(copy: Any) -> CompiledFunction:
        compiled.__wrapped__ = copy  # its graphs fetch their tensors by path, so most fit any copy
        return compiled

    precision = _Precision()
    expected, actual = call.run(precision.watching), call.run(compiled_for)
    if isinstance(actual.error, CaptureError) and expected.error is None and not options.fullgraph:
        compiled = CompiledFunction(fn, options)
        with ignoring_warnings(FallbackWarning):
            call.run(compiled_for)  # which may only rehearse its loops
            partly = call.run(compiled_for)
        actual = partly if compiled.has_compiled_loops else actual
    if expected.error is not None or actual.error is not None:
        return Comparison(*_of_errors(actual, expected, options))
    rows = _rows(actual, expected, found.leaves, TOLERANCES[precision.coarsest])
    if not expected.is_random and any(row.error for row in rows if not row.agrees):
        nudged = call.run(_as_it_is, nudge=2 * torch.finfo(precision.coarsest).eps)
        rows = [_allowing_for_noise(row, actual, expected, nudged) for row in rows]
    with ignoring_warnings(FallbackWarning):
        seconds = call.best_time(_as_it_is), call.best_time(compiled_for)
    compilation = max(actual.seconds - (seconds[1] or 0.0), 0.0)
    verdict = _of_rows(rows, expected.is_random)
    return Comparison(*verdict, {row.name: row for row in rows}, *seconds, compilation)


def _as_it_is(fn: Any) -> Any:
    return fn


class _Precision(TorchFunctionMode):
    """Finds the coarsest dtype that a call computes in. Under autocast no result may have it."""

    coarsest = torch.float64

    def watching(self, fn: Any) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            with self:
                return fn(*args, **kwargs)

        return watched

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for x in pytree.tree_leaves(result):
            if isinstance(x, Tensor) and (dtype := x.dtype.to_real()) in TOLERANCES:
                if dtype == torch.float32 and x.is_cuda and _may_use_tf32(func):
                    dtype = torch.float16  # which has as many digits
                self.coarsest = max(self.coarsest, dtype, key=TOLERANCES.__getitem__)
        return result


def _may_use_tf32(func: Any) -> bool:
    """Whether `func` may use TF32. By default cuDNN's convolutions and recurrent layers do."""
    by_cudnn = getattr(func, "__name__", "").startswith(("conv", "lstm", "gru", "rnn_"))
    return by_cudnn or torch_modes.allows_tf32()


def _values(trial: Trial) -> dict[str, Any]:
    return trial.results | trial.gradients | {f"{k} afterwards": x for k, x in trial.state.items()}


def _rows(actual: Trial, expected: Trial, before: Mapping[str, Any], least: float) -> list[Row]:
    """A row for each result and gradient, and for whatever state either run has changed."""

    def is_untouched(name: str) -> bool:
        ends = (trial.state.get(name, ABSENT) for trial in (actual, expected))
        return name not in actual.changed | expected.changed and all(
            judge(name, end, before.get(name, ABSENT), 0.0).error == 0 for end in ends
        )

    untouched = {f"{x} afterwards" for x in expected.state | actual.state if is_untouched(x)}
    ours, eager = _values(actual), _values(expected)
    return [
        judge(name, ours.get(name, ABSENT), eager.get(name, ABSENT), least)
        for name in eager | ours
        if name not in untouched
    ]


def _allowing_for_noise(row: Row, actual: Trial, expected: Trial, nudged: Trial) -> Row:
    """Judge a differing row again, by how far eager moves when its inputs are `nudged`.

    A gradient that should cancel, such as a bias's before a batch norm, is all rounding error.
    """
    if row.agrees or not row.tolerance:
        return row
    ours, eager, other = (_values(trial).get(row.name) for trial in (actual, expected, nudged))
    if not isinstance(eager, Tensor) or judge(row.name, other, eager, 0.0).error is None:
        return row
    assert isinstance(ours, Tensor) and isinstance(other, Tensor)
    gap, noise = distance(ours, eager), distance(other, eager)
    if not gap <= _NOISE_MARGIN * noise < math.inf:
        return row
    gradients = [largest(x) for x in expected.gradients.values() if x is not None]
    if row.name.startswith(GRADIENT) and gap <= row.tolerance * max(gradients):
        return row._replace(agrees=True, note="it nearly cancels, and the rest is rounding")
    return row._replace(note=_SENSITIVE)


def _of_rows(rows: Sequence[Row], is_random: bool) -> tuple[Verdict, str]:
    differing = [row for row in rows if not row.agrees]
    certain = [x for x in differing if x.error is None or not (is_random or x.note == _SENSITIVE)]
    if certain:
        others = f", and {len(certain) - 1} more" if len(certain) > 1 else ""
        return "differ", f"rounding does not explain the {certain[0].name}{others}."
    if differing and is_random:
        return "inconclusive", (
            "the call draws random numbers, and compiled code draws other ones. "
            "Switch dropout off with .eval(), or pass the draws in."
        )
    if differing:
        return "inconclusive", (
            "the call magnifies rounding errors too much. Try float64, or fewer steps."
        )
    if all(row.note == "None in both" for row in rows):
        return "inconclusive", "the call returns nothing and changes nothing."
    return "agree", "compiled and eager are equal, within rounding."


def _of_errors(actual: Trial, expected: Trial, options: Options) -> tuple[Verdict, str]:
    def told(trial: Trial) -> str:
        return f"{type(trial.error).__name__} in {trial.direction}: {trial.error}"

    ours, eager = actual.error, expected.error
    is_refused = isinstance(ours, CaptureError) and actual.direction == "forward"
    if eager is not None and (is_refused or isinstance(ours, type(eager))):
        return "inconclusive", f"both runs raise. The eager one raises {told(expected)}"
    if is_refused and not isinstance(ours, InputError) and not options.fullgraph:
        return "inconclusive", f"the call falls back to eager, so this proves nothing.\n{ours}"
    if eager is None:
        return "differ", f"only the compiled run raises {told(actual)}"
    if ours is None:
        return "differ", f"only the eager run raises {told(expected)}"
    return (
        "differ",
        f"the eager run raises {told(expected)}\nThe compiled one raises {told(actual)}",
    )
