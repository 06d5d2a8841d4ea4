"""Small kernels whose PTX must give torch's results, and planted faults that must be caught."""

import math

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

import ptx_run
from ptx_run import Schedule

INF, NAN = math.inf, math.nan


@pytest.fixture(autouse=True)
def launches():
    torch.manual_seed(0)
    with ptx_run.executing("sm_90") as log:
        yield log


def rerun(launch, ptx, *args, **options):
    ptx_run.run(ptx, launch.grid, launch.warps, launch.shared_bytes, args, **options)


def replaced(text, old, new):
    assert old in text
    return text.replace(old, new)


# Right results.


@triton.jit
def scale(X, Y, factor, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + i, factor * tl.load(X + i, mask=i < n), mask=i < n)


@pytest.mark.parametrize(("n", "vectors"), [(1, False), (1000, False), (1024, True)])
def test_launches_are_specialised_as_on_a_gpu(launches, n, vectors):
    x, y = torch.randn(n), torch.empty(n)
    scale[(triton.cdiv(n, 512),)](x, y, 1.5, n, 512)
    assert torch.equal(y, 1.5 * x)
    assert ("ld.global.v4" in launches[0].ptx) == vectors


def test_interpreted_launches_are_compiled_too(launches):
    x, y = torch.randn(8), torch.empty(8)
    interpreter.InterpretedFunction(scale.fn)[(1,)](x, y, 2.0, 8, 8)
    assert torch.equal(y, 2 * x) and len(launches) == 1


@triton.jit
def positions(Y):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    tl.store(Y + (z * tl.num_programs(1) + y) * tl.num_programs(0) + x, 100 * z + 10 * y + x)


def test_grid_of_three_axes():
    y = torch.zeros(24, dtype=torch.int32)
    positions[(4, 3, 2)](y)
    assert y.tolist() == [100 * z + 10 * y + x for z in (0, 1) for y in (0, 1, 2) for x in range(4)]


@triton.jit
def integers(A, B, Y):
    i = tl.arange(0, 256)
    a, b = tl.load(A + i), tl.load(B + i)
    results = (a + b, a * b, a // b, a % b, a // 7, a >> (b & 7), a << 3, tl.minimum(a, b), ~a ^ b)
    for k in tl.static_range(len(results)):
        tl.store(Y + 256 * k + i, results[k])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_integers(dtype):
    a, b = torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, (2, 256), dtype=dtype)
    b = torch.where(b.abs() < 2, 3, b >> torch.randint(2, (256,), dtype=dtype) * 5).to(dtype)
    b[b == 0] = 5
    y = torch.empty(9, 256, dtype=dtype)
    integers[(1,)](a, b, y, num_warps=1)
    quotients = a.div(b, rounding_mode="trunc"), a.fmod(b), a.div(7, rounding_mode="trunc")
    expected = a + b, a * b, *quotients, a >> (b & 7), a << 3, a.minimum(b), ~a ^ b
    assert torch.equal(y, torch.stack(expected))


@triton.jit
def functions(X, Y):
    i = tl.arange(0, 256)
    x = tl.load(X + i)
    results = (
        tl.exp(x), tl.log(x), tl.sin(x), tl.cos(x), tl.erf(x), tl.sqrt(x), tl.floor(x), 3 / x,
        libdevice.tanh(x), libdevice.tan(x), libdevice.log1p(x), libdevice.expm1(x),
        libdevice.atan(x), libdevice.asinh(x), libdevice.pow(x, x), libdevice.erfc(x),
    )  # fmt: skip
    for k in tl.static_range(len(results)):
        tl.store(Y + 256 * k + i, results[k])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_libdevice(dtype):
    """Huge angles take the slow path: a call, local memory, a table and carries."""
    x = 3 * torch.randn(256, dtype=dtype)
    x[:10] = torch.tensor([0.0, -0.0, INF, -INF, NAN, 1e10, -3e30, 1e-20, -2.0, 1.0])
    y = torch.empty(16, 256, dtype=dtype)
    functions[(1,)](x, y, num_warps=8)
    expected = x.exp(), x.log(), x.sin(), x.cos(), x.erf(), x.sqrt(), x.floor(), 3 / x, x.tanh()
    expected += x.tan(), x.log1p(), x.expm1(), x.atan(), x.asinh(), x.pow(x), x.erfc()
    close = {"rtol": 8 * torch.finfo(dtype).eps, "atol": 1e-37, "equal_nan": True}
    torch.testing.assert_close(y, torch.stack(expected), **close)


