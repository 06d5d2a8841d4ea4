"""Each fault in `triton_faults.py`, in bare Triton, on just the versions that have it.

When a new Triton mends one, its test here fails, and asks for that version to be recorded.
"""

import math
import multiprocessing
import os
import re
import resource
import subprocess

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import get_ptxas

import ptx_run
import tritongrad
from support import kernel_audit, workloads
from support.samples import kernel_cases
from support.targets import TRITON, allowing_tf32
from tritongrad.compat.triton import triton_faults
from tritongrad.compat.triton.triton_compiler import Specialization

VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
SHOWS = {}  # by the name of a workaround, a function that says whether the fault shows


def shows(function):
    SHOWS[function.__name__] = function
    return function


def compiled(kernel, *args, arch="sm_90", **options):
    return Specialization(kernel, args, options).compile(arch).asm


def fails_to_compile(kernel, *args, **options):
    """In a process of its own, since the compiler may crash, or never end."""

    def attempt():
        resource.setrlimit(
            resource.RLIMIT_CPU, (4, 4)
        )  # seconds, of which these kernels need a fraction
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        try:
            compiled(kernel, *args, **options)
        except triton.CompilationError:  # the front end's: the test's own kernel is wrong
            os._exit(0)

    compiled(copy, torch.empty(1), torch.empty(1), 0)  # the first compilation takes longest
    (child := multiprocessing.get_context("fork").Process(target=attempt)).start()
    child.join()
    return child.exitcode != 0


@triton.jit
def copy(X, Y, BACK: tl.constexpr):
    tl.store(Y, tl.load(X - BACK))


@triton.jit
def fibonacci(Y, trips):
    one = tl.full([], 1, tl.int32)
    a = one
    b = one
    for _ in range(trips):
        a, b = a + b, a
    tl.store(Y, a)


@shows
def loop_start():
    fibonacci[(1,)](y := torch.empty(1, dtype=torch.int32), 5)
    return y.item() != 13


@triton.jit
def condition_first(X, Y, Z):
    cells = tl.arange(0, 16)[:, None] * 32 + tl.arange(0, 32)
    going = tl.load(X) > 0
    a = tl.load(X + cells)
    b = tl.load(X + tl.arange(0, 16))
    while going:
        a = a * 0.5 + tl.load(Z + cells)
        b = b + tl.sum(a, 1)
        going = tl.max(b, 0) < 9
    tl.store(Y + cells, a)
    tl.store(Z + tl.arange(0, 16), b)


@shows
def carry_order():
    return fails_to_compile(condition_first, *torch.empty(3, 512))


@triton.jit
def transposing(X, Y, trips, SIDE: tl.constexpr):
    cells = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)
    c = tl.load(X + cells)
    for trip in range(trips):
        c = c + tl.trans(c) + tl.load(X + trip * SIDE * SIDE + cells)
    tl.store(Y + cells, c)


@shows
def can_transpose_carry():
    assert not fails_to_compile(transposing, *torch.empty(2, 16), 3, 32, num_warps=1)
    return fails_to_compile(transposing, *torch.empty(2, 16), 3, 4, num_warps=1)


@triton.jit
def transposing_a_constant(Y, trips, SIDE: tl.constexpr):
    c = tl.full([SIDE, SIDE], 0.5, tl.float32)
    for _ in range(trips):
        c = c + tl.sin(tl.trans(c))
    tl.store(Y + tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE), c)


@shows
def transposed_start():
    return fails_to_compile(transposing_a_constant, torch.empty(16), 3, 64, num_warps=8)


@triton.jit
def subtract_sums(X, Y, trips):
    rows = tl.arange(0, 8)
    s = tl.full([8], 0.0, tl.float32)
    for trip in range(trips):
        s = s - tl.sum(tl.load(X + trip * 512 + rows[:, None] * 64 + tl.arange(0, 64)), 1)
    tl.store(Y + rows, s)


@shows
def reduced_load():
    subtract_sums[(1,)](torch.ones(5, 8, 64), y := torch.empty(8), 5)
    return not (y == -320).all()


@triton.jit
def sum_last_axis(A, B, Y):
    cells = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    a, b = tl.load(A + cells), tl.load(B + cells)
    tl.store(Y + cells, tl.sum(a[:, :, None] * b[None, :, :], 2))


@shows
def reduced_product():
    a, b, y = torch.randint(9, (3, 16, 16)).float()
    sum_last_axis[(1,)](a, b, y)
    return not torch.equal(y, (a[:, :, None] * b).sum(2))


@triton.jit
def wrapped_lookup(X, Y):
    i = tl.arange(0, 1024)
    tl.store(Y + i, tl.load(X + 16 + (i - 64) % 16))


@shows
def signed_dividend():
    wrapped_lookup[(1,)](torch.arange(-16.0, 16), y := torch.empty(1024))
    return not torch.equal(y, (torch.arange(1024.0) - 64).fmod(16))


@shows
def wide_integer():
    back = 2**31 + 1024
    return str(-back) not in compiled(copy, torch.empty(1), torch.empty(1), back)["ttir"]


