"""Lets Python run a loop once, to see whether the program could tell compiled results from eager's.

    for x in xs:                In eager code `h` is `hs[-1]`, and is computed from `hs[2]`.
        h = cell(h, x)          A compiled loop returns new tensors, with no path between them.
        hs.append(h)
    relu_(h)                    So the write would miss `hs[-1]`,
    saliency(h, hs[2])          and this gradient would be None.

Such a use may be in any caller or callee, so the source does not show it. But it leaves a trace on
the tensors, which a `Rehearsal` looks for when the call ends.
"""

from __future__ import annotations

import collections
import itertools
import threading
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.torch import torch_autograd, torch_tensors
from tritongrad.frontend.breaks.outlining import Exit, Outline, Variables
from tritongrad.frontend.state.value_kinds import is_a

INSPECTED = "the program asks for gradients that would have to flow between this loop's results"
_WRITTEN = "the program writes in place to memory that a result of this loop shares"
_SEPARATE = "the program runs a backward of its own for each of this loop's results"

_DEEPEST = 5  # attributes and items, from a variable
_MOST_OBJECTS = 100_000

_Path = tuple[Any, ...]  # a variable's name, and then keys

_thread = threading.local()  # `visit` is the running one. It is weak, as a loop may return.


def is_running() -> bool:
    """Whether this is inside a rehearsed loop, whose graph has the loops inside it already.

    A checkpoint does not count, since it runs again later, and must then save the same tensors.
    """
    visit = getattr(_thread, "visit", None)
    return visit is not None and visit() is not None and not torch_autograd.has_saved_tensor_hooks()


class Visit:
    """One run of a loop by Python. It is false, so that the rewritten code runs the loop."""

    def __init__(self, rehearsal: Rehearsal, outline: Outline, variables: Variables) -> None:
        self._rehearsal, self._outline, self._variables = rehearsal, outline, variables
        self._before = {path: (x, torch_tensors.version(x)) for path, x in self._tensors()}
        _thread.visit = weakref.ref(self)

    def __bool__(self) -> bool:
        return False

    def run(self) -> Exit:
        """Run the loop from here, for a caller that cannot call `end`."""
        ended = self._outline.run_in_python(self._variables)
        self.end(ended.value)
        return ended

    def end(self, value: Any = None) -> None:
        """Watch the tensors that the loop has left in variables, in containers and in `value`."""
        _thread.visit = None
        before, self._before = self._before, {}
        found, kept, results = [*self._tensors(value)], self._outline.results, []
        for path, x in found:
            old, version = before.get(path, (None, None))
            if x is not old:
                is_result = len(path) > 1 or path[0] in kept
            else:  # one that the loop writes in place stays the same tensor, but no other need
                is_result = len(path) == 1 and path[0] in kept
                is_result &= version == torch_tensors.version(x)
            if is_result:
                results.append(x)
        names = collections.Counter(
            torch_tensors.storage_id(x) for x in (*results, *(x for x, _ in before.values()))
        )
        shared = (x for x in results if names[torch_tensors.storage_id(x)] > 1)
        self._rehearsal.watch(shared, results)

    def _tensors(self, value: Any = None) -> Iterator[tuple[_Path, Tensor]]:
        names = {*self._variables.cells, *self._outline.globals}
        pending: collections.deque[tuple[_Path, Any]]
        pending = collections.deque(((x,), self._variables.get(x)) for x in sorted(names))
        pending.append((("", "value"), value))
        seen: set[int] = set()
        budget = _MOST_OBJECTS
        while pending:
            path, x = pending.popleft()
            if type(x) in (Tensor, torch.nn.Parameter):
                if x.layout == torch.strided and not (x.is_nested or x.is_meta):
                    yield path, x
            elif len(path) <= _DEEPEST and id(x) not in seen:
                seen.add(id(x))
                parts = [((*path, key), part) for key, part in itertools.islice(_parts(x), budget)]
                pending += parts
                budget -= len(parts)


def _parts(x: Any) -> Iterable[tuple[Any, Any]]:
    """The items or attributes of `x`, as far as they can be had without running the user's code."""
    if is_a(x, dict):
        return enumerate([*dict.values(x)])
    for cls in (list, tuple, collections.deque):
        if is_a(x, cls):
            return enumerate(cls.__iter__(x))
    try:
        attributes = object.__getattribute__(x, "__dict__")
    except AttributeError:
        return ()
    return () if is_a(x, (type, types.ModuleType)) else [*attributes.items()]


class Rehearsal:
    """The visits of one loop that Python has run, and the results that they have left."""

    def __init__(self) -> None:
        self.visits = 0
        # Each has a copy too, as no version counts a write by NumPy or in inference mode.
        self._shared: list[tuple[Tensor, int, Tensor]] = []
        self._results: list[list[_Gradient]] = []  # for each visit

    def visit(self, outline: Outline, variables: Variables) -> Visit:
        self.visits += 1
        return Visit(self, outline, variables)

    def watch(self, shared: Iterable[Tensor], results: Iterable[Tensor]) -> None:
        for x in shared:
            self._shared.append((x, torch_tensors.version(x), x.detach().clone()))
        computed = {id(x): x for x in results if x.grad_fn}
        self._results.append([*map(_Gradient, computed.values())])

    def end(self, has_dependent_results: bool) -> str:
        """Stop watching. Returns why the loop must stay in Python, or "" if it need not."""
        _thread.visit = None  # if the loop has raised, a traceback may still hold it
        visits, self._results = self._results, []
        is_inspected = [x.end() for results in visits for x in results]
        for x, version, copy in self._shared:
            if torch_tensors.version(x) != version or ((x != copy) & (copy == copy)).any():
                return _WRITTEN
        if has_dependent_results and any(is_inspected):
            return INSPECTED
        passes = ({number for x in results for number in x.freeing_passes} for results in visits)
        return _SEPARATE if any(len(x) > 1 for x in passes) else ""


class _Gradient:
    """Notices if the program looks at the gradient of a tensor."""

    def __init__(self, tensor: Tensor) -> None:
        assert tensor.grad_fn
        self.freeing_passes: set[int] = set()  # those that have run its node without `retain_graph`
        self._tensor = tensor
        self._stopped = 0  # how many gradients have come to it, and gone no further
        self._hooks = [
            tensor.register_hook(self._arrives),
            tensor.grad_fn.register_hook(self._goes_on),
        ]

    def _arrives(self, _: Any) -> None:
        self._stopped += 1

    def _goes_on(self, *_: Any) -> None:
        self._stopped -= 1
        if not torch_autograd.backward_retains_graph():
            self.freeing_passes.add(torch_autograd.backward_pass_id())

    def end(self) -> bool:
        """Whether it has a hook, or `torch.autograd.grad` has stopped at it."""
        for hook in self._hooks:
            hook.remove()
        return self._stopped > 0 or torch_autograd.has_gradient_hooks(self._tensor)
