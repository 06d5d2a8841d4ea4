"""Decides whether a compiled graph fits a call, and fetches its inputs by path."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad import torch_internals
from tritongrad.frontend.capture import Captured
from tritongrad.frontend.containers import cell_contents, same_value
from tritongrad.frontend.state_walk import Fact

# When a fact no longer holds of `{value}`. `{expected}` is what the snapshot noted.
_FAILS = {
    "is": "{value} is not {expected}",
    "equal": "{value} is not {expected} and not same_value({value}, {expected})",
    "type": "type({value}) is not {expected}",
    "length": "(type({value}), len({value})) != {expected}",
    "keys": "(type({value}), list({value})) != {expected}",
    "names": "{value}.keys() & {expected}[0] != {expected}[1]",
    "input": "signature({value}) != {expected}",
    "symbolic": "outline({value}) != {expected}",
    "tensor": "not isinstance({value}, Tensor)",
}


def signature(x: Tensor) -> tuple[Any, ...]:
    strides = x.stride() if x.layout == torch.strided else None
    return type(x), x.dtype, x.device, x.shape, strides, x.requires_grad, x.is_leaf


def outline(x: Tensor) -> tuple[Any, ...]:
    return type(x), x.dtype, x.device, x.ndim, x.layout, x.requires_grad, x.is_leaf


class Settings(NamedTuple):
    """The state of torch that changes what a call does."""

    is_transformed: bool
    others: tuple[Any, ...]

    @staticmethod
    def now() -> Settings:
        others = (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            torch.is_autocast_enabled("cuda") and torch.backends.cudnn.enabled,  # an RNN's dtype
            torch.get_default_dtype(),
            torch_internals.default_device(),
            torch_internals.allows_tf32(),
            torch.are_deterministic_algorithms_enabled(),
            *map(tuple, torch_internals.global_module_hooks()),
        )
        return Settings(torch_internals.under_transform(), others)


class Guard:
    """The facts of a snapshot, as one straight-line Python function."""

    def __init__(
        self,
        facts: Sequence[Fact],
        inputs: Sequence[Tensor],
        settings: Settings,
        captured: Captured | None = None,
    ) -> None:
        """It fetches the `inputs`, and then the values of the facts at `captured.objects`."""
        self._settings, self._measure = settings, captured and captured.measure
        symbolic = {id(inputs[i]) for i in captured.symbolic} if captured else ()
        scope: dict[str, Any] = {
            "cell_contents": cell_contents,
            "same_value": same_value,
            "signature": signature,
            "outline": outline,
            "Tensor": Tensor,
        }

        def constant(value: Any) -> str:
            scope[name := f"c{len(scope)}"] = value
            return name

        lines, found = [], {}
        used = set(map(id, inputs))
        for i, (parent, access, key, label, test, expected) in enumerate(facts):
            source = "roots" if parent < 0 else f"v{parent}"
            lines.append(f"v{i} = {access.format(parent=source, key=constant(key))}")
            if test == "tensor" and id(expected) in used:
                found[id(expected)], varies = f"v{i}", id(expected) in symbolic
                test, expected = (
                    ("symbolic", outline(expected)) if varies else ("input", signature(expected))
                )
            if test == "alias":
                fails = f"v{i} is not v{expected}"
            else:
                fails = _FAILS[test].format(
                    value=f"v{i}", expected=constant(None if test == "tensor" else expected)
                )
            lines.append(f"if {fails}: return {constant(label)}")
        for x in inputs:  # those that no path leads to, such as torch.tensor([...]), are kept
            if id(x) not in found:
                found[id(x)] = constant(x)
                lines.append(
                    f"if signature({found[id(x)]}) != {constant(signature(x))}: return 'a tensor'"
                )
        fetched = [found[id(x)] for x in inputs] + [
            f"v{i}" for i in (captured.objects if captured else ())
        ]
        lines.append(f"return [{', '.join(fetched)}]")
        exec("def check(roots):\n    " + "\n    ".join(lines), scope)
        self._check: Callable[[Sequence[Any]], list[Tensor] | str] = scope["check"]

    def __call__(self, roots: Sequence[Any], settings: Settings) -> list[Tensor] | str:
        """The graph's inputs for this call, or the name of something that differs."""
        if settings != self._settings:
            return "grad mode, autocast or another setting of torch"
        try:
            inputs = self._check(roots)
        except (AttributeError, LookupError, TypeError):  # a path no longer leads anywhere
            return "the structure of an argument or attribute"
        if isinstance(inputs, str):
            return inputs
        if len(set(map(id, inputs))) != len(inputs):
            return "which tensors are one and the same"
        if self._measure and isinstance(failed := self._measure(inputs), str):
            return failed
        return inputs


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors span any of the same memory."""
    if (
        torch_internals.storage_id(a) != torch_internals.storage_id(b)
        or not a.numel()
        or not b.numel()
    ):
        return False
    (a_start, a_end), (b_start, b_end) = _span(a), _span(b)
    return a_start < b_end and b_start < a_end


def _span(x: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()
