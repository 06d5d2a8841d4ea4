"""The inputs' symbolic sizes: made before capture, then checked and evaluated before each call.

If the first axis of `x: f32[5, 3]` may vary, its fake gets the shape `[size0, 3]`. After capture,
`InputShapes.measure` generates a function such as this, for a program that needs an even length:

    def measure(inputs):
        size0 = inputs[0].shape[0]
        if not (size0 % 2 == 0): return "(x.shape[0] % 2) == 0"     a guard that torch added
        if inputs[0].shape != (size0, 3): return "x.shape"
        if inputs[0].stride() != (3, 1): return "x.stride()"
        return [size0 // 2]                                         the program's size parameters
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tritongrad.compat.torch import torch_symbols
from tritongrad.ir import Location

# Takes a call's inputs. Returns the values of some sizes, or the text of the guard that failed.
Measure: TypeAlias = Callable[[Sequence[Tensor]], list[int] | str]


class InputShapes:
    """The symbols of one capture. They outlive an attempt, so the next keeps what torch learned."""

    def __init__(
        self,
        axes: Mapping[int, Collection[int]] | None = None,
        allow_division: bool = True,
        keep_symbolic: bool = False,
    ) -> None:
        """`axes` lists the axes that may vary, by the id of each real tensor.

        `allow_division` keeps sizes such as `n // 2` symbolic. Without it, any size that is not a
        polynomial is made constant. `keep_symbolic` says that the user passed `dynamic=True`, so no
        size is made constant just to get a faster kernel.
        """
        self.allow_division, self.keep_symbolic = allow_division, keep_symbolic
        self.axes = {} if axes is None else axes  # it grows as the call reads more tensors
        self.env = torch_symbols.shape_environment()
        self.downgrades: dict[tuple[Location | None, str], None] = {}  # why sizes became constant
        self._layouts: dict[int, tuple[list[Any], list[Any]]] = {}
        # For each symbol: its tensor's id, and how to read it, such as "shape[0]".
        self._origins: dict[str, tuple[int, str]] = {}

    def layout(self, x: Tensor) -> tuple[Sequence[Any], Sequence[Any]]:
        """The shape and the strides for the fake of `x`."""
        if not self.axes.get(id(x)):
            return x.shape, x.stride()
        if id(x) not in self._layouts:
            shape: list[Any] = list(x.shape)
            for axis in self.axes[id(x)]:
                shape[axis] = self._symbol(x, f"shape[{axis}]", x.shape[axis])
            strides: list[Any] = list(x.stride())
            # By value, the strides that are products of inner sizes, and so need no symbol.
            packed = {0: 0, 1: 1}
            for axis in sorted(range(x.ndim), key=lambda axis: (x.stride(axis), x.shape[axis])):
                stride = x.stride(axis)
                if stride not in packed:
                    packed[stride] = self._symbol(x, f"stride({axis})", stride)
                strides[axis] = packed[stride]
                packed.setdefault(stride * x.shape[axis], strides[axis] * shape[axis])
            self._layouts[id(x)] = shape, strides
        return self._layouts[id(x)]

    def _symbol(self, x: Tensor, path: str, value: int) -> Any:
        if value < 2:  # a size of 1 broadcasts and 0 is empty, so torch treats both specially
            return value
        size = torch_symbols.input_size(self.env, value, f"size{len(self._origins)}")
        self._origins[str(size)] = id(x), path
        return size

    def measure(
        self, inputs: Sequence[Tensor], labels: Sequence[str], sizes: Sequence[Any]
    ) -> Measure:
        """A function that checks the shapes of a call's inputs, and computes `sizes` from them.

        `inputs` are those of the captured call, and `labels` are their names for messages.
        """
        to_python, positions = (
            torch_symbols.size_to_python,
            {id(x): i for i, x in enumerate(inputs)},
        )
        lines, names = [], {}
        for symbol, (key, path) in self._origins.items():
            # An input that only an abandoned attempt used is not passed, so its symbol gets the
            # value that it had.
            if key in positions:
                lines.append(f"{symbol} = inputs[{positions[key]}].{path}")
                names[symbol] = f"{labels[positions[key]]}.{path}"
            else:
                lines.append(f"{symbol} = {torch_symbols.size_hint(self.env, symbol)}")
        for guard in torch_symbols.size_guards(self.env):
            shown = to_python(guard)
            for symbol in sorted(names, key=len, reverse=True):
                shown = shown.replace(symbol, names[symbol])
            lines.append(f"if not ({to_python(guard)}): return {shown!r}")
        for key in self._layouts.keys() & positions.keys():
            x, label = f"inputs[{positions[key]}]", labels[positions[key]]
            for part, expected in zip(("shape", "stride()"), self._layouts[key], strict=True):
                found = "".join(f"{to_python(size)}, " for size in expected)
                lines.append(f"if {x}.{part} != ({found}): return {f'{label}.{part}'!r}")
        lines.append(f"return [{', '.join(map(to_python, sizes))}]")
        scope = {**torch_symbols.SIZE_FUNCTIONS, "torch": torch}
        exec("def measure(inputs):\n    " + "\n    ".join(lines), scope)
        return scope["measure"]  # type: ignore[no-any-return]
