"""Decides whether a compiled graph fits a call, and fetches the graph's inputs from that call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad.compat.torch import torch_modes, torch_nn, torch_tensors, torch_transforms
from tritongrad.driver.guard_source import GuardSource
from tritongrad.frontend.capture import Captured
from tritongrad.frontend.state.paths import AccessPath

# What a guard raises when an access path no longer leads to a value.
_LEADS_NOWHERE = AttributeError, LookupError, TypeError, ValueError, OSError, ArithmeticError
SETTINGS_CHANGED = "grad mode, autocast or another setting of torch"
# Of `Settings.others`, in order.
_SETTING_NAMES = (
    *("grad mode", "inference mode", "autocast", "the default dtype", "the default device"),
    *("TF32", "deterministic algorithms", "cuDNN", "the global module hooks"),
)


def _properties(x: Tensor) -> tuple[Any, ...]:
    """What a graph depends on of a tensor with a static shape."""
    try:
        strides = x.stride() if x.layout is torch.strided else None
        return type(x), x.dtype, x.device, x.shape, strides, x.requires_grad, x.is_leaf
    except RuntimeError:  # a nested tensor has no shape
        return (type(x),)


def _properties_without_shape(x: Tensor) -> tuple[Any, ...]:
    """The same for a tensor with symbolic sizes, which `Captured.measure` checks."""
    return type(x), x.dtype, x.device, x.ndim, x.layout, x.requires_grad, x.is_leaf


class Settings(NamedTuple):
    """The state of torch that changes what a call does."""

    is_transformed: bool
    others: tuple[Any, ...]

    @staticmethod
    def now() -> Settings:
        hooks = torch_nn.global_module_hooks()
        others = (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch_modes.is_any_autocast_enabled() and _autocast(),
            torch.get_default_dtype(),
            torch_modes.default_device(),
            torch_modes.allows_tf32(),
            torch_modes.is_deterministic(),
            torch.backends.cudnn.enabled,  # what runs a recurrent layer, and in which dtype
            any(hooks) and [*map(tuple, hooks)],
        )
        return Settings(torch_transforms.under_transform(), others)

    def by_name(self) -> dict[str, str]:
        named = dict(zip(_SETTING_NAMES, map(str, self.others), strict=True))
        return {"under torch.func": str(self.is_transformed), **named}


def _autocast() -> tuple[Any, ...]:
    return (
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
    )


class Guard:
    """Tests everything that a capture read, in one generated Python function."""

    def __init__(
        self,
        facts: Sequence[AccessPath],
        inputs: Sequence[Tensor],
        settings: Settings,
        captured: Captured | None = None,
    ) -> None:
        """If it passes, it returns a call's `inputs`, and then the values at `captured.objects`."""
        self._settings, self._measure = settings, captured and captured.measure
        symbolic = {id(inputs[i]) for i in captured.symbolic} if captured else ()
        source = GuardSource(facts)
        for x in inputs:
            source.require(x, _properties_without_shape if id(x) in symbolic else _properties)
        objects = [facts[i] for i in (captured.objects if captured else ())]
        self._check: Callable[[Sequence[Any]], list[Tensor] | str]
        self._check = source.function(inputs, objects)

    def __call__(self, roots: Sequence[Any], settings: Settings) -> list[Tensor] | str:
        """The graph's inputs for this call, or the name of something that differs."""
        if settings != self._settings:
            return SETTINGS_CHANGED
        try:
            inputs = self._check(roots)
        except _LEADS_NOWHERE:
            return "the structure of an argument or attribute"
        if isinstance(inputs, str):
            return inputs
        if self._measure and isinstance(failed := self._measure(inputs), str):
            return failed
        return inputs


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors span any of the same memory."""
    if torch_tensors.storage_id(a) != torch_tensors.storage_id(b) or not a.numel() or not b.numel():
        return False
    (a_start, a_end), (b_start, b_end) = _span(a), _span(b)
    return a_start < b_end and b_start < a_end


def _span(x: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()
