"""Replays a host loop as CUDA graphs. `passes/lower/host/replayed_loops.py` has prepared it.

A graph holds many iterations, and works on copies of the carries and of the libraries' weights,
which stay put. Its kernels reach every other tensor, and the iteration's number, by adding a table
of shifts to the arguments that they were captured with. So a call

    1. copies the carries and the weights in,
    2. for each graph, writes the shifts and replays it,
    3. and copies the carries out.

Nothing of a call stays behind, so calls may come in any order, before or after each other's
backward. With a table of zeros, the same steps also run from Python.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad import locks
from tritongrad.ir import dims, host

# (an iteration's number, the shifts, *the fixed tensors, *the carries) -> the next carries
Step = Callable[..., list[Tensor]]


class _Graph(NamedTuple):
    replay: Callable[[], None]
    arguments: Sequence[int]  # what its shifts are counted from


@dataclass
class _Workspace:
    """The memory that stays put, for one stream and one set of shapes, and the graphs on it."""

    key: Hashable
    nbytes: int
    shifts: Tensor
    fixed: list[Tensor]
    carries: list[Tensor]
    graphs: dict[int, _Graph] = field(default_factory=dict)  # by their numbers of iterations

    def fill(self, fixed: Sequence[Tensor], carries: Sequence[Tensor]) -> None:
        for home, x in zip([*self.fixed, *self.carries], [*fixed, *carries], strict=True):
            home.copy_(x)

    def run(self, step: Step, indices: range) -> None:
        """Take these steps from the carries here, and leave the new carries in their place."""
        ends = _run(step, indices, self.shifts, self.fixed, self.carries)
        homes = {x.untyped_storage().data_ptr() for x in self.carries}
        # One carry may end where another began, as after a swap.
        moves = [
            (home, x.clone() if x.untyped_storage().data_ptr() in homes else x)
            for home, x in zip(self.carries, ends, strict=True)
            if x is not home
        ]
        for home, x in moves:
            home.copy_(x)


class ReplayedLoop:
    """One loop of a loaded program. Its graphs go when the program does."""

    def __init__(self, loop: host.For, device: torch.device) -> None:
        assert loop.replay
        self._plan, self._device = loop.replay, device
        self._has_one_length = isinstance(loop.length, int)
        self._idle: list[_Workspace] = []  # the one that was used last comes first
        self._lock = threading.RLock()

    def __call__(
        self,
        step: Step,
        indices: range,
        carries: list[Tensor],
        *,
        fixed: Sequence[Tensor] = (),
        moved: Sequence[Tensor] = (),
        sizes: Sequence[int] = (),
        key: Sequence[Any] = (),
        nbytes: int,
    ) -> list[Tensor]:
        """The carries after the loop. `host.Replay` explains the keywords."""
        device, addresses = self._device, [x.data_ptr() for x in moved]
        is_aligned = not any(address % host.SHIFT_BYTES for address in addresses)
        if not (indices and is_aligned and nbytes <= self._plan.max_bytes and _can_replay(device)):
            return _run(step, indices, self._no_shifts(), fixed, carries)
        arguments = [*sizes, *(address // host.SHIFT_BYTES for address in addresses)]
        pieces = [*self._pieces(indices)]
        with torch.cuda.device(device):
            full_key = torch.cuda.current_stream(), *key
            space = self._take(full_key) or self._allocate(full_key, nbytes, fixed, carries)
            if missing := {len(x) for x in pieces} - space.graphs.keys():
                # A first step may compile a kernel or set up a library, which a capture forbids.
                space.fill(fixed, carries)
                space.shifts.zero_()
                space.run(step, indices[:1])
                for count in missing:
                    with _capturing() as replay:
                        space.run(step, indices[:count])
                    space.graphs[count] = _Graph(replay, [indices[0], *arguments])
            space.fill(fixed, carries)
            for piece in pieces:
                graph = space.graphs[len(piece)]
                shifts = [
                    a - b for a, b in zip([piece[0], *arguments], graph.arguments, strict=True)
                ]
                # Torch keeps pinned memory until the device has read it, so the host need not wait.
                on_host = torch.tensor(shifts, dtype=torch.int64, device="cpu").pin_memory()
                space.shifts.copy_(on_host, non_blocking=True)
                graph.replay()
            results = [x.clone() for x in space.carries]
        self._keep(space)
        return results

    def _no_shifts(self) -> Tensor:
        rows = dims.estimate(self._plan.shifts.type.numel)
        return torch.zeros(rows, dtype=torch.int64, device=self._device)

    def _pieces(self, indices: range) -> Iterator[range]:
        """The iterations of each replay. A length that varies is cut into powers of two, so that a
        few graphs serve every length."""
        while indices:
            count = min(len(indices), self._plan.max_steps)
            if not self._has_one_length:
                count = 1 << count.bit_length() - 1
            yield indices[:count]
            indices = indices[count:]

    def _allocate(
        self, key: Hashable, nbytes: int, fixed: Sequence[Tensor], carries: Sequence[Tensor]
    ) -> _Workspace:
        with torch.inference_mode(False):  # a later call may be outside it
            homes = [torch.empty_like(x, memory_format=torch.contiguous_format) for x in carries]
            return _Workspace(
                key, nbytes, self._no_shifts(), [*map(torch.empty_like, fixed)], homes
            )

    def _take(self, key: Hashable) -> _Workspace | None:
        """A call has its workspace to itself, so threads on one stream cannot mix their carries.
        One that ends in an exception never gives it back."""
        with self._lock:
            found = (i for i, space in enumerate(self._idle) if space.key == key)
            return None if (i := next(found, None)) is None else self._idle.pop(i)

    def _keep(self, space: _Workspace) -> None:
        with self._lock:
            kept = [space, *self._idle][: self._plan.max_kept]
            while sum(x.nbytes for x in kept) > self._plan.max_bytes:
                kept.pop()
            self._idle = kept


def _run(
    step: Step, indices: range, shifts: Tensor, fixed: Sequence[Tensor], carries: list[Tensor]
) -> list[Tensor]:
    for index in indices:
        carries = step(index, shifts, *fixed, *carries)
    return carries


def _has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def _can_replay(device: torch.device) -> bool:
    """Inside the user's own capture, the steps become part of that graph."""
    if not _has_graphs(device):
        return False
    with torch.cuda.device(device):
        return not torch.cuda.is_current_stream_capturing()


