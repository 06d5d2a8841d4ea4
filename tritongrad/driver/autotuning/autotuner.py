"""The search for the fastest way to compile a call.

It is greedy. It starts from the default, and tries one change at a time to the fastest way so far:
first each later plan of each loop, and then other values of each threshold that the compiler has
read. A change is taken if it computes what the default does, and is clearly faster.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import warnings
from collections.abc import Iterator

import torch

from tritongrad import blame, source
from tritongrad.driver import call_to_programs
from tritongrad.driver.autotuning import measurements, outcomes
from tritongrad.driver.autotuning.configs import Config, other_thresholds
from tritongrad.driver.autotuning.measurements import Bench, Contender, Values
from tritongrad.driver.autotuning.outcomes import Outcome, Tried
from tritongrad.driver.dump import Dump
from tritongrad.driver.graph import Graph
from tritongrad.errors import CaptureError, FallbackWarning, OptionError
from tritongrad.frontend.capture import Captured
from tritongrad.ir import extern, host
from tritongrad.targets import Target
from tritongrad.tuning import watched

_VARIABLE = "TRITONGRAD_AUTOTUNE_SECONDS"
_PASSED_ON = (Warning, OSError)  # as from a warnings filter, a full disk or the user's alarm


def tuned_graph(captured: Captured, target: Target, dump: Dump | None) -> Graph:
    """`build_graph`, in the fastest way. It is searched for, unless the cache has it."""
    if _obstacle(captured, target):
        return call_to_programs.build_graph(captured, target, dump)
    key, budget = outcomes.key_of(captured, target), _budget(target)
    outcome = outcomes.recall(key)
    is_capturing = captured.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    if budget and not is_capturing and not (outcome and outcome.is_final(budget)):
        outcomes.remember(key, outcome := _Search(captured, target, budget).run())
    return (outcome or Outcome()).winner.graph(captured, target, dump)


def known_outcome(captured: Captured, target: Target) -> Outcome:
    """What an earlier search has found for this call. It runs nothing."""
    if obstacle := _obstacle(captured, target):
        return Outcome(obstacle)
    found = outcomes.recall(outcomes.key_of(captured, target))
    return found or Outcome("no such call has been timed on this device yet")


def _obstacle(captured: Captured, target: Target) -> str | None:
    if captured.is_transformed:
        return "it runs under a transform"
    if not target.can_be_timed:
        return "it would not run as kernels on a device that is here"
    if custom := extern.custom_operators(captured.function):
        return f"it calls {custom[0]}, which may have side effects"
    return None


def _budget(target: Target) -> float:
    if not (text := os.environ.get(_VARIABLE)):
        return target.tuning.autotune_seconds
    with contextlib.suppress(ValueError):
        if (seconds := float(text)) >= 0:
            return seconds
    raise OptionError(f"${_VARIABLE} is {text!r}", "Give a number of seconds, such as 300.")


def _show(text: str) -> None:
    if sys.stderr:  # a windowed program has none
        print(source.printable(text), file=sys.stderr, flush=True)


class _Search:
    def __init__(self, captured: Captured, target: Target, budget: float) -> None:
        self.captured, self.target, self.budget = captured, target, budget
        self.start = measurements.clock()
        self.read: set[str] = set()  # the thresholds that the default depends on
        watching = target.with_tuning(watched(target.tuning, self.read))
        self.config = Config()
        self.best = Contender(self.config.graph(captured, watching), captured.inputs)
        call_to_programs.load(self.best.graph, captured.inputs)
        self.seen = {self.best.code}
        self.tried: list[Tried] = []
        self.faults: list[Tried] = []

    def run(self) -> Outcome:
        name, target = self.captured.function.name, self.target
        _show(f"tritongrad: autotuning {name} for {target.name}, for up to {self.budget:g} s")
        try:
            self.bench = Bench(self.best.graph, self.captured.inputs)
            self.expected = self.bench.run(self.best)
        except _PASSED_ON:
            raise
        except Exception as error:  # a check of the user's may raise anything, as the call will too
            outcome = Outcome(f"its trial run raised {blame.cause_of(error)}")
        else:
            is_cut_short = any(self._elapsed() >= self.budget for _ in self._steps())
            cut_short_at = self.budget if is_cut_short else None
            outcome = Outcome("", self.tried, self.config, cut_short_at)
        _show(f"tritongrad: {name}: {outcome}")
        if self.faults:
            cause = "autotuning has dropped " + "; ".join(
                f"{x.change}, as {x.reason}" for x in self.faults
            )
            remedy = "Unless the function magnifies rounding errors, please report it."
            warnings.warn(source.describe(source.caller(), cause, remedy), FallbackWarning, 1)
        return outcome

    def _elapsed(self) -> float:
        return measurements.clock() - self.start

    def _steps(self) -> Iterator[None]:
        """Try every change. It yields before each, so that the caller can stop it there."""
        for direction in self.best.programs:
            for number in itertools.count():  # a plan may turn its loop into several
                loops = self._loops(self.best, direction)
                if number > max(loops, default=-1):
                    break
                loop = loops.get(number)
                while loop and not loop.is_last:
                    yield
                    loop = self._try_plan_after(loop, direction)
        for name, value in other_thresholds(self.target.tuning, self.read):
            yield
            config = self.config.with_threshold(name, value)
            if contender := self._compile(config, change := f"{name} = {value}"):
                self._try(contender, config, change)

    @staticmethod
    def _loops(contender: Contender, direction: str) -> dict[int, host.Scheduled]:
        return {x.number: x for x in contender.programs[direction].lowered.schedules}

    def _try_plan_after(self, loop: host.Scheduled, direction: str) -> host.Scheduled | None:
        """Returns the plan that was tried: the first after `loop`'s that is not rejected."""
        config = self.config.with_rank(direction, loop.number, loop.rank + 1)
        line = f" at line {loop.location.line}" if loop.location else ""
        place = f"the {direction} {loop.kind}{line}"
        contender = self._compile(config, f"plan {loop.rank + 2} of {place}")
        later = contender and self._loops(contender, direction).get(loop.number)
        if not contender or not later or later.rank <= loop.rank:
            return None
        details = f" ({later.details})" if later.details else ""
        self._try(contender, config, f"{place} {later.schedule}{details}")
        return later

    def _compile(self, config: Config, change: str) -> Contender | None:
        with self._dropping(change):
            return Contender(config.graph(self.captured, self.target), self.captured.inputs)
        return None

    def _try(self, contender: Contender, config: Config, change: str) -> None:
        if contender.code in self.seen:
            return
        self.seen.add(contender.code)
        tuning = self.target.tuning
        with self._dropping(change):
            call_to_programs.load(contender.graph, self.captured.inputs)
            if self._is_acceptable(self.bench.run(contender), change):  # which also warms it up
                so_far, seconds = self.bench.race(self.best, contender, tuning)
                is_faster = seconds * tuning.autotune_min_gain < so_far
                self._note(Tried(change, "taken" if is_faster else "no faster", seconds, so_far))
                if is_faster:
                    self.best, self.config = contender, config

    def _is_acceptable(self, values: Values, change: str) -> bool:
        tuning, usual = self.target.tuning, self.expected.saved_bytes
        most_bytes = max(usual * tuning.autotune_max_saved_ratio, tuning.autotune_free_bytes)
        if difference := self.bench.difference(values, self.expected):
            self._drop(change, difference, is_fault=True)
        elif values.saved_bytes > most_bytes:
            self._drop(change, f"it saves {values.saved_bytes:,} bytes, and the default {usual:,}")
        return not difference and values.saved_bytes <= most_bytes

    @contextlib.contextmanager
    def _dropping(self, change: str) -> Iterator[None]:
        """The default has compiled and run, so a change that does not is only dropped."""
        try:
            yield
        except (MemoryError, torch.OutOfMemoryError):
            self._drop(change, "it ran out of memory")
        except _PASSED_ON:
            raise
        except Exception as error:
            is_refused = isinstance(error, CaptureError) and not blame.is_ours(error)
            self._drop(change, f"it raised {blame.cause_of(error)}", is_fault=not is_refused)

    def _drop(self, change: str, reason: str, is_fault: bool = False) -> None:
        self._note(tried := Tried(change, "dropped", reason=reason))
        if is_fault:
            self.faults.append(tried)

    def _note(self, tried: Tried) -> None:
        self.tried.append(tried)
        _show(f"{self._elapsed():6.0f} s  {tried.verdict:<11}{tried.change}: {tried.finding}")
