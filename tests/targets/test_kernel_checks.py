"""A kernel that fails to compile, or does not fit, costs its loop one plan and nothing else.

The failures are planted in what the real compilers are given. CPU tensors stand in for a GPU's,
and the accepted kernels are executed as PTX.
"""

import contextlib
import os
import re
import shlex
import types

import pytest
import torch
import triton

import tritongrad
from support import kernel_audit, oracle, workloads
from support.targets import rand
from tritongrad import CaptureError, FallbackWarning, InternalError, TritongradError
from tritongrad.driver.compiled import CompiledFunction
from tritongrad.options import Options
from tritongrad.passes.lower.machine.gpu import GpuFacts
from tritongrad.runtime import compiler_process, launch, toolchain, verdicts
from tritongrad.targets import triton_checks
from tritongrad.tuning import Tuning

pytestmark = pytest.mark.usefixtures("checked_kernels", "no_verdicts")
slow = pytest.mark.slow


@pytest.fixture
def no_verdicts(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITONGRAD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(verdicts, "_known", {})


def two_loops(xs, calls):
    calls += 1  # an effect, which must happen once, and only after all compiling
    h, states = xs[0], []
    for x in xs:
        h = torch.sin(h) * x
        states.append(h)
    states = torch.stack(states).flip(0)
    for state in states:
        h = torch.exp(-h * h) + state
    return h


FIRST_LOOP = {"forward": "forward_scan_1", "backward": "backward_scan_0"}  # the kernels' names


def compiled(fn, target, fullgraph=True, **tuning):
    return CompiledFunction(fn, Options(target=target, fullgraph=fullgraph), Tuning(**tuning))


def with_first_line(job, *lines):
    """`job`, with more statements at the start of its kernel. `POINTER` is its first parameter."""
    head = re.search(rf"def {job.name}\((\w+).*\n", job.source)
    added = "".join(f"    {line}\n" for line in lines).replace("POINTER", head[1])
    return job._replace(source=job.source[: head.end()] + added + job.source[head.end() :])


COMPILE = compiler_process.compile
HOARD = (
    "_ = tl.load(POINTER + tl.arange(0, 16384))",
    "tl.store(POINTER + tl.arange(0, 16384), _ / tl.sum(_))",
)
# How a job is made to fail, what `explain` then says, and whether there is a warning.
FAILURES = {
    "error": (
        lambda job, *rest: COMPILE(
            with_first_line(job, "tl.static_assert(False, 'planted')"), *rest
        ),
        "Triton fails to compile it .*planted",
        True,
    ),
    "hang": (
        lambda job, environment, seconds: COMPILE(
            with_first_line(job, "for _ in tl.static_range(10**9): pass"), environment, 1
        ),
        "Triton does not compile it within 1 s",
        True,
    ),
    "crash": (
        lambda job, *rest: COMPILE(
            job._replace(source="import os; os.kill(os.getpid(), 9)"), *rest
        ),
        r"Triton crashes on it \(Killed\)",
        True,
    ),
    "shared memory": (
        lambda *args: COMPILE(*args)._replace(shared_bytes=232_449),
        "it needs 232,449 bytes of shared memory, and sm_90 has 232,448",
        False,
    ),
    "spills": (
        lambda job, *rest: COMPILE(with_first_line(job, *HOARD), *rest),
        r"each of its threads spills [\d,]+ bytes of registers",
        False,
    ),
}


@pytest.fixture
def plant(monkeypatch):
    """`plant(failure, name)` has the kernels whose names match fail. Returns the jobs' names."""

    def plant(fail, pattern, before_each=lambda: None):
        names = []

        def compile(job, *rest):
            before_each()
            names.append(job.name)
            return (fail if re.fullmatch(pattern, job.name) else COMPILE)(job, *rest)

        monkeypatch.setattr(compiler_process, "compile", compile)
        return names

    return plant


def warns_if(is_expected, reason):
    """Any other FallbackWarning is an error in this suite."""
    return pytest.warns(FallbackWarning, match=reason) if is_expected else contextlib.nullcontext()


def check_one_loop_fell_back(fn, xs, calls, direction, reason, warns):
    expected_calls, ones = calls.clone(), torch.ones_like(xs[0])
    with warns_if(warns, reason):
        y = fn(xs, calls)
    (gradient,) = torch.autograd.grad(y, xs, ones)
    expected = two_loops(xs, expected_calls)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, xs, ones)[0])
    assert calls == expected_calls == 1

    with warns_if(warns, reason):
        report = tritongrad.explain(fn, xs, calls)
    (rejected,) = report.rejected
    assert (rejected.kind, rejected.direction) == ("scan", direction)
    assert rejected.plan.startswith("resident") and re.fullmatch(f"{reason}.*", rejected.reason)
    stepped = [x for x in report.schedules if x.schedule == "stepped"]
    assert len(report.schedules) == 4
    assert stepped == [("scan", rejected.location, "stepped", rejected.reason, direction)]
    assert re.search(
        rf"rejected {direction} resident.*, as {reason}", " ".join(str(report).split())
    )
    assert "rejected" in report._repr_html_()


