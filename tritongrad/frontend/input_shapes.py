"""The inputs' symbolic sizes: made before capture, and checked and measured before each call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tritongrad import torch_internals
from tritongrad.ir import Location

# From a call's inputs to some sizes, or to the guard that their shapes fail.
Measure: TypeAlias = Callable[[Sequence[Tensor]], list[int] | str]


class InputShapes:
    """It outlasts an attempt at capture, so the next one starts with what torch has learned."""

    def __init__(
        self,
        axes: Mapping[int, Collection[int]] | None = None,
        divides: bool = True,
        is_forced: bool = False,
    ) -> None:
        """`axes` are those that may vary, by the id of each real tensor.

        Unless it `divides`, a size that is not a polynomial is made constant. If it `is_forced`,
        none is made constant for the sake of speed.
        """
        self.divides, self.is_forced = divides, is_forced
        self.axes = {} if axes is None else axes  # it grows as the call reads more tensors
        self.env = torch_internals.shape_environment()
        self.downgrades: dict[tuple[Location | None, str], None] = {}  # why sizes became constant
        self._layouts: dict[int, tuple[list[Any], list[Any]]] = {}
        self._origins: dict[str, tuple[int, str]] = {}  # of each symbol: a tensor's id, and a path

    def layout(self, x: Tensor) -> tuple[Sequence[Any], Sequence[Any]]:
        """The shape and strides of the fake twin of `x`."""
        if not self.axes.get(id(x)):
            return x.shape, x.stride()
        if id(x) not in self._layouts:
            shape: list[Any] = list(x.shape)
            for axis in self.axes[id(x)]:
                shape[axis] = self._symbol(x, f"shape[{axis}]", x.shape[axis])
            strides: list[Any] = list(x.stride())
            packed = {0: 0, 1: 1}  # the strides that follow from the sizes inside them
            for axis in sorted(range(x.ndim), key=lambda axis: (x.stride(axis), x.shape[axis])):
                stride = x.stride(axis)
                if stride not in packed:
                    packed[stride] = self._symbol(x, f"stride({axis})", stride)
                strides[axis] = packed[stride]
                packed.setdefault(stride * x.shape[axis], strides[axis] * shape[axis])
            self._layouts[id(x)] = shape, strides
        return self._layouts[id(x)]

    def _symbol(self, x: Tensor, path: str, value: int) -> Any:
        if value < 2:  # these broadcast, or are empty
            return value
        size = torch_internals.input_size(self.env, value, f"size{len(self._origins)}")
        self._origins[str(size)] = id(x), path
        return size

    def measure(
        self, inputs: Sequence[Tensor], labels: Sequence[str], sizes: Sequence[Any]
    ) -> Measure:
        """A function that checks the shapes of a call's inputs, and computes `sizes` from them."""
        spell, positions = torch_internals.spell_size, {id(x): i for i, x in enumerate(inputs)}
        lines, names = [], {}
        for symbol, (key, path) in self._origins.items():
            # An input that only an abandoned attempt met can have any size.
            if key in positions:
                lines.append(f"{symbol} = inputs[{positions[key]}].{path}")
                names[symbol] = f"{labels[positions[key]]}.{path}"
            else:
                lines.append(f"{symbol} = {torch_internals.size_hint(self.env, symbol)}")
        for guard in torch_internals.size_guards(self.env):
            shown = spell(guard)
            for symbol in sorted(names, key=len, reverse=True):
                shown = shown.replace(symbol, names[symbol])
            lines.append(f"if not ({spell(guard)}): return {shown!r}")
        for key in self._layouts.keys() & positions.keys():
            x, label = f"inputs[{positions[key]}]", labels[positions[key]]
            for part, expected in zip(("shape", "stride()"), self._layouts[key], strict=True):
                found = "".join(f"{spell(size)}, " for size in expected)
                lines.append(f"if {x}.{part} != ({found}): return {f'{label}.{part}'!r}")
        lines.append(f"return [{', '.join(map(spell, sizes))}]")
        scope = {**torch_internals.SIZE_FUNCTIONS, "torch": torch}
        exec("def measure(inputs):\n    " + "\n    ".join(lines), scope)
        return scope["measure"]  # type: ignore[no-any-return]
