"""Which nodes a call adds to autograd's graph, and which inputs each node has an edge to.

Autograd runs everything behind every edge of a node that it reaches, even with no gradient to send.
That frees saved tensors and calls hooks, where eager might do neither. So an input that this run's
gradient cannot reach gets no edge. And if only some results depend on an input that has a history
or a hook, those results get a node of their own for it:

    loss, new = f(w, old)     one node leads from both results to w, and one from new to old
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tritongrad.compat.torch import torch_autograd, torch_modes
from tritongrad.passes.autodiff.connectivity.connections import Connections, Connectivity
from tritongrad.passes.autodiff.connectivity.reachable_inputs import members


class NodeSpec(NamedTuple):
    """The edges of one autograd node."""

    inputs: tuple[int, ...]
    results: tuple[int, ...]  # every result whose gradient reaches those inputs
    has_all_results: bool  # of the results that require grad


class Wiring:
    """The nodes for one run, given which inputs each result depends on in that run."""

    def __init__(self, run: Connectivity, wrt: Sequence[int]) -> None:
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
        self._nodes: dict[tuple[int, ...], list[NodeSpec]] = {(): self._split(())}

    def nodes(self, inputs: Sequence[Any]) -> list[NodeSpec]:
        """The nodes for these inputs, by number of results. Backward runs the last one first."""
        if not self._partial:
            return self._nodes[()]
        apart = tuple([i for i in self._partial if torch_autograd.has_backward_work(inputs[i])])
        if apart not in self._nodes:
            self._nodes[apart] = self._split(apart)
        return self._nodes[apart]

    def only_reached(self, gradients: dict[int, Any], results: Sequence[int]) -> dict[int, Any]:
        """The `gradients`, by input, of just the inputs that `results` depend on in this run."""
        mask = 0
        for j in results:
            mask |= self._sent[j]
        return {i: g for i, g in gradients.items() if mask >> i & 1}

    def _split(self, apart: Sequence[int]) -> list[NodeSpec]:
        groups = defaultdict(list)
        for i, results in self._users.items():
            groups[results if i in apart else self.tracked].append(i)
        by_size = sorted(groups, key=len)
        return [NodeSpec(tuple(groups[key]), key, key == self.tracked) for key in by_size]


class Wirings:
    """The wirings of one function. A branch or a trip count can decide which one a run has."""

    def __init__(self, connections: Connections, wrt: Sequence[int], device: torch.device) -> None:
        self._connections, self._device = connections, device.type
        self._of_run = functools.lru_cache(maxsize=256)(lambda run: Wiring(run, wrt))
        self._of_numbers = functools.lru_cache(maxsize=4096)(self._work_out)
        self.widest = self._of_run(connections.on_any_run())
        # The wiring of every run, if it is always the same.
        self.static = self.widest if connections.is_static else None

    def select(self, inputs: Sequence[Any], extra: Sequence[Any]) -> Wiring:
        """The wiring of one run. `extra` are the results that `Connections` added to forward.

        If they cannot be read, as while a CUDA graph is captured, it is the one with every edge.
        """
        if sizes := self._connections.sizes:
            extra = [*[inputs[i] for i in sizes], *extra]
        if self._device != "cpu" and not self._can_read(extra):
            return self.widest
        return self._of_numbers(*map(int, extra))

    def _can_read(self, numbers: Sequence[Any]) -> bool:
        is_recording = self._device == "cuda" and torch.cuda.is_current_stream_capturing()
        has_values = self._device != "meta" and not is_recording
        return has_values or all(isinstance(x, int) for x in numbers)

    def _work_out(self, *numbers: int) -> Wiring:
        with torch_modes.without_modes():
            return self._of_run(self._connections.on_run(numbers))
