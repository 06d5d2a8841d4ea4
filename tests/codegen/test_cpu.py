"""The CPU target's own promises. Every test that takes `target` runs on it too."""

import math
import os
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import tritongrad
from support.samples import programs
from support.samples.programs import arguments
from support.targets import Target, rand
from tritongrad import cond, scan, while_loop
from tritongrad.ir.ops import Trait, names_with
from tritongrad.runtime import buffers, toolchain
from tritongrad.targets import c

CPU = Target("cpu")
COMPILER = os.environ.get("CC") or "gcc"
IS_X86 = "__x86_64__" in toolchain.find().macros
# The flags that make an x86 machine stand in for one with narrower vectors.
WIDTHS = ["", *["-mno-avx512f", "-mno-avx"] * IS_X86]
EXACT = ("sqrt", "floor", "ceil", "trunc", "round")


@pytest.fixture(params=WIDTHS)
def width(request, monkeypatch):
    monkeypatch.setenv("CC", f"{COMPILER} {request.param}")


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def hard_numbers(dtype):
    """Every magnitude, the ranges where functions vary, and the edges of both."""
    info = torch.finfo(dtype)
    powers = torch.linspace(math.log2(info.tiny * info.eps), math.log2(info.max), 4000).double()
    edges = [0, 1, 0.5, 1.5, 2.5, math.inf, math.nan, info.max, info.tiny, 1 - info.eps / 2]
    edges += [math.log(info.max) + step for step in (-1e-3, 1e-3, 0.69, 0.7)]
    parts = [
        powers.exp2(),
        torch.tensor(edges, dtype=torch.float64),
        torch.arange(99) * math.pi / 2,
    ]
    parts += [torch.rand(2000, dtype=torch.float64) * end for end in (1, 4, 30, 110, 750)]
    x = torch.cat([*parts, 1 + powers.exp2()[powers.abs() < 60]]).to(dtype)
    return torch.cat([x, -x])


