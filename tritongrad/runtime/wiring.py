"""Which nodes a call adds to autograd's graph, and which inputs each has an edge to.

Backward runs everything behind every edge of a node that it reaches, even with no gradient to send.
That frees saved tensors, and calls hooks. So an input that this run's gradient cannot reach has no
edge. And one with a history or a hook that only some results reach is on a node of those results:

    loss, total = f(w, total)     one node for w, of both results, and one for the old total
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from tritongrad import torch_internals
from tritongrad.passes.autodiff.reach import members


class Part(NamedTuple):
    """One node."""

    inputs: tuple[int, ...]
    results: tuple[int, ...]  # all those that reach its inputs
    is_whole: bool  # whether it has all the results that reach anything


class Wiring:
    def __init__(
        self, masks: Sequence[int], wrt: Sequence[int], forced: Sequence[int] = ()
    ) -> None:
        """`masks` has the inputs that each result reaches, of those at `wrt`.

        The results at `forced` require grad even if they reach none.
        """
        self.masks = masks
        self.tracked = tuple(j for j, mask in enumerate(masks) if mask)
        self.unreached = [j for j in forced if not masks[j]]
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
        apart = tuple(i for i in self._partial if torch_internals.has_backward_work(inputs[i]))
        if apart not in self._parts:
            self._parts[apart] = self._split(apart)
        return self._parts[apart]

    def _split(self, apart: Sequence[int]) -> list[Part]:
        groups = defaultdict(list)
        for i, results in self._users.items():
            groups[results if i in apart else self.tracked].append(i)
        by_size = sorted(groups, key=len)
        return [Part(tuple(groups[key]), key, key == self.tracked) for key in by_size]