@triton.jit
def remainder_and_floor(X, Y):
    x = tl.load(X)
    tl.store(Y, libdevice.fmod(x, x))
    tl.store(Y + 1, tl.floor(x))


@pytest.mark.parametrize(("flush", "expected"), [(False, [0.0, -1.0]), (True, [NAN, 0.0])])
def test_subnormals_are_flushed_only_on_request(flush, expected):
    y = torch.empty(2)
    remainder_and_floor[(1,)](torch.tensor([-1e-40]), y, enable_reflect_ftz=flush)
    torch.testing.assert_close(y, torch.tensor(expected), rtol=0, atol=0, equal_nan=True)


@triton.jit
def convert(X, Y):
    i = tl.arange(0, 1024)
    tl.store(Y + i, tl.load(X + i).to(Y.dtype.element_ty))


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16, torch.int32, torch.int64])
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_conversions_round_as_torch_does(arch, narrow):
    x = torch.randn(1024) * 10.0 ** torch.randint(-9, 8, (1024,))
    y, back = torch.empty(1024, dtype=narrow), torch.empty(1024)
    with ptx_run.executing(arch):
        convert[(1,)](x, y)
        convert[(1,)](y, back)
    assert torch.equal(y, x.to(narrow)) and torch.equal(back, y.float())


@triton.jit
def narrow_arithmetic(A, B, Y):
    i = tl.arange(0, 1024)
    a, b = tl.load(A + i), tl.load(B + i)
    tl.store(Y + i, tl.where(a < b, a * b - a, tl.maximum(tl.abs(a), b) + b))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_arithmetic(dtype):
    a, b, y = torch.randn(3, 1024).to(dtype)
    narrow_arithmetic[(1,)](a, b, y, enable_fp_fusion=False)
    assert torch.equal(y, torch.where(a < b, a * b - a, a.abs().maximum(b) + b))


@triton.jit
def reshuffle(X, Rows, Columns, Scanned, Transposed, N: tl.constexpr):
    i, j = tl.arange(0, 32), tl.arange(0, N)
    x = tl.load(X + i[:, None] * N + j)
    tl.store(Rows + i, tl.sum(x, 1))
    tl.store(Columns + j, tl.max(x, 0))
    tl.store(Scanned + i[:, None] * N + j, tl.cumsum(x, 1))
    tl.store(Transposed + j[:, None] * 32 + i, tl.trans(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.int32])
def test_reductions_scans_and_layouts(dtype):
    x = torch.randint(-9, 9, (32, 128)).to(dtype)
    expected = [y.to(dtype) for y in (x.sum(1), x.amax(0), x.cumsum(1), x.T.contiguous())]
    actual = [torch.empty_like(y) for y in expected]
    reshuffle[(1,)](x, *actual, 128)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@triton.jit
def matmul(
    A, B, C, depth, strides: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr
):
    i, j, k = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    total = tl.zeros([M, N], C.dtype.element_ty)
    for start in range(0, depth, K):
        a = tl.load(A + i * strides[0] + (start + k[None, :]) * strides[1])
        b = tl.load(B + (start + k[:, None]) * strides[2] + j * strides[3])
        total = tl.dot(a, b, total, out_dtype=total.dtype)
    tl.store(C + i * N + j, total)


def multiplied(a, b, block):
    c = torch.empty(len(a), b.shape[1], dtype=torch.promote_types(a.dtype, torch.float32))
    matmul[(1,)](a, b, c, len(b), (*a.stride(), *b.stride()), *c.shape, block)
    return c


@pytest.mark.parametrize(
    ("arch", "dtype", "columns", "block", "transposed", "instruction"),
    [
        ("sm_80", torch.float16, 32, 32, False, "mma.sync"),
        ("sm_80", torch.bfloat16, 32, 16, True, "mma.sync"),
        ("sm_80", torch.float32, 32, 16, False, "mma.sync"),
        ("sm_80", torch.float64, 16, 16, False, "mma.sync"),
        ("sm_90", torch.float64, 16, 16, True, "mma.sync"),
        ("sm_90", torch.float16, 128, 64, False, "wgmma"),
        ("sm_90", torch.bfloat16, 16, 32, False, "wgmma"),
        ("sm_90", torch.bfloat16, 32, 16, True, "wgmma"),
        ("sm_90", torch.float32, 32, 32, False, "wgmma"),
        ("sm_90", torch.float32, 64, 16, True, "wgmma"),
    ],
)
def test_tensor_cores(arch, dtype, columns, block, transposed, instruction):
    a, b = (torch.randint(-8, 8, shape).to(dtype) for shape in ((64, 256), (256, columns)))
    if transposed:
        a, b = a.T.contiguous().T, b.T.contiguous().T
    with ptx_run.executing(arch) as log:
        assert torch.equal(multiplied(a, b, block).double(), a.double() @ b.double())
    assert instruction in log[0].ptx and "cp.async" in log[0].ptx