@triton.jit
def small_numbers(X, Y):
    tl.store(Y, -tl.load(X))
    tl.store(Y + 1, tl.full([], -0.0, tl.float32))
    tl.store(Y + 2, tl.ceil(tl.load(X + 1)))


def from_small_numbers():
    small_numbers[(1,)](torch.tensor([0.0, 1e-40]), y := torch.empty(3))
    return y.tolist()


@shows
def negated():
    return math.copysign(1, from_small_numbers()[0]) != -1


@shows
def negative_zero():
    return math.copysign(1, from_small_numbers()[1]) != -1


@shows
def nvidia_options():
    return from_small_numbers()[2] != 1


@triton.jit
def cube(X, Y, ROWS: tl.constexpr):
    cells = tl.arange(0, ROWS)[:, None] * ROWS + tl.arange(0, ROWS)
    x = tl.load(X + cells).to(Y.dtype.element_ty)
    wide: tl.constexpr = tl.float64 if x.dtype == tl.float64 else tl.float32
    square = tl.dot(x, x, out_dtype=wide).to(x.dtype)
    tl.store(Y + cells, tl.dot(square, x, out_dtype=wide))


@shows
def truncates_operands():
    """The nearest TF32 number is 1."""
    cube[(1,)](torch.eye(16) * (1 - 2**-20), y := torch.empty(16, 16), 16)
    return y[0, 0] != 1


@shows
def rejects_float64_dot_of():
    assert not fails_to_compile(cube, *torch.empty(2, 2).double(), 16)
    return fails_to_compile(cube, torch.empty(1).half(), torch.empty(1).double(), 16)


@shows
def rejects_float64_dot_on():
    return fails_to_compile(cube, *torch.empty(2, 2).double(), 64, arch="sm_100")


@shows
def environment():
    """The fault is in `ptxas`, so this shows only that Triton's is old, and gets such a dot."""
    ptx = compiled(cube, *torch.empty(2, 8).half(), 64)["ptx"]
    assert re.search(r"wgmma\.mma_async\S+ \{[^}]*\}, \{", ptx)  # its left factor is in registers
    assert "tcgen05" in compiled(cube, *torch.empty(2, 8).half(), 64, arch="sm_100")["ptx"]
    release = subprocess.check_output([get_ptxas(90).path, "--version"], text=True)
    return tuple(map(int, re.findall(r"release (\d+)\.(\d+)", release)[0])) < (13, 3)


@pytest.mark.parametrize("name", triton_faults.FAULTS)
def test_the_fault_shows_on_just_the_versions_that_need_its_workaround(name):
    fixed_in = triton_faults.FAULTS[name].fixed_in
    with ptx_run.executing():
        assert bool(SHOWS[name]()) == (fixed_in is None or fixed_in > VERSION)


def test_a_loop_that_lost_a_carry_is_an_error(monkeypatch, audit):
    monkeypatch.setattr(triton_faults, "loop_start", str)
    with pytest.raises(tritongrad.TritongradError, match=r"carry \[1\] values, and not \[2\]"):
        kernel_cases.CASES["second_order_recurrence_keeps_its_previous_state"](TRITON.compile)


def test_an_offset_far_below_zero_keeps_its_sign():
    a, b = (torch.empty(n, dtype=torch.bfloat16, device="meta") for n in (2**31 + 1024, 4096))
    plan = workloads.plan_of(TRITON.compile(lambda a, b: torch.cat([a, b]) * 2), (a, b))
    (binary,) = plan.compile("sm_90")
    assert (
        f"{-len(a)} : i64" in binary.asm["ttir"] and str(2**32 - len(a)) not in binary.asm["ttir"]
    )


def coupled_rnn(xs, w):
    h = xs[0]
    for x in xs:
        h = torch.tanh(x + (h - h.mean(0)) @ w)
    return h


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "dtype"),
    [
        *[("sm_90", torch.bfloat16), ("sm_90", torch.float32), ("sm_100", torch.float16)],
        *[("sm_100", torch.float64), ("sm_103", torch.float64)],
    ],
    ids=str,
)
def test_dots_of_64_rows_compile_and_avoid_the_asynchronous_tensor_cores(arch, dtype):
    args = [
        torch.empty(shape, dtype=dtype, requires_grad=True) for shape in ((50, 64, 32), (32, 32))
    ]
    with allowing_tf32():
        fn = tritongrad.compile(coupled_rnn, target=f"triton:{arch}", fullgraph=True)
        plan = workloads.plan_of(fn, args)
    ptx = "".join(binary.asm["ptx"] for binary in plan.compile(arch))
    assert "wgmma" not in ptx and "tcgen05" not in ptx
    assert (len(plan.loops) == 2 and "mma.sync" in ptx) or dtype == torch.float64
    assert "DISABLE_MMA_V3" not in os.environ


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_hiding_an_operand_costs_no_instruction(dtype, monkeypatch):
    def instructions():
        with kernel_audit.watch() as audit:
            TRITON.compile(lambda x: x.sin().sum(1))(torch.ones(64, 32, dtype=dtype))
        return audit.launches[0].instructions

    hidden = instructions()
    monkeypatch.setattr(triton_faults, "_opaque", str)
    assert hidden <= instructions()
