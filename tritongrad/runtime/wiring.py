"""Which nodes a call adds to autograd's graph, and which inputs each has an edge to.

Backward runs everything behind every edge of a node that it reaches, even with no gradient to send.
That frees saved tensors, and calls hooks. So an input that this run's gradient cannot reach has no
edge. And one with a history or a hook that only some results reach is on a node of those results:

    loss, total = f(w, total)     one node for w, of both results, and one for the old total
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tritongrad import torch_internals
from tritongrad.passes.autodiff.connections import Connections, Run
from tritongrad.passes.autodiff.reach import members


class Part(NamedTuple):
    """One node."""

    inputs: tuple[int, ...]
    results: tuple[int, ...]  # all those that reach its inputs
    is_whole: bool  # whether it has all the results that reach anything


class Wiring:
    def __init__(self, run: Run, wrt: Sequence[int]) -> None:
        self._sent, self.sends_all = run.sent, run.sent == run.masks
        # A result that is an input itself is returned as it is, and belongs to no node.
        self.unchanged = [(j, *members(run.masks[j])) for j in run.unchanged]
        masks = [0 if j in run.unchanged else mask for j, mask in enumerate(run.masks)]
        self.tracked = tuple(j for j, mask in enumerate(masks) if mask)
        users = defaultdict(list)
        for j in self.tracked:
            for i in members(masks[j]):
                users[i].append(j)
        self._users = {i: tuple(users[i]) for i in sorted(users)}
        self.dropped = [i for i in wrt if i not in users]
        self._partial = [i for i, results in self._users.items() if results != self.tracked]
        self._parts: dict[tuple[int, ...], list[Part]] = {(): self._split(())}

    def parts(self, inputs: Sequence[Any]) -> list[Part]:
        """Those with more results come later, so that backward runs them first."""
        if not self._partial:
            return self._parts[()]
        apart = tuple([i for i in self._partial if torch_internals.has_backward_work(inputs[i])])
        if apart not in self._parts:
            self._parts[apart] = self._split(apart)
        return self._parts[apart]

    def only_reached(self, gradients: dict[int, Any], results: Sequence[int]) -> dict[int, Any]:
        """Of some gradients by input, those that the `results` reach on this run."""
        mask = 0
        for j in results:
            mask |= self._sent[j]
        return {i: g for i, g in gradients.items() if mask >> i & 1}

    def _split(self, apart: Sequence[int]) -> list[Part]:
        groups = defaultdict(list)
        for i, results in self._users.items():
            groups[results if i in apart else self.tracked].append(i)
        by_size = sorted(groups, key=len)
        return [Part(tuple(groups[key]), key, key == self.tracked) for key in by_size]


class Wirings:
    """Those of the runs of one function."""

    def __init__(self, connections: Connections, wrt: Sequence[int], device: torch.device) -> None:
        self._connections, self._device = connections, device.type
        self._of_run = functools.lru_cache(maxsize=256)(lambda run: Wiring(run, wrt))
        self._of_numbers = functools.lru_cache(maxsize=4096)(self._work_out)
        self._widest = self._of_run(connections.on_any_run())
        self.settled = self._widest if connections.is_settled else None  # if there is only one

    def select(self, inputs: Sequence[Any], gained: Sequence[Any]) -> Wiring:
        """`gained` are the results that `Connections` has added."""
        if sizes := self._connections.sizes:
            gained = [*[inputs[i] for i in sizes], *gained]
        if self._device != "cpu" and not self._can_read(gained):
            return self._widest
        return self._of_numbers(*map(int, gained))

    def _can_read(self, numbers: Sequence[Any]) -> bool:
        is_recording = self._device == "cuda" and torch.cuda.is_current_stream_capturing()
        has_values = self._device != "meta" and not is_recording
        return has_values or all(isinstance(x, int) for x in numbers)

    def _work_out(self, *numbers: int) -> Wiring:
        with torch_internals.without_modes():
            return self._of_run(self._connections.on_run(numbers))