def test_tf32_drops_digits():
    a = torch.full((16, 16), 1 + 2**-10 + 2**-11)
    assert (multiplied(a, torch.eye(16), 16) == 1 + 2**-10).all()


@triton.jit
def histogram(X, Bins, Y):
    i = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.atomic_add(Y + tl.load(Bins + i), tl.load(X + i), sem="relaxed")
    tl.atomic_add(Y + 512 + tl.arange(0, 512), tl.load(X + i), sem="relaxed")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int32])
def test_atomics_may_round_in_any_order(dtype):
    x, bins = (3 * torch.randn(3, 512)).to(dtype), torch.randint(512, (3 * 512,))
    y = torch.zeros(2, 512, dtype=dtype)
    histogram[(3,)](x, bins, y)
    expected = torch.stack([torch.zeros(512).index_add(0, bins, x.flatten().float()), x.sum(0)])
    atol = 0.3 if dtype == torch.bfloat16 else 1e-5
    torch.testing.assert_close(y.double(), expected.double(), rtol=0, atol=atol)


@triton.jit
def two_products(A, B, C, Y, PRECISION: tl.constexpr):
    """The second product takes its left factor from registers."""
    i = tl.arange(0, 64)
    cells = i[:, None] * 64 + i
    a, b, c = tl.load(A + cells), tl.load(B + cells), tl.load(C + cells)
    ab = tl.dot(a, b, input_precision=PRECISION).to(a.dtype)
    tl.store(Y + cells, tl.dot(ab, tl.trans(c), input_precision=PRECISION))


@pytest.mark.parametrize(
    ("arch", "dtype", "precision", "tolerance", "instructions"),
    [
        ("sm_90", torch.float32, "ieee", 1e-6, ["fma.rn.f32"]),
        ("sm_90", torch.float32, "tf32x3", 1e-5, ["wgmma"]),
        ("sm_90", torch.float32, "tf32", 3e-3, ["wgmma"]),
        ("sm_90", torch.bfloat16, "tf32", 1e-2, ["wgmma"]),
        ("sm_80", torch.float32, "tf32", 3e-3, ["mma.sync", "ldmatrix"]),
        ("sm_80", torch.float16, "tf32", 1e-3, ["mma.sync", "ldmatrix", ".trans"]),
    ],
)
def test_chained_products(arch, dtype, precision, tolerance, instructions):
    (a, b, c), y = torch.randn(3, 64, 64).to(dtype), torch.empty(64, 64)
    with ptx_run.executing(arch) as log:
        two_products[(1,)](a, b, c, y, precision)
    expected = a.double() @ b.double() @ c.double().T
    assert (y - expected).abs().max() < tolerance * expected.abs().max()
    assert all(x in log[0].ptx for x in instructions)


@triton.jit
def compose(a, b, c, d):
    return a * c, b * c + d


@triton.jit
def searches(A, B, Recurrence, Best, Sorted):
    i = tl.arange(0, 512)
    a, b = tl.load(A + i), tl.load(B + i)
    tl.store(Recurrence + i, tl.associative_scan((a, b), 0, compose)[1])
    tl.store(Best, tl.argmax(b, 0))
    tl.store(Sorted + i, tl.sort(b))


def test_scan_of_pairs_argmax_and_sort():
    a, b, recurrence, ordered = torch.rand(4, 512)
    best, h = torch.empty((), dtype=torch.int32), 0
    searches[(1,)](a, b, recurrence, best, ordered)
    expected = torch.stack([h := x * h + y for x, y in zip(a, b, strict=True)])
    torch.testing.assert_close(recurrence, expected)
    assert best == b.argmax() and torch.equal(ordered, b.sort().values)


