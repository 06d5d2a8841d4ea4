"""The faults of Triton's compiler that our kernels can meet, and a workaround for each.

Triton's interpreter shows none of them. Each workaround is applied on every version, so that a
program has the same kernels everywhere. One can be removed once the oldest supported Triton has
the fix. tests/compat/test_triton_faults.py shows each fault in plain Triton, and checks that it
occurs on exactly the versions named here.

This module does not import Triton. Its functions return source text for the printer, options for
the compiler, or limits for the planner.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

from tritongrad.ir import kernel

P = ParamSpec("P")
R = TypeVar("R")

_UPSTREAM = "https://github.com/triton-lang/triton/"


class Fault(NamedTuple):
    upstream: str  # the report or the fix, or else the code that is at fault
    fixed_in: tuple[int, int] | None  # None if every version from 3.6 to 3.9 has it


FAULTS: dict[str, Fault] = {}  # by the name of the workaround


def _workaround(
    upstream: str, fixed_in: tuple[int, int] | None = None
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    def register(function: Callable[P, R]) -> Callable[P, R]:
        FAULTS[function.__name__] = Fault(_UPSTREAM + upstream, fixed_in)
        return function

    return register


# The source of the device functions that the workarounds call. Triton's passes cannot see that
# `opaque` multiplies by one, but LLVM can, so it costs no instruction.
HELPERS = {
    "as_loaded": (
        "def as_loaded(x):\n"
        "    nowhere = tl.zeros(x.shape, tl.int64).to(tl.pointer_type(x.dtype))\n"
        "    never = tl.program_id(0) < 0\n"
        "    return tl.where(never, tl.load(nowhere, mask=never), x)\n"
    ),
    "distinct": "def distinct(x):\n    return tl.where(True, x, x)\n",
    "opaque": "def opaque(x):\n    return x * (tl.program_id(0) >= 0).to(x.dtype)\n",
    "round_to_tf32": (
        "def round_to_tf32(x):\n"
        "    bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000\n"
        '    return tl.where(x == x, bits.to(tl.float32, bitcast=True), float("nan"))\n'
    ),
}


# Loops


@_workaround("pull/7200")
def loop_start(value: str) -> str:
    """Give each carried variable a first value that no other variable has.

    The front end goes through a loop's body once, and carries only the variables that then hold
    another value than before. If `y` and `previous` start as one value, `previous = y` looks like
    no change, and `previous` keeps its first value for ever.
    """
    return f"distinct({value})"


def wrong_carries(source: kernel.Kernel, asm: Mapping[str, Any]) -> str | None:
    """Describe the fault, if a loop in Triton's output carries more or fewer values than ours."""
    if "source" not in asm:  # Triton can be told to keep nothing but the binary
        return None
    ours = [
        sum(state.next != state.current for state in loop.state)
        for loop in kernel.walk(source.body)
        if isinstance(loop, kernel.Repeat)
    ]
    ours += [0] if source.cooperation else []  # the wait in the function `grid_barrier`
    headers = re.findall(r'(?m)^[^"\n]*\bscf\.(?:while|for %\S+ = )(.*)', asm["source"])
    theirs = [header.count(" = %") for header in headers]
    return None if ours == theirs else f"its loops carry {theirs} values, and not {ours}"


@_workaround("pull/11558", fixed_in=(3, 9))
def carry_order(state: Sequence[kernel.State]) -> list[kernel.State]:
    """Put a loop's scalars after its tiles.

    Triton drops a `while`'s unused results, such as its condition, and then gives the tiles that
    came after them each other's layouts, or crashes.
    """
    return sorted(state, key=lambda carried: not carried.current.axes)


@_workaround("blob/v3.6.0/lib/Dialect/TritonGPU/Transforms/RemoveLayoutConversions.cpp")
def can_transpose_carry(lanes: int) -> bool:
    """The compiler never finishes a loop that transposes a carry with fewer lanes than threads."""
    return lanes >= 512


@_workaround("blob/v3.6.0/lib/Dialect/TritonGPU/Transforms/RemoveLayoutConversions.cpp")
def transposed_start(value: str) -> str:
    """Make the first value of a carry that the loop transposes come from a masked load.

    Only a load fixes a tile's layout. If the carry starts as a constant, say, the compiler tries
    one layout after the other for ever. The value cannot be the load's `other`: Triton takes all
    that one address gives to be equal.
    """
    return f"as_loaded({value})"