@dataclass
class _Pool:
    """Where the graphs that one stream replays are captured, and allocate.

    They run one after another and leave nothing in the pool, so they can share it. They must:
    cuBLAS keeps one workspace for the stream of the capture, which torch frees when any graph of
    that stream goes (https://github.com/pytorch/pytorch/issues/193402). In a pool that stays alive,
    the memory stays theirs.
    """

    stream: torch.cuda.Stream
    last_graph: torch.cuda.CUDAGraph | None = None  # it keeps the pool alive


_pools: dict[torch.cuda.Stream, _Pool] = {}  # by the stream that replays


@contextlib.contextmanager
def _forked(current: torch.cuda.Stream, side: torch.cuda.Stream) -> Iterator[None]:
    """Run the block on `side`, in order with the work of `current`.

    As a capture begins, torch 2.11 resets the random state on the device that all graphs read. A
    graph of the user's may be running on `current` then, or be the next to run.
    """
    side.wait_stream(current)
    with torch.cuda.stream(side):
        yield
    current.wait_stream(side)


@contextlib.contextmanager
def _capturing() -> Iterator[Callable[[], None]]:
    """Capture the block, without running it. Yields the function that replays it.

    Unlike `torch.cuda.graph`, this neither waits for the device nor empties torch's cache.
    """
    current = torch.cuda.current_stream()
    with locks.compilation, torch.inference_mode(False), torch.no_grad():
        if current not in _pools:
            _pools[current] = _Pool(torch.cuda.Stream(priority=-1))  # one that few others get
        pool, graph = _pools[current], torch.cuda.CUDAGraph()
        with _forked(current, pool.stream):
            # In a stricter mode another thread's allocation, or a destructor, could spoil it.
            shared = pool.last_graph.pool() if pool.last_graph else None
            graph.capture_begin(pool=shared, capture_error_mode="relaxed")
            try:
                yield graph.replay
            finally:
                graph.capture_end()
                pool.last_graph = graph