@triton.jit
def extremes_and_total(X, Y, Lock):
    i = tl.arange(0, 128)
    x = tl.load(X + tl.program_id(0) * 128 + i)
    tl.atomic_max(Y + i, x)
    tl.atomic_min(Y + 128 + i, x)
    while tl.atomic_cas(Lock, 0, 1) != 0:
        pass
    tl.store(Y + 256 + i, tl.load(Y + 256 + i) + x)
    tl.debug_barrier()
    tl.atomic_xchg(Lock, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_atomic_extremes_and_a_lock(dtype):
    x = torch.randint(-99, 99, (5, 128)).to(dtype)
    y = x[0].repeat(3, 1)
    extremes_and_total[(4,)](x[1:], y, torch.zeros(1, dtype=torch.int32))
    assert torch.equal(y, torch.stack([x.amax(0), x.amin(0), x.sum(0, dtype=dtype)]))


@triton.jit
def pass_round(X, Arrivals, trips, WAIT: tl.constexpr):
    """On each iteration a program reads what its neighbour wrote on the iteration before."""
    me, count, i = tl.program_id(0), tl.num_programs(0), tl.arange(0, 128)
    for trip in range(trips):
        x = tl.load(X + (trip * count + (me + 1) % count) * 128 + i)
        tl.store(X + ((trip + 1) * count + me) * 128 + i, x + 1)
        if WAIT:
            tl.debug_barrier()
            tl.atomic_add(Arrivals, 1)
            while tl.atomic_add(Arrivals, 0) < (trip + 1) * count:
                pass


def passed_round(wait):
    x = torch.randn(4, 5, 128).round()
    pass_round[(5,)](x, torch.zeros(1, dtype=torch.int32), 3, wait)
    return x


def test_grid_barrier():
    x = passed_round(wait=True)
    assert torch.equal(x[3], x[0].roll(-3, 0) + 3)


# Planted faults.


def test_missing_grid_barrier():
    with pytest.raises(ptx_run.OrderDependence):
        passed_round(wait=False)


def test_grid_barrier_with_more_programs_than_fit():
    with ptx_run.executing(schedules=[Schedule(resident=4)]), pytest.raises(ptx_run.Hang):
        passed_round(wait=True)


def test_overrun_into_the_rest_of_the_storage():
    x = torch.zeros(64)
    for source, target in ((x[:31], x[32:]), (x[32:], x[:31])):
        with pytest.raises(ptx_run.OutOfBounds, match="no argument"):
            scale[(1,)](source, target, 2.0, 32, 32)


@triton.jit
def false_promise(X, shift):
    i = tl.multiple_of(shift, 16) + tl.arange(0, 512)
    tl.store(X + tl.multiple_of(i, 16), 1.0)


def test_misaligned_vector():
    with pytest.raises(ptx_run.Misaligned, match="v4"):
        false_promise[(1,)](torch.zeros(1024), 3)


@pytest.fixture
def shared_memory_user(launches):
    args = torch.randn(32, 128), *(torch.empty(n) for n in (32, 128, 4096, 4096))
    reshuffle[(1,)](*args, 128)
    return launches[0], args


def test_too_little_shared_memory(shared_memory_user):
    launch, args = shared_memory_user
    with pytest.raises(ptx_run.OutOfBounds, match="shared"):
        ptx_run.run(launch.ptx, 1, launch.warps, launch.shared_bytes - 4, args)


def test_missing_barrier_round_shared_memory(shared_memory_user):
    launch, args = shared_memory_user
    with pytest.raises(ptx_run.OrderDependence):
        rerun(launch, replaced(launch.ptx, "bar.sync", "// bar.sync"), *args)


@triton.jit
def mirror(X, Scratch, BARRIER: tl.constexpr):
    i = tl.arange(0, 128)
    tl.store(Scratch + i, tl.load(X + i))
    if BARRIER:
        tl.debug_barrier()
    tl.store(X + i, tl.load(Scratch + 127 - i))


def test_missing_barrier_round_global_memory():
    x = torch.arange(128.0)
    mirror[(1,)](x, torch.zeros(128), True)
    assert torch.equal(x, torch.arange(128.0).flip(0))
    with pytest.raises(ptx_run.OrderDependence):
        mirror[(1,)](x, torch.zeros(128), False)


@triton.jit
def chain(X, trips, STAGES: tl.constexpr):
    i = tl.arange(0, 512)
    for trip in tl.range(trips, num_stages=STAGES):
        tl.store(X + (trip + 1) * 512 + i, tl.load(X + trip * 512 + i) + 1)


def test_pipelined_load_overtakes_a_store():
    x = torch.zeros(6, 512)
    chain[(1,)](x, 5, 1)
    assert (x[5] == 5).all()
    with pytest.raises(ptx_run.OrderDependence, match="late_copies=True"):
        chain[(1,)](torch.zeros(6, 512), 5, 3)


def test_copy_that_is_not_waited_for(launches):
    a, b = torch.randn(16, 64), torch.randn(64, 16)
    c = multiplied(a, b, 16)
    with pytest.raises(ptx_run.OrderDependence, match="late_copies=True"):
        rerun(launches[0], replaced(launches[0].ptx, "cp.async.wait", "//"), a, b, c, 64)


@triton.jit
def lookup(Table, Index, Y):
    index = tl.load(Index + tl.arange(0, 4))
    tl.device_assert(index < 8, "index out of range")
    tl.store(Y + tl.arange(0, 4), tl.load(Table + index))


def test_device_assertion():
    table, y = torch.arange(8.0), torch.empty(4)
    lookup[(1,)](table, torch.tensor([7, 0, 3, 3]), y, debug=True)
    assert y.tolist() == [7, 0, 3, 3]
    with pytest.raises(IndexError, match=r"^index out of range"):
        lookup[(1,)](table, torch.tensor([7, 0, 8, 3]), y, debug=True)


def run_by_hand(body, **options):
    ptx = f"""
        .visible .entry by_hand(.param .u64 out) {{
            .reg .pred %p; .reg .b32 %r<2>; .reg .b64 %out;
            ld.param.u64 %out, [out]; mov.u32 %r0, %tid.x; setp.lt.u32 %p, %r0, 40;
            {body}
            DONE: ret;
        }}"""
    return ptx_run.run(ptx, 1, 2, 0, [torch.zeros(1)], **options)


@pytest.mark.parametrize("meeting", ["bar.sync 0;", "shfl.sync.bfly.b32 %r1, %r0, 1, 31, -1;"])
def test_divergence(meeting):
    run_by_hand(meeting)
    with pytest.raises(ptx_run.Divergence):
        run_by_hand(f"@%p bra DONE; {meeting}")


def test_register_that_was_never_written():
    with pytest.raises(ptx_run.OrderDependence):
        run_by_hand("st.global.b32 [%out], %r1;")


def test_endless_loop():
    with pytest.raises(ptx_run.Hang):
        run_by_hand("AGAIN: bra AGAIN;", schedules=[Schedule(budget=10**5)])


@pytest.mark.parametrize(
    "text",
    [
        "sad.s32 %r1, %r0, %r0, %r0;",
        "add.sat.s32 %r1, %r0, %r0;",
        "bar.sync 1, 32;",
        "mov.u32 %r1, %clock;",
        "call.uni vprintf, (out);",
    ],
)
def test_what_is_not_modelled_raises_even_if_it_is_not_reached(text):
    with pytest.raises(ptx_run.Unsupported):
        run_by_hand(f"bra DONE; {text}")


# Counts.


def test_a_warp_pays_for_both_sides_of_a_branch():
    """Only the second warp diverges. Five instructions come before and after the body."""
    body = "@%p bra LOW; add.u32 %r1, %r0, 1; bra DONE; LOW: ld.global.u32 %r1, [%out];"
    total, longest = run_by_hand(body)
    assert total == 40 * (5 + 2) + 24 * (5 + 3)
    assert longest == ptx_run.Counts(5 + 4, 0, 1, 0, 0, 0, 0, 0, 0, 0)


@triton.jit
def row_sums(X, Y, trips):
    for trip in range(trips):
        tl.store(Y + trip, tl.sum(tl.load(X + trip * 128 + tl.arange(0, 128))))


def test_counts_of_one_trip(launches):
    """Five shuffles sum a warp, and two more sum the four warps' sums."""
    for trips in (5, 6):
        row_sums[(1,)](torch.randn(trips, 128), torch.empty(trips), trips)
    trip = launches[1].longest_warp - launches[0].longest_warp
    assert (trip.global_loads, trip.global_stores, trip.shuffles, trip.mma) == (1, 1, 7, 0)
    loop = launches[0].ptx.partition("Inner Loop Header")[2]
    assert (trip.barriers, trip.shared) == (loop.count("bar.sync"), loop.count(".shared"))
