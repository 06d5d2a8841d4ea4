"""The compiled kernels as executed PTX: on both architectures, in each precision, at full width."""

import functools

import pytest
import torch

import ptx_run
import tritongrad
from harness.gpu_judge import Judge, converted, observe
from support import demo, kernel_audit, oracle, workloads
from support.samples import kernel_cases
from support.samples.variants import VARIANTS
from support.targets import NEEDS_GPU, NOT_BY_THREAD, TRITON, allowing_tf32
from tritongrad.driver.compiled import CompiledFunction
from tritongrad.ir.ops import Trait, names_with
from tritongrad.options import Options
from tritongrad.tuning import Tuning

ARCHITECTURES = "sm_90", "sm_80"
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def compiler(arch):
    return functools.partial(tritongrad.compile, target=f"triton:{arch}", fullgraph=True)


@pytest.mark.parametrize("arch", ["sm_90", slow("sm_80")])
@pytest.mark.parametrize(
    "name", [x for x in kernel_cases.CASES if x not in kernel_cases.NEED_A_GPU]
)
def test_case(name, arch):
    with kernel_audit.watch(arch) as audit:
        kernel_cases.CASES[name](compiler(arch))
    assert audit.launches


@NEEDS_GPU
@pytest.mark.parametrize("name", kernel_cases.CASES)
def test_case_on_cuda(name):
    with torch.device("cuda"):
        kernel_cases.CASES[name](TRITON.compile)


# The widths are those of the "gpu" size. Loops are short, and 19 rows fill no tile.
WIDE = {
    **dict.fromkeys(("lstm", "norm_gru", "gru", "joined_gru", "padded_rnn"), (3, 19, 64)),
    **dict.fromkeys(("min_gru", "viterbi"), (5, 19, 64)),
    "spiking": (5, 19, 2048),
    "selective_scan": (5, 2, 1024, 16),
    "crf": (5, 19, 32),
    "token_rnn": (5, 19, 64, 500),
    "adaptive_ode": (2048, 0.05),
    "sinkhorn": (128, 0.2),
    "wave": (4, 64),
    "gated_norm": (19, 4096),
    "headed_lstm": (3, 16, 3, 32),
    "agents": (3, 3, 20, 32),
    "rwkv": (5, 3, 1024),
    "delta_rule": (4, 2, 2, 64),
    "kalman": (4, 150, 4),
    "hmm": (5, 19, 48),
    "alignment": (5, 19, 101),
    "lorenz": (3, 1000),
    "neural_ode": (3, 19, 16, 64),
    "n_body": (3, 3, 32),
    "biquad": (9, 200),
    "advantages": (5, 1000),
    "heat": (3, 100),
    "burgers": (4, 19, 256),
    "equilibrium": (64, 64),
    "conjugate_gradient": (128,),
    "kepler": (40_000,),
}
DTYPES = {"float32": torch.float32, "tf32": torch.float32}
DTYPES |= {"bfloat16": torch.bfloat16, "float64": torch.float64}
# The benchmark programs are run in every way, and each variant in the first and one other.
WAYS = [(precision, arch) for arch in ARCHITECTURES for precision in DTYPES]
WITH_DOTS = "lstm", "norm_gru", "token_rnn"
NEVER_END_IN_BFLOAT16 = (*workloads.WHILES, "equilibrium", "conjugate_gradient", "kepler")
QUICK = ("lstm", "bfloat16", "sm_80"), ("token_rnn", "tf32", "sm_90"), ("crf", "float64", "sm_90")


def wide_runs():
    runs = [(name, *way) for name in workloads.NAMES for way in WAYS]
    runs = [x for x in runs if x[1] != "tf32" or x[0] in WITH_DOTS]
    runs += [(name, "float32", "sm_90") for name in VARIANTS]
    runs += [(name, *WAYS[1 + i % (len(WAYS) - 1)]) for i, name in enumerate(VARIANTS)]
    runs = [x for x in runs if x[1] != "bfloat16" or x[0] not in NEVER_END_IN_BFLOAT16]
    return [x if x in QUICK else slow(*x) for x in runs]


@pytest.mark.parametrize(("name", "precision", "arch"), wide_runs())
def test_a_workload_at_full_width(name, precision, arch):
    fn, args = workloads.make(name, WIDE[name])
    args = [converted(x, DTYPES[precision]) for x in args]
    # So few rows are laid out by thread. Half of the runs take the tiles that many rows would get.
    is_by_thread = arch == "sm_90"
    tuning = Tuning() if is_by_thread else NOT_BY_THREAD
    options = Options(target=f"triton:{arch}", fullgraph=True)
    compile = functools.partial(CompiledFunction, options=options, tuning=tuning)
    with allowing_tf32(precision == "tf32"), kernel_audit.executing(arch) as launches:
        if precision == "bfloat16":  # eager's own gradients can be a tenth off in it
            found = observe(compile(fn), args).values()
            assert Judge(fn, args, torch.bfloat16).verdict([*found])["status"] == "ok"
        else:  # TF32 has the digits of float16
            tolerance = oracle.TOLERANCE[torch.float16] if precision == "tf32" else None
            oracle.agree(compile, fn, args, tol=tolerance)
    assert max(x.warps for x in launches) > 1
    if name in WITH_DOTS:
        has_tensor_cores = precision != "float32" and not is_by_thread
        assert any(x.longest_warp.mma for x in launches) == has_tensor_cores


@pytest.mark.slow
def test_the_demo_trains_as_executed_ptx():
    with kernel_audit.executing() as launches:
        demo.losses_match_eager("cpu", steps=4, length=12, batch=8)
    assert sum("scan" in x.name for x in launches) == 2 * 4


@pytest.mark.slow
def test_the_demo_trains_at_its_own_size_as_executed_ptx():
    with kernel_audit.executing(schedules=ptx_run.SCHEDULES[:1]) as launches:
        demo.losses_match_eager("cpu", steps=3)
    assert sum("scan" in x.name for x in launches) == 2 * 3


@NEEDS_GPU
def test_the_demo_trains_on_cuda():
    demo.losses_match_eager("cuda", steps=20)


def test_every_float_function_keeps_subnormal_inputs(audit):
    def fn(x):
        return [getattr(torch, name)(x) for name in sorted(names_with(Trait.FLOAT_FUNCTION))]

    x = torch.tensor([1e-40, 6e-39, -1e-40, -6e-39])
    torch.testing.assert_close(TRITON.compile(fn)(x), fn(x), rtol=2e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_a_float_wraps_as_it_becomes_a_narrow_integer(dtype, audit):
    x = torch.tensor([-300, -129, -1, -0.5, 128, 256, 300, 40000], dtype=dtype)
    TRITON.agree(lambda x: [x.to(y) for y in (torch.uint8, torch.int8, torch.int16)], (x,))