@pytest.mark.parametrize(
    ("failure", "direction"),
    [pytest.param(x, y, marks=slow) for x in FAILURES for y in ("forward", "backward")],
)
def test_a_loop_whose_kernel_fails_takes_its_next_plan(failure, direction, plant):
    fail, reason, warns = FAILURES[failure]
    xs, calls = rand(3, 5, dtype=torch.float32), torch.zeros(())
    with kernel_audit.executing() as launches:

        def nothing_has_happened():
            assert calls == 0 and not launches

        plant(fail, FIRST_LOOP[direction], nothing_has_happened)
        fn = compiled(two_loops, "triton:sm_90")
        check_one_loop_fell_back(fn, xs, calls, direction, reason, warns)
    assert launches and FIRST_LOOP[direction] not in {x.name for x in launches}


def rnn(xs, w):
    h = torch.zeros_like(xs[0])
    for x in xs:
        h = torch.tanh(x + h @ w)
    return h


def transposing(xs):
    h = xs[0]
    for x in xs:
        h = torch.tanh(h + h.mT + x)
    return h


@slow
@pytest.mark.parametrize(
    ("fn", "shapes", "dtype", "gpu", "limit"),
    [
        (rnn, [(2, 96, 128), (128, 128)], torch.float16, "sm_75", 65_536),
        (rnn, [(2, 96, 128), (128, 128)], torch.bfloat16, "sm_75", 65_536),
        (transposing, [(5, 128, 128)], torch.float64, "sm_86", 101_376),
    ],
    ids=["float16 on a T4", "bfloat16 on a T4", "transposed float64 on sm_86"],
)
def test_what_the_model_underestimates_gets_a_plan_that_fits(fn, shapes, dtype, gpu, limit):
    args = [(torch.randn(shape) / 20).to(dtype).requires_grad_() for shape in shapes]
    plan = workloads.plan_of(compiled(fn, f"triton:{gpu}"), args)
    assert {x.direction for x in plan.report.rejected if "shared memory" in x.reason}
    assert 0 < max(binary.shared_bytes for binary in plan.compile(gpu)) <= limit
    with kernel_audit.executing("sm_80"):  # the oldest that the executor knows
        oracle.agree(lambda fn: compiled(fn, f"triton:{gpu}"), fn, args)


def answer(monkeypatch, reject):
    """Judge kernels with no compiler: `reject(job)` gives a verdict, or None for a good one."""
    jobs = []

    def verdict(kernel, job, tuning):
        jobs.append(job)
        return reject(job) or verdicts.Verdict()

    monkeypatch.setattr(triton_checks, "_verdict", verdict)
    return jobs


def test_only_a_gpu_that_is_named_or_there_is_compiled_for(monkeypatch):
    jobs = answer(monkeypatch, lambda job: None)
    tritongrad.explain(compiled(torch.sin, "triton"), torch.ones(3))
    assert not jobs
    tritongrad.explain(compiled(torch.sin, "triton:gfx942"), torch.ones(3))
    assert [(job.gpu, job.warp_size) for job in jobs] == [("gfx942", 64)]
    monkeypatch.setenv("TRITONGRAD_CHECK_KERNELS", "0")
    tritongrad.explain(compiled(torch.sin, "triton:gfx942"), torch.ones(3))
    assert len(jobs) == 1


def test_the_kernel_that_is_checked_is_the_one_that_runs(monkeypatch):
    jobs = answer(monkeypatch, lambda job: None)
    fn, xs = lambda xs, w: rnn(xs.cos(), w), torch.ones(3, 5, 4).transpose(0, 1)
    report = tritongrad.explain(compiled(fn, "triton:sm_90"), xs, torch.ones(4, 4))
    assert {job.name: job.source for job in jobs} == report.kernels
    assert len(jobs) == 1 and "cos" in jobs[0].source and "* 20" in jobs[0].source


def normalized(x):
    return x / x.sum(1, keepdim=True)