# Reductions


@_workaround("issues/11836")
def reduced_load(operand: str, rank: int) -> str:
    """Hide from Triton that a reduction reads a load.

    In a loop with `s = f(s, sum(load))`, OptimizeThreadLocality takes `f` to be the reduction's
    own operator. So `s - sum` changes sign, `s * sum` is zero, and `0.9 * s + sum` crashes.
    """
    return _opaque(operand) if rank >= 2 else operand


@_workaround("pull/10574", fixed_in=(3, 8))
def reduced_product(operand: str, rank: int) -> str:
    """Hide from Triton that a sum reads a product of two broadcasts.

    Triton takes that for a matmul, whichever axis is summed, and then computes it in TF32.
    """
    return _opaque(operand) if rank == 3 else operand


def _opaque(value: str) -> str:
    return value if re.fullmatch(r"opaque\([^()]*\)", value) else f"opaque({value})"


# Numbers


@_workaround("issues/7749")
def signed_dividend(value: str) -> str:
    """Hide from Triton that an integer dividend is a run of consecutive numbers.

    Triton takes such a run to be positive, and then computes one lane's quotient or remainder for
    several lanes.
    """
    return _opaque(value)


@_workaround("blob/v3.6.0/python/triton/language/semantic.py")
def wide_integer(value: int) -> str:
    """Print an offset or a stride.

    A literal from 2^31 up is a uint32, so subtracting it from a pointer moves the pointer forward.
    """
    return str(value) if abs(value) < 2**31 else f"tl.full([], {value}, tl.int64)"


@_workaround("blob/v3.6.0/python/triton/language/semantic.py", fixed_in=(3, 8))
def negated(value: str) -> str:
    """`-x` is `0 - x` in Triton, which loses the sign of zero."""
    return f"{value} * -1.0"


@_workaround("blob/v3.6.0/python/triton/language/semantic.py", fixed_in=(3, 9))
def negative_zero(dtype: torch.dtype, shape: Sequence[int]) -> str:
    """`tl.full` drops the sign of zero, so make it from its bits."""
    bits = 8 * dtype.itemsize
    sign = f"tl.full({list(shape)}, {-(2 ** (bits - 1))}, tl.int{bits})"
    return f"{sign}.to(tl.float{bits}, bitcast=True)"


@_workaround("blob/v3.6.0/third_party/nvidia/backend/compiler.py")
def nvidia_options() -> dict[str, bool]:
    """By default libdevice flushes subnormal float32 inputs, so that `ceil(1e-40)` is 0."""
    return {"enable_reflect_ftz": False}


# Matrix products


@_workaround("issues/4574")
def truncates_operands(dtype: torch.dtype, precision: str) -> bool:
    """Whether the operands of a dot must go through `round_to_tf32`.

    Triton hands float32 bits to the tensor cores, which drop the low 13. Every product then
    shrinks, and in a loop that compounds: a rotation loses half its norm in 1,000 iterations.
    """
    return dtype == torch.float32 and precision == "tf32"


@_workaround("blob/v3.6.0/lib/Dialect/TritonGPU/Transforms/AccelerateMatmul.cpp", fixed_in=(3, 9))
def rejects_float64_dot_of(has_narrow_load: bool) -> bool:
    """Triton lays out a dot's operand for the narrowest load that feeds it. float64 then fails."""
    return has_narrow_load


@_workaround("pull/10126", fixed_in=(3, 8))
def rejects_float64_dot_on(architecture: str, rows: int) -> bool:
    """On these Blackwell GPUs, a dot of 64 rows is given to tensor cores that have no float64."""
    return rows >= 64 and bool(re.fullmatch(r"sm_1[01]\d", architecture))


@_workaround("pull/11781", fixed_in=(3, 9))
def environment() -> dict[str, str]:
    """The environment variables to compile with. They keep dots on `mma.sync`, as on an A100.

    A dot of 64 rows would use `wgmma` on Hopper, whose registers `ptxas` before 13.3 can reuse too
    early. On Blackwell it would use `tcgen05`, for which Triton's issues 9871 and 10821 report a
    race and wrong sums. Only a GPU could show these, so the test shows that the instructions occur.
    """
    return {"DISABLE_MMA_V3": "1", "DISABLE_MMA_V5": "1"}
