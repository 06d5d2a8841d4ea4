"""Copies of everything that a call could reach, so that running it leaves the user's objects alone.

`copy.deepcopy` does the copying, but tensors are copied first, by hand: it would reject those with
a history, and would separate parameters that share memory. It does not copy functions, so their
globals and closure variables are set to copies while the call runs.
"""

from __future__ import annotations

import contextlib
import copy
import pickle
import random
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from tritongrad.compat.torch import torch_tensors
from tritongrad.driver.module import unwrap
from tritongrad.inspection.reachable import Named, Reachable, is_method_of_data, is_shared


class Sandbox:
    def __init__(self, roots: Sequence[Named], nudge: float = 0.0) -> None:
        """Each float in a tensor is changed at random by up to `nudge` of itself."""
        found = Reachable(roots)
        self.wrt: dict[str, Tensor] = {}  # a leaf for each tensor that requires grad
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._nudge, self._generator = nudge, torch.Generator().manual_seed(0)
        memo = {key: x for key, x in found.objects.items() if not _can_copy(x)}
        self.shared = [*memo.values()]
        for name, x in found.leaves.items():
            if isinstance(x, Tensor) and id(x) not in memo and not is_lazy(x):
                memo[id(x)] = self._copy(name, x)
        for key, x in found.objects.items():
            if isinstance(x, weakref.ref) and id(x()) in memo:  # as a recurrent layer has
                memo[key] = weakref.ref(memo[id(x())])
        for key, x in found.objects.items():
            if is_method_of_data(x):
                memo[key] = getattr(copy.deepcopy(x.__self__, memo), x.__name__)
        for key, x in found.objects.items():
            original, options = unwrap(x)
            if options:  # the eager side must not call compiled code
                memo[key] = copy.deepcopy(original, memo)
        self.roots = [(name, copy.deepcopy(x, memo)) for name, x in roots]
        self._variables = [(x, copy.deepcopy(x.get(), memo)) for x in found.variables.values()]

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
            stack.enter_context(torch.random.fork_rng(gpus))
            stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state(legacy=False))
            for variable, value in self._variables:
                stack.callback(variable.put, variable.get())
                variable.put(value)
            yield

    def _copy(self, name: str, x: Tensor) -> Tensor:
        """A copy of `x` with the same strides. It shares memory with the copies of the aliases of
        `x`.
        """
        is_plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided
        if is_plain and not (x.is_nested or x.is_quantized or torch_tensors.is_lazy(x)):
            clone = x.new_empty(0).set_(self._storage(x), x.storage_offset(), x.shape, x.stride())
        else:
            clone = x.detach().clone()
        if type(x) is torch.nn.Parameter:
            clone = torch.nn.Parameter(clone, requires_grad=False)
        vars(clone).update(vars(x))
        if x.requires_grad and x.is_leaf:
            clone.grad = None if x.grad is None else x.grad.detach().clone()
            self.wrt[name] = clone.requires_grad_()
        elif x.requires_grad:
            self.wrt[name] = x.new_zeros(()).expand(x.shape).requires_grad_()
            with torch.enable_grad():
                clone = _WithHistory.apply(clone, self.wrt[name])
        return clone

    def _storage(self, x: Tensor) -> torch.UntypedStorage:
        if (key := torch_tensors.storage_id(x)) not in self._storages:
            self._storages[key] = x.untyped_storage().clone()
            if self._nudge and x.is_floating_point():
                whole = x.new_empty(0).set_(self._storages[key])
                noise = torch.rand(whole.shape, generator=self._generator, device="cpu") * 2 - 1
                whole += whole * (self._nudge * noise).to(whole)
        return self._storages[key]


def _can_copy(x: Any) -> bool:
    if is_shared(x) or isinstance(x, type):
        return False
    try:
        return hasattr(x, "__deepcopy__") or bool(x.__reduce_ex__(pickle.HIGHEST_PROTOCOL))
    except (TypeError, RuntimeError, pickle.PicklingError):  # such as a handle to native code
        return False


class _WithHistory(torch.autograd.Function):
    """Makes a tensor the result of an op, whose gradient goes to `leaf`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, leaf: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, Tensor | None]:
        return None, gradient
