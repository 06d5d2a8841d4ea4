"""Finds the errors that torch's real kernel raises for a call's arguments, whatever the data.

    x.max() of no elements        half.fill_(-1e9)        float32 @ float64        bernoulli(p=1.5)

Fake kernels let many of these through, or raise another class of error. So the real CPU kernel is
tried on small tensors, whose sizes compare with each other as the true ones do: operands of [64,
512] and [512, 10] become [3, 4] and [4, 2]. If it raises, it is run again at the true sizes to
confirm that.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.cpython.python_warnings import ignoring_warnings
from tritongrad.compat.torch import torch_errors, torch_modes, torch_symbols
from tritongrad.compat.torch.torch_operators import OpOverload, schema
from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.frontend.trace.sizes import SYMBOLIC, Sizes
from tritongrad.ir import extern

_CPU = torch.device("cpu")
_MOST_ELEMENTS = 2**24  # in all operands and results; a larger call is not confirmed
_REJECTIONS = RuntimeError, IndexError, ValueError, TypeError, OverflowError


def real_error(
    func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], results: Any, sizes: Sizes
) -> Exception | None:
    """The error that eager would raise for this call, or None if it has none or that is unknown.

    `results` are the fake kernel's, or None if it raised.
    """
    if func.namespace != "aten" or (func.is_view and results is not None):
        return None
    named = dict(zip((x.name for x in schema(func).arguments), args, strict=False), **kwargs)
    tensors = extern.tensors([*named.values(), results])
    numbers = [*pytree.tree_leaves(named), *(n for x in tensors for n in x.shape)]
    if not all(map(sizes.is_known, numbers)) or not _can_run(func, named):
        return None
    lengths = sorted({0, 1, *(sizes.example(n) for x in tensors for n in x.shape)})
    error = _try(func, named, lambda n: bisect.bisect_left(lengths, sizes.example(n)))
    if not error and results is not None:
        return None
    counts = [sizes.example(x.numel()) for x in tensors]
    if is_confirmed := sum(counts) <= _MOST_ELEMENTS:
        error = _try(func, named, sizes.example)
    if torch_errors.is_missing_kernel(error):  # only other devices have this operator
        return None
    if torch_errors.is_scalar_overflow(error):  # on any device
        return error
    is_about_dtypes = torch_errors.is_unsupported_dtype(error)
    if all(x.device == _CPU for x in tensors) and named.get("device") in (None, _CPU):
        return error if is_confirmed or is_about_dtypes else None
    # Other devices support other dtypes, so only the CPU's errors about empty tensors and about the
    # parameters of random draws hold there too.
    is_general = 0 in counts or _is_random(func)
    return error if is_confirmed and is_general and not is_about_dtypes else None


def _is_random(func: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in func.tags


def _can_run(func: OpOverload, named: Mapping[str, Any]) -> bool:
    """Whether the call can be tried on small, made-up operands.

    It cannot if a mask decides the result's shape, if a number such as `arange`'s end decides its
    size, or if it would advance one of the user's random generators.
    """
    if any(x.dtype in (torch.bool, torch.uint8) for x in extern.tensors(named.get("indices"))):
        return False
    if _is_random(func) and (named.get("generator") or not extern.taking_generator(func)):
        return False
    return bool(extern.tensors([*named.values()])) or not named.keys() & {"end", "n", "steps"}


def _try(
    func: OpOverload, named: Mapping[str, Any], resize: Callable[[Any], int]
) -> Exception | None:
    """Run the kernel on zeros, which are valid indices, and on ones, which are valid divisors.

    Returns the error if both raise. `resize` maps each true size to the one to use.
    """
    with torch_modes.without_modes(), torch_modes.without_autocast(), ignoring_warnings():
        for fill in (0, 1):
            real = {
                name: _real(x, fill, resize) for name, x in named.items() if name != "pin_memory"
            }
            if "size" in named and isinstance(named["size"], list):
                real["size"] = [*map(resize, named["size"])]
            count = sum(not x.kwarg_only and x.name in real for x in schema(func).arguments)
            args = [real.pop(name) for name in [*real][:count]]
            try:
                if _is_random(func):
                    extern.draw(0, _CPU, func, *args, **real)
                else:
                    func(*args, **real)
            except _REJECTIONS as raised:
                error = raised.with_traceback(None)
            else:
                return None
    return error


def _real(x: Any, fill: int, resize: Callable[[Any], int]) -> Any:
    """A real CPU argument for the fake or symbolic argument `x`."""
    match x:
        case Tensor():
            return torch.full([*map(resize, x.shape)], fill, dtype=x.dtype, device=_CPU)
        case list() | tuple():
            return [_real(item, fill, resize) for item in x]
        case torch.device():
            return _CPU
    return torch_symbols.example_of(x) if isinstance(x, SYMBOLIC) else x