def test_a_straight_line_kernel_falls_back_to_small_tiles(monkeypatch, audit):
    too_large = verdicts.Verdict(shared_bytes=10**6)
    answer(monkeypatch, lambda job: "tl.arange(0, 2048)" in job.source and too_large)
    fn, x = compiled(normalized, "triton:sm_90"), torch.rand(2, 2000)
    torch.testing.assert_close(fn(x), normalized(x))
    report = tritongrad.explain(fn, x)
    assert [(x.kind, x.plan) for x in report.rejected] == [
        ("fused", "normalized_reduce_0 with its usual tiles")
    ]
    assert "1,000,000 bytes" in str(report)


def test_a_straight_line_kernel_that_only_spills_is_kept_in_the_end(monkeypatch):
    answer(monkeypatch, lambda job: verdicts.Verdict(spilled_bytes=10**6))
    report = tritongrad.explain(compiled(normalized, "triton:sm_90"), torch.rand(2, 2000))
    assert len(report.rejected) == len(report.launches) == 1


def test_a_kernel_with_no_plan_left_is_an_error_that_names_its_line(monkeypatch):
    answer(monkeypatch, lambda job: verdicts.Verdict(shared_bytes=10**6))
    x, message = torch.rand(2, 5), r"(?s)_reduce_0 cannot be used, as it needs.*x / x\.sum"
    with pytest.raises(CaptureError, match=message):
        compiled(normalized, "triton:sm_90")(x)
    with pytest.warns(FallbackWarning, match=message):
        assert torch.equal(compiled(normalized, "triton:sm_90", False)(x), normalized(x))


@pytest.fixture
def sine():
    """A kernel, and its text."""
    plan = workloads.plan_of(compiled(torch.sin, "triton"), [torch.ones(30)])
    return plan.kernels[0], plan.report.launches[0].source


@slow
def test_a_verdict_outlives_its_process_unless_it_was_bad_luck(plant, sine, monkeypatch):
    def check_twice(failure, seconds):
        names = plant(FAILURES[failure][0], ".*")
        for _ in range(2):
            monkeypatch.setattr(verdicts, "_known", {})
            with pytest.warns(FallbackWarning):
                triton_checks.check(*sine, GpuFacts.named("sm_90"), Tuning(compile_seconds=seconds))
        return len(names)

    assert check_twice("error", 100) == check_twice("hang", 101) == 1
    assert check_twice("crash", 102) == 2  # SIGKILL, as from a machine that is out of memory


@slow
def test_a_kernel_that_is_printed_wrongly_is_our_bug(plant):
    plant(lambda job, *rest: COMPILE(with_first_line(job, "_ = undefined + 1"), *rest), ".*")
    with pytest.raises(InternalError, match="undefined"):
        compiled(two_loops, "triton:sm_90")(rand(3, 5), torch.zeros(()))


def test_an_exception_in_the_check_is_our_bug(monkeypatch):
    monkeypatch.setattr(triton_checks, "_key", None)
    with pytest.raises(InternalError, match="not callable"):
        compiled(two_loops, "triton:sm_90")(rand(3, 5), torch.zeros(()))


def test_kernels_go_unchecked_with_a_warning_if_no_process_can_start(monkeypatch):
    compiler_process.stop()
    monkeypatch.setattr(compiler_process, "_COMMAND", ["/bin/sh", "-c", "echo forbidden; exit 1"])
    with pytest.warns(FallbackWarning, match=r"not checked.*\(forbidden\)"):
        assert tritongrad.explain(compiled(torch.sin, "triton:sm_90"), torch.ones(3)).launches


