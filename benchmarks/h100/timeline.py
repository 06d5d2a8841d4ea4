"""Lists all that a call would run on the device, with nothing run, and adds up its times."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpretedFunction

from h100.constants import BYTES_PER_US, FLOPS_PER_US, GAP_US, HOST_US
from h100.launch_cost import Estimate, launch


class Step(NamedTuple):
    text: str
    microseconds: float  # on the device
    is_host_read: bool = False
    kernel: Estimate | None = None  # if it is a launch


class Timeline(list[Step]):
    """Each launch, library call and read by the host, in order."""

    @property
    def kernels(self) -> list[Estimate]:
        """Each kernel that is launched, once."""
        return [*{id(x.kernel): x.kernel for x in self if x.kernel}.values()]

    @property
    def device_microseconds(self) -> float:
        """If the host never held the device up, as in a CUDA graph."""
        return sum(x.microseconds + GAP_US for x in self)

    @property
    def microseconds(self) -> float:
        """With every call made from Python."""
        host = device = 0.0
        for x in self:
            host += HOST_US
            device = max(device, host) + x.microseconds + GAP_US
            host = device if x.is_host_read else host
        return device

    def __str__(self) -> str:
        return "\n".join(f"{n:>6} x {text}" for text, n in Counter(x.text for x in self).items())


class _SkipOps(TorchDispatchMode):
    """Torch's ops on the CPU are listed, and not run."""

    def __init__(self, calls: list[Any], while_trips: int) -> None:
        super().__init__()
        self.calls, self.while_trips, self.reads = calls, while_trips, 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise a compiled function would run eagerly, to show its ops

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.name().partition("::")[2].partition(".")[0], kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        is_tracing = types or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        is_free = (
            func.is_view or "empty" in name or name == "_unsafe_view" or func.namespace != "aten"
        )
        if is_tracing or is_free or any(x.is_meta for x in tensors):
            return func(*args, **kwargs)
        if name == "_local_scalar_dense":  # a trip count, or a stepped loop's predicate
            self.calls.append(Step("host read", 0.0, True))
            self.reads += args[0].dtype == torch.bool
            return (
                bool(self.reads % (self.while_trips + 1))
                if args[0].dtype == torch.bool
                else self.while_trips
            )
        if not tensors:
            result = func(*args, **kwargs | {"device": "meta"})
        else:
            meta_args, meta_kwargs = tree_map_only(
                torch.Tensor, lambda x: _like(x, "meta"), (args, kwargs)
            )
            result = func(*meta_args, **meta_kwargs)
        moved = sum(x.nbytes for x in tensors + tree_leaves(result) if torch.is_tensor(x))
        flops = (
            2 * result.numel() * tensors[-1].shape[-2]
            if re.fullmatch("(add|badd)?b?mm", name)
            else 0
        )
        time = max(moved / BYTES_PER_US, flops and flops / FLOPS_PER_US[result.element_size()])
        self.calls.append(
            Step(f"{name}{[list(x.shape) for x in tensors[:4]]}: {time:.1f} us at best", time)
        )
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
        return tree_map_only(torch.Tensor, lambda x: _like(x, "cpu"), result)


def _like(x: torch.Tensor, device: str) -> torch.Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)


def _stand_in(x: torch.Tensor) -> torch.Tensor:
    """It has the type, alignment and size of storage, and keeps no memory alive."""
    storage = torch.empty(
        x.untyped_storage().nbytes() // x.element_size(), dtype=x.dtype, device="meta"
    )
    return storage[x.storage_offset() :]


def record(step: Callable[[], Any], while_trips: int = 100) -> Timeline:
    """What `step()` asks of Triton's interpreter and of torch, the second time that it is called.

    Nothing is run and no tensor is read or written. A kernel that is launched again with the same
    grid and keywords is given the time of its first launch.
    """
    calls: list[Any] = []
    jobs: dict[Any, Callable[[], Estimate]] = {}

    def skip(self: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> None:
        calls.append(key := (self.fn, math.prod(grid), *options.items()))
        if key not in jobs:
            kernel = self.fn.__globals__[self.fn.__name__]  # only it knows `do_not_specialize`
            args = tree_map_only(torch.Tensor, _stand_in, args)
            jobs[key] = functools.partial(
                launch, kernel, key[1], *args, while_trips=while_trips, **options
            )

    with mock.patch.object(InterpretedFunction, "run", skip):
        for _ in range(2):  # the first call compiles, and finds the size of its tapes
            calls.clear()
            jobs.clear()
            with _SkipOps(calls, while_trips):
                step()
    steps = {key: Step(str(x := job()), x.microseconds, kernel=x) for key, job in jobs.items()}
    return Timeline(x if isinstance(x, Step) else steps[x] for x in calls)
