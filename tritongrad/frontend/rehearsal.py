"""Finds the errors that torch's real kernel raises for a call's arguments, whatever the data.

    x.max() of no elements        half.fill_(-1e9)        float32 @ float64        bernoulli(p=1.5)

Fake kernels let many of these through, or raise another class. So the CPU's kernel is tried on
miniatures of the operands, whose sizes have the same order.
If it objects, it is asked again at their true sizes.
"""

from __future__ import annotations

import bisect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad import torch_internals
from tritongrad.frontend.sizes import SYMBOLIC, Sizes
from tritongrad.ir import extern
from tritongrad.torch_internals import OpOverload, pytree, schema

_CPU = torch.device("cpu")
_MOST_ELEMENTS = 2**24  # of all operands and results. A larger call is not worth the memory.
_REJECTIONS = RuntimeError, IndexError, ValueError, TypeError, OverflowError


def real_error(
    func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], results: Any, sizes: Sizes
) -> Exception | None:
    """`results` are the fake kernel's, if it gave any."""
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
    if str(error).startswith("Could not run"):  # only other devices have this operator
        return None
    if "without overflow" in str(error):  # a number does not fit the dtype, on any device
        return error
    is_about_dtypes = "not implemented for" in str(error)
    if all(x.device == _CPU for x in tensors) and named.get("device") in (None, _CPU):
        return error if is_confirmed or is_about_dtypes else None
    # Other devices take other dtypes, but have the same rules for empty tensors and for draws.
    is_general = 0 in counts or _is_random(func)
    return error if is_confirmed and is_general and not is_about_dtypes else None


def _is_random(func: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in func.tags


def _can_run(func: OpOverload, named: Mapping[str, Any]) -> bool:
    """Not if a mask decides a shape, or a number decides a size that cannot be made small, or the
    call would draw from a generator that is not its own."""
    if any(x.dtype in (torch.bool, torch.uint8) for x in extern.tensors(named.get("indices"))):
        return False
    if _is_random(func) and (named.get("generator") or not extern.taking_generator(func)):
        return False
    return bool(extern.tensors([*named.values()])) or not named.keys() & {"end", "n", "steps"}


def _try(
    func: OpOverload, named: Mapping[str, Any], resize: Callable[[Any], int]
) -> Exception | None:
    """The error, if both zeros and ones give one. Zeros are good indices, and ones divisors."""
    with (
        torch_internals.without_modes(),
        torch_internals.without_autocast(),
        warnings.catch_warnings(action="ignore"),
    ):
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
    match x:
        case Tensor():
            return torch.full([*map(resize, x.shape)], fill, dtype=x.dtype, device=_CPU)
        case list() | tuple():
            return [_real(item, fill, resize) for item in x]
        case torch.device():
            return _CPU
    return x.node.hint if isinstance(x, SYMBOLIC) else x