def assert_within(ulps, actual, expected, what):
    """`expected` is in float64. If `actual` is too, the error of both is counted."""
    rounded = expected.to(actual.dtype)
    special = ~rounded.isfinite()
    torch.testing.assert_close(actual[special], rounded[special], equal_nan=True, msg=what)
    assert torch.equal(actual[expected == 0].signbit(), expected[expected == 0].signbit()), what
    spacing = np.spacing(
        np.minimum(rounded[~special].abs().numpy(), torch.finfo(actual.dtype).max / 2)
    )
    error = (actual.double() - expected)[~special].abs() / torch.from_numpy(spacing)
    assert error.max() <= ulps, (
        f"{what}: {error.max():.1f} ulp at {expected[~special][error.argmax()]}"
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions_are_within_a_few_ulp(width, dtype):
    def functions(x, y):
        unary = {name: getattr(torch, name)(x) for name in sorted(names_with(Trait.FLOAT_FUNCTION))}
        return unary | {"pow": x.pow(y), "atan2": x.atan2(y), "fmod": x.fmod(y)}

    x = hard_numbers(dtype)
    y = torch.where(torch.rand(len(x)) < 0.5, x[torch.randperm(len(x))], 3 * torch.randn_like(x))
    expected = functions(x.double(), y.double())
    # In float64 torch is less exact than NumPy on these.
    with np.errstate(all="ignore"):
        for name in ("sinh", "cosh", "log1p", "sqrt"):
            expected[name] = torch.from_numpy(getattr(np, name)(x.double().numpy()))
        expected["fmod"] = torch.from_numpy(np.fmod(x.double().numpy(), y.double().numpy()))
    expected["sigmoid"] = torch.where(torch.exp(-x).isinf(), 0, expected["sigmoid"])
    for name, actual in CPU.compile(functions)(x, y).items():
        assert_within(0.5 if name in EXACT else 5, actual, expected[name], name)


def test_a_function_gives_the_same_bits_at_every_width():
    """Backward may recompute, in another tiling, a value that forward compared."""
    fn = CPU.compile(lambda x: [f(x) for f in (torch.exp, torch.tanh, torch.log, torch.sin)])
    x = torch.rand(64) * 9
    for part in (x[:1], x[:4], x[:8]):
        assert all(torch.equal(a, b[: len(part)]) for a, b in zip(fn(part), fn(x), strict=True))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("flushes_subnormals", [False, True])
def test_half_types_convert_exactly(dtype, flushes_subnormals):
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    ties = (halves.float()[1:] / 2 + halves.float()[:-1] / 2)[:, None]
    singles = torch.cat([ties.nextafter(torch.tensor([[-math.inf, math.inf]])), ties], 1)
    singles = torch.cat([singles.flatten(), hard_numbers(torch.float32)])

    def fn(halves, singles):
        return halves.float(), singles.to(dtype)

    expected = fn(halves, singles)
    torch.set_flush_denormal(flushes_subnormals)
    try:
        actual = CPU.compile(fn)(halves, singles)
    finally:
        torch.set_flush_denormal(False)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("program", programs.ALL)
@pytest.mark.slow
def test_ragged_sizes_on_two_threads(two_threads, program):
    CPU.agree(program, arguments(program, 5, 37, 21, torch.float32))


@pytest.mark.slow
@pytest.mark.parametrize("program", [programs.norm_gru, programs.crf, programs.wave])
def test_each_vector_width(width, program):
    CPU.agree(program, arguments(program, 4, 11, 19, torch.float32))


@pytest.mark.slow
@pytest.mark.skipif(not IS_X86, reason="builds for x86")
def test_kernels_for_avx512_build_anywhere_and_their_tiles_are_right(monkeypatch):
    """What runs is built for this CPU, which may have to split each vector."""
    here = toolchain.find()
    monkeypatch.setenv("CC", f"{COMPILER} -march=skylake-avx512")
    wide, build = toolchain.find(), toolchain.Toolchain.build
    cpu = c.this_cpu(wide)
    assert (cpu.vector_width, cpu.vector_registers) == (16, 32)
    monkeypatch.setattr(c, "this_cpu", lambda _: cpu)
    monkeypatch.setattr(toolchain, "find", lambda: here)
    monkeypatch.setattr(
        toolchain.Toolchain, "build", lambda _, *a: build(wide, *a) and build(here, *a)
    )
    CPU.agree(programs.lstm, arguments(programs.lstm, 3, 7, 19, torch.float32))


@pytest.mark.parametrize("shape", [(5, 64), (45, 70), (130, 128)], ids=str)
def test_a_stencils_edges_and_its_inner_rows(two_threads, shape):
    def fn(u):
        padded = torch.nn.functional.pad(u, (2, 1, 1, 3))
        return u.roll((1, -1), (0, 1)) * padded[4:, 3:] + u.roll(-2, 0) * padded[:-4, :-3]

    CPU.agree(fn, [rand(*shape, dtype=torch.float32)])


def test_the_threads_follow_torch_and_do_not_change_the_result(two_threads):
    fn, x = CPU.compile(lambda x: x.softmax(1).sum(0)), torch.randn(999, 333)
    on_two = fn(x)
    torch.set_num_threads(1)
    assert torch.equal(fn(x), on_two)


@pytest.mark.parametrize("steps", [0, 1, 2, 7])
def test_a_host_loop_is_one_native_call(two_threads, steps):
    def fn(u, forces):
        def step(state, force):
            u, v, w = state
            return (u.roll(1, 0) * v.mean() + force, w.T, u), u.sum(1)

        return scan(step, (u, u.sin(), u), forces)

    args = rand(300, 300), rand(steps, 300)
    CPU.agree(fn, args)
    report = tritongrad.explain(CPU.compile(fn), *args)
    assert report.target == "cpu" and "for " not in "".join(report.host.values())
    assert steps < 2 or [s.schedule for s in report.schedules] == ["stepped"] * 2


@pytest.mark.parametrize("count", [0, 3, 40])
def test_a_host_while_and_its_branch_stay_in_c(two_threads, count):
    def fn(u, count):
        def body(n, u):
            return n + 1, cond(u.sum() > 0, lambda: u.roll(1, 0).sin() - 0.1, lambda: u.T + 0.1)

        return while_loop(lambda n, u: n < count, body, (0, u))[1]

    args = rand(300, 300), torch.tensor(count)
    CPU.agree(fn, args)
    assert "if " not in tritongrad.explain(CPU.compile(fn), *args).host["forward"]


def test_cpu_tensors_get_c_by_default():
    report = tritongrad.explain(programs.lstm, *arguments(programs.lstm, 3, 4, 16, torch.float32))
    assert report.target == "cpu" and not report.library_calls
    assert "tanh_f32x" in report.kernels["forward_scan_0"]


@pytest.mark.parametrize(
    "shape", [(1, 7, 9), (70, 300, 1), (33, 130, 67), (3, 40, 5, 64), (64, 256, 192)]
)
def test_small_matmuls(two_threads, shape):
    *batch, m, k, n = shape
    a, b, c = (rand(*batch, *x, dtype=torch.float32) for x in ((m, k), (k, n), (n, k)))
    CPU.agree(lambda a, b, c: (a @ b, a @ c.mT), (a, b, c))


def test_tiles_suit_symbolic_sizes(two_threads):
    """Sixteen rows still get both threads, and a coupled state stays in one kernel."""
    for program in (programs.lstm, programs.crf):
        args = arguments(program, 5, 16, 19, torch.float32)
        report = tritongrad.explain(CPU.compile(program, dynamic=True), *args)
        assert [s.schedule for s in report.schedules] == ["resident"] * 2
        assert all(x.grid[0] >= 2 for x in report.launches if "scan" in x.name)


def test_a_matmul_of_one_row_is_done_for_all_iterations_at_once():
    args = arguments(programs.lstm, 9, 1, 32, torch.float32)
    CPU.agree(programs.lstm, args)
    assert "matmul" in CPU.explain(programs.lstm, *args).launches[0].name


def test_a_tile_that_is_read_across():
    x, y = (rand(3, *shape, dtype=torch.float32) for shape in ((50, 70), (70, 50)))
    CPU.agree(lambda x, y: (x.mT * y).tanh(), (x, y))


def test_positions_compare_with_any_integer():
    ends = torch.tensor([-(2**63), -(2**32), -1, 0, 17, 2**32 + 3, 2**63 - 1])[:, None]
    CPU.agree(lambda n: (torch.arange(40) < n, 3 * torch.arange(40) == n), [ends])


@pytest.mark.parametrize("bad", [50, -1, 2**40, -(2**63)])
def test_an_index_out_of_range_raises(two_threads, bad):
    tokens, table, wh = arguments(programs.token_rnn, 30, 64, 16)
    compiled, spoiled = CPU.compile(programs.token_rnn), tokens.clone()
    spoiled[-1, -1] = bad  # it falls to the second thread
    with pytest.raises(IndexError, match=r"size 50 at .*programs\.py"):
        compiled(spoiled, table, wh)
    torch.testing.assert_close(compiled(tokens, table, wh), programs.token_rnn(tokens, table, wh))


@pytest.mark.parametrize("step", [torch.sin, lambda x: x.roll(1).sin()], ids=["whole", "stepped"])
def test_ctrl_c_stops_an_endless_loop(two_threads, interruptible, step):
    """The timer's thread can only run because the kernel has released the GIL."""

    def fn(x, end):
        return while_loop(lambda n, x: n != end, lambda n, x: (n + 1, step(x)), (0, x))[1]

    compiled, x = CPU.compile(fn), torch.rand(100_000)
    compiled(x, torch.tensor(1))
    threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        compiled(x, torch.tensor(-1))
    torch.testing.assert_close(compiled(x, torch.tensor(2)), step(step(x)))


def test_without_a_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    x = rand(3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for fn in (torch.sin, torch.cos):
            CPU.agree(fn, [x])
    (warning,) = caught
    assert warning.category is tritongrad.FallbackWarning
    assert "apt install gcc" in str(warning.message)
    assert tritongrad.explain(CPU.compile(torch.sin), x).target == "reference"


def test_a_compiler_that_fails_is_quoted(monkeypatch):
    monkeypatch.setenv("CC", f"{COMPILER} -lno_such_library")
    with pytest.raises(tritongrad.TritongradError, match="no_such_library"):
        CPU.compile(torch.sin)(torch.ones(3))


def test_libraries_are_cached_by_source_and_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITONGRAD_CACHE_DIR", str(tmp_path))
    builds, build = [], toolchain.Toolchain.build
    monkeypatch.setattr(toolchain.Toolchain, "build", lambda *a: builds.append(a) or build(*a))

    def count_builds():
        assert CPU.compile(lambda x: x * 1.25)(torch.ones(4)).sum() == 5
        return len(builds)

    assert [count_builds(), count_builds()] == [1, 1]
    other = toolchain.find()._replace(macros=toolchain.find().macros + "\n#define __AVX9__ 1")
    monkeypatch.setattr(toolchain, "find", lambda: other)
    assert count_builds() == 2


@pytest.mark.parametrize(
    "keep",
    [lambda y: y[1:], lambda y: y.untyped_storage(), torch.Tensor.numpy, torch.Tensor.detach],
)
def test_a_large_buffer_is_reused_only_once_nothing_holds_it(keep):
    buffers.release()
    fn, x = CPU.compile(lambda x: x + 1), torch.zeros(100_000)
    address = fn(x).data_ptr()
    y = fn(x)
    assert y.data_ptr() == address
    kept = keep(y)
    del y
    assert fn(x).data_ptr() != address
    del kept


def test_a_reused_buffer_remembers_nothing_of_its_last_tensor():
    buffers.release()
    fn, x = CPU.compile(lambda x: x + 1), torch.zeros(200, 500)
    with torch.inference_mode():
        address = fn(x).data_ptr()
    y = fn(x).t_().add_(1).requires_grad_()
    assert y.data_ptr() == address and not y.is_inference()
    del y
    y = fn(x)
    assert (y.data_ptr(), y.shape, y.requires_grad, y._version) == (address, x.shape, False, 0)
    assert not y._is_view() and y.resize_(400, 500)[:200].eq(1).all()


def test_a_buffer_that_another_process_can_see_is_not_reused():
    fn, x = CPU.compile(lambda x: x + 1), torch.zeros(100_000)
    fn(x).share_memory_()
    assert not fn(x).is_shared()


@pytest.mark.slow
def test_kernels_run_clean_under_the_sanitizers():
    def output(*command, **options):
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    # AddressSanitizer must be loaded first, and needs the C++ library beside it.
    libraries = [output("gcc", f"-print-file-name={x}") for x in ("libasan.so", "libstdc++.so.6")]
    if not all(map(os.path.isabs, libraries)):
        pytest.skip("needs GCC's sanitizers")
    environment = os.environ | {
        "CC": "gcc -O1 -fsanitize=address,undefined -fno-sanitize-recover=all",
        "LD_PRELOAD": ":".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    sample = sys.executable, "-m", "support.sanitized"
    assert output(*sample, env=environment, cwd=Path(__file__).parents[1]) == "clean"