@pytest.fixture
def own_process(monkeypatch, tmp_path):
    """For a test that damages the compiler's process. Triton's cache is empty."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    compiler_process.stop()
    yield
    compiler_process.stop()


@slow
def test_a_fault_of_the_machine_is_not_held_against_a_kernel(
    plant, sine, own_process, monkeypatch, tmp_path
):
    def check():  # newer GPUs have another ptxas on some versions of Triton
        return triton_checks.check(*sine, GpuFacts.named("sm_80"), Tuning())

    hide = "import triton; type(triton.knobs.nvidia).__dict__['ptxas'].default_path = '/absent'\n"
    plant(lambda job, *rest: COMPILE(job._replace(source=hide + job.source), *rest), ".*")
    with pytest.warns(FallbackWarning, match="not checked.*Cannot find ptxas"):
        assert check() is None
    compiler_process.stop()

    plant(COMPILE, ".*")
    with monkeypatch.context() as patch, pytest.warns(FallbackWarning, match="not checked.*Not a"):
        patch.setenv("TRITON_CACHE_DIR", f"{__file__}/cache")
        assert check() is None

    killed, real = tmp_path / "ptxas", triton.knobs.nvidia.ptxas.path
    killed.write_text(f'#!/bin/sh\n[ "$1" = --version ] && exec {real} "$@"\nkill -9 $$\n')
    killed.chmod(0o700)
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(killed))
    with pytest.warns(FallbackWarning, match=r"ptxas crashes on it \(Killed\)"):
        assert check()
    assert not [*tmp_path.glob("cache/*.note")]


@slow
@pytest.mark.parametrize(
    ("gpu", "backend"), [("sm_80", ("cuda", 80)), ("gfx942", ("hip", "gfx942"))]
)
def test_loading_a_kernel_finds_the_binary_that_the_check_made(gpu, backend, monkeypatch, tmp_path):
    """With a driver that only names its GPU, Triton does all that it would up to the launch."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    plan = workloads.plan_of(compiled(transposing, f"triton:{gpu}"), [torch.ones(3, 4, 4)])
    (kernel,), hits = plan.kernels, []
    target = triton.backends.compiler.GPUTarget(*backend, GpuFacts.named(gpu).warp_size)
    driver = types.SimpleNamespace(
        get_current_device=lambda: gpu,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.compiler.CompiledKernel, "_init_handles", lambda self: None)
    monkeypatch.setattr(
        triton.knobs.compilation, "listener", lambda **x: hits.append(x["cache_hit"])
    )
    monkeypatch.setattr(torch.version, "hip", "7.0" if gpu == "gfx942" else None)
    launch.Launcher(kernel, plan.report.launches[0].source, torch.device("cuda", 0)).compile()
    assert hits == [True]


def test_unaligned_tensors_are_copied_if_their_own_kernel_is_rejected(sine):
    asked = []

    def vet(kernel, text, args):
        asked.append([x.data_ptr() % 16 for x in args])
        return "planted" if any(asked[-1]) else None

    launcher = launch.Launcher(*sine, torch.device("cpu"), vet)
    with kernel_audit.executing() as launches:
        for _ in range(2):
            x, y = torch.rand(32), torch.zeros(32)
            launcher.dispatch(1, [x[1:31], y[1:31]])
            torch.testing.assert_close(y, torch.nn.functional.pad(x[1:31].sin(), (1, 1)))
    assert asked == [[4, 4], [0, 0]] and len(launches) == 2


def c_compiler(tmp_path, monkeypatch, pattern, failure):
    """Name in $CC a compiler that runs `failure` if the source matches, else the real one."""
    script = tmp_path / "cc"
    script.write_text(
        f"""#!/bin/sh
source=$(cat)
if printf %s "$source" | grep -q {shlex.quote(pattern)}; then {failure}; fi
printf '%s\\n' "$source" | {toolchain.find().name} "$@"
"""
    )
    script.chmod(0o700)
    monkeypatch.setenv("CC", os.fspath(script))


C_FAILURES = {
    "crash": ("echo 'cc1: internal compiler error: planted' >&2; exit 4", ".* crashes on it"),
    "hang": ("exec sleep 600", ".* does not compile it within 4 s"),
}


@pytest.mark.parametrize(
    ("failure", "direction"),
    [
        ("crash", "backward"),
        pytest.param("crash", "forward", marks=slow),
        pytest.param("hang", "backward", marks=slow),
    ],
)
def test_a_loop_that_the_c_compiler_fails_on_takes_its_next_plan(
    failure, direction, tmp_path, monkeypatch
):
    command, reason = C_FAILURES[failure]
    c_compiler(tmp_path, monkeypatch, FIRST_LOOP[direction], command)
    fn = compiled(two_loops, "cpu", **({"compile_seconds": 4} if failure == "hang" else {}))
    check_one_loop_fell_back(fn, rand(3, 5), torch.zeros(()), direction, reason, True)


def test_ctrl_c_in_the_c_compiler_is_not_held_against_a_kernel(
    tmp_path, monkeypatch, interruptible
):
    """Backward is built in another thread, where Python itself raises no KeyboardInterrupt."""
    c_compiler(tmp_path, monkeypatch, "backward_", "kill -INT $$")
    with pytest.raises(KeyboardInterrupt):
        compiled(torch.sin, "cpu")(rand(3))
    assert not verdicts._known


def test_an_error_in_our_c_is_not_hidden_by_another_plan(tmp_path, monkeypatch):
    c_compiler(tmp_path, monkeypatch, "_scan_", "echo 'error: expected ;' >&2; exit 1")
    with pytest.raises(TritongradError, match=r"(?s)could not build the kernels.*expected ;"):
        compiled(transposing, "cpu", fullgraph=False)(torch.ones(3, 4, 4))
