"""What torch does differently on CUDA: captured from fake tensors, and run where there is a GPU."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

import tritongrad
from support.fake_cuda import fake_cuda, needs_cuda_build
from support.oracle import TOLERANCE, assert_same
from support.targets import Target, rand
from tritongrad import ir
from tritongrad.compat.torch import torch_autograd
from tritongrad.frontend.aten.extern_gradient import pullback
from tritongrad.frontend.aten.rules import RULES, wide_matmuls
from tritongrad.frontend.aten.rules.table import takes
from tritongrad.ir import host

aten = torch.ops.aten

REFERENCE = Target("reference")
HALF, BFLOAT, SINGLE = torch.float16, torch.bfloat16, torch.float32


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with torch.device("cuda"):
        yield Target("triton")


def result_dtypes(report):
    return [x.dtype for x in ir.parse(report.stages["capture"]).results]


# Externs whose results or gradients depend on the device

BAGS = {
    "sum": lambda i, table, _: F.embedding_bag(i, table, mode="sum"),
    "mean": lambda i, table, _: F.embedding_bag(i, table, mode="mean", padding_idx=1),
    "max": lambda i, table, _: F.embedding_bag(i, table, mode="max"),
    "weighted": lambda i, table, w: F.embedding_bag(i, table, mode="sum", per_sample_weights=w),
    "offsets": lambda i, table, _: F.embedding_bag(
        i.flatten(), table, torch.arange(0, 7, 3, device=i.device), include_last_offset=True
    ),
}


def aligned_samples(image, grid):
    return F.grid_sample(image, grid, align_corners=True)


@needs_cuda_build
@pytest.mark.parametrize("mode", BAGS)
def test_an_embedding_bag_has_a_gradient(mode):
    args = fake_cuda(3, 2, dtype=torch.int64), fake_cuda(10, 4), fake_cuda(3, 2)
    externs = REFERENCE.explain(BAGS[mode], *args).externs
    assert "aten._embedding_bag_backward.default" in externs
    assert any("per_sample" in name for name in externs) == (mode == "weighted")


@needs_cuda_build
def test_the_page_of_a_cuda_call_shows_it_for_the_cpu_too():
    report = REFERENCE.explain(BAGS["sum"], fake_cuda(3, 2, dtype=torch.int64), fake_cuda(10, 4), 0)
    assert "backward" in report._compilation.retarget("cpu").programs


@needs_cuda_build
def test_cudnns_grid_sampler_is_torchs_own():
    report = REFERENCE.explain(aligned_samples, fake_cuda(2, 3, 5, 5), fake_cuda(2, 4, 4, 2))
    assert report.externs == [
        "aten.grid_sampler_2d.default",
        "aten.grid_sampler_2d_backward.default",
    ]


@needs_cuda_build
def test_an_extern_that_was_captured_for_another_device_is_refused():
    report = REFERENCE.explain(BAGS["sum"], fake_cuda(3, 2, dtype=torch.int64), fake_cuda(10, 4), 0)
    (bag,) = (op for op in ir.parse(report.stages["capture"]).ops if op.name == "extern")
    with pytest.raises(tritongrad.CaptureError, match="cannot be traced") as refusal:
        pullback(bag, [0], torch.device("cpu"))
    assert "gives other results on cpu" in str(refusal.value.__cause__)


@needs_cuda_build
def test_a_gradient_with_no_fake_kernel_is_planned():
    args = fake_cuda(2, 4), fake_cuda(2, 4, dtype=torch.int64)
    assert len(REFERENCE.explain(F.multilabel_margin_loss, *args).externs) == 2


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: torch.fmax(x, y),  # which broadcasts and promotes
        lambda x, y: torch.fmax(x, x),
        lambda x, y: torch.linalg.eigh(x)[1],
    ],
)
def test_one_node_gives_the_engines_gradients(fn):
    leaves = rand(3, 3), rand(3, dtype=SINGLE)
    y = fn(*leaves)
    found = torch_autograd.gradients_of_one_node(y, leaves, seed := torch.randn_like(y))
    torch.testing.assert_close(found, list(torch.autograd.grad(y, leaves, seed, allow_unused=True)))


@pytest.mark.parametrize("mode", BAGS)
def test_an_embedding_bag_on_a_gpu(gpu, mode):
    indices = torch.tensor([[0, 2], [1, 1], [9, 4]])
    gpu.agree(BAGS[mode], (indices, rand(10, 4, dtype=SINGLE), rand(3, 2, dtype=SINGLE)))


def test_aligned_samples_on_a_gpu(gpu):
    gpu.agree(aligned_samples, (rand(2, 3, 5, 5, dtype=SINGLE), rand(2, 4, 4, 2, dtype=SINGLE)))


# Overloads with more arguments

WIDE = {
    "mm": lambda c, a, b, **options: torch.mm(a[0], b[0], **options),
    "bmm": lambda c, a, b, **options: torch.bmm(a, b, **options),
    "addmm": lambda c, a, b, **options: torch.addmm(c, a[0], b[0], beta=2, alpha=3, **options),
    "baddbmm": lambda c, a, b, **options: torch.baddbmm(c, a, b, **options),
}


def agree_in_float32(target, name, size):
    """Eager has no gradient for these overloads, so the oracle casts first."""
    args = [rand(*shape, dtype=BFLOAT) for shape in [(size,), (2, size, size), (2, size, size)]]
    fn = lambda *args: WIDE[name](*args, out_dtype=SINGLE)  # noqa: E731
    target.agree(fn, args, plain=lambda *args: WIDE[name](*(x.float() for x in args)))


@pytest.mark.parametrize("name", WIDE)
def test_a_matmul_with_an_output_dtype(name):
    agree_in_float32(REFERENCE, name, 5)


def test_autocast_leaves_an_output_dtype_alone():
    x = rand(8, 8, dtype=BFLOAT)
    with torch.autocast("cpu"):
        found = REFERENCE.compile(lambda x: torch.mm(x, x, out_dtype=SINGLE))(x)
    assert_same(found, x.float() @ x.float(), "the product")


@needs_cuda_build
@pytest.mark.parametrize("name", WIDE)
@pytest.mark.parametrize("size", [16, 512])
def test_only_a_large_matmul_with_an_output_dtype_is_left_to_torch(name, size):
    args = [fake_cuda(*shape, dtype=HALF) for shape in [(size,), (2, size, size), (2, size, size)]]
    report = REFERENCE.explain(lambda *args: WIDE[name](*args, out_dtype=SINGLE), *args)
    assert result_dtypes(report) == [SINGLE] and "transpose" in report.stages
    assert len(report.externs) == (size**3 > wide_matmuls._MOST_PRODUCTS)


@pytest.mark.parametrize("name", WIDE)
@pytest.mark.parametrize("size", [16, 512])
def test_a_matmul_with_an_output_dtype_on_a_gpu(gpu, name, size):
    agree_in_float32(gpu, name, size)


def test_an_overload_with_more_arguments_than_its_rule_is_left_to_torch(monkeypatch):
    monkeypatch.setitem(RULES, "aten.round", lambda out, x: x)  # it knows of no `decimals`
    fn = lambda x: x.round(decimals=1)  # noqa: E731
    assert REFERENCE.explain(fn, rand(4).detach()).externs == ["aten.round.decimals"]
    REFERENCE.agree(fn, (rand(4),))
    assert not takes(RULES["aten.addmm"], [None, None, None, SINGLE], {})
    assert takes(RULES["aten.add"], [None, None], {"alpha": 2})


# Recurrent layers under autocast

LAYERS = {
    "lstm": lambda: nn.LSTM(8, 8, num_layers=2),
    "projected": lambda: nn.LSTM(8, 8, proj_size=4),
    "gru": lambda: nn.GRU(8, 8, bidirectional=True),
    "rnn": lambda: nn.RNN(8, 8),
}


@contextlib.contextmanager
def without_vendor_libraries():
    """Switch oneDNN and cuDNN off. Importing torch's test utilities locks the public flags."""
    with contextlib.ExitStack() as stack:
        for library in ("mkldnn", "cudnn"):
            switch = getattr(torch._C, f"_set_{library}_enabled")
            stack.callback(switch, getattr(torch.backends, library).enabled)
            switch(False)
        yield


@contextlib.contextmanager
def cuda_autocast(dtype, with_cudnn):
    """`torch.autocast` switches itself off where there is no GPU."""
    with contextlib.ExitStack() as stack:
        if not with_cudnn:
            stack.enter_context(without_vendor_libraries())
        stack.callback(torch.set_autocast_dtype, "cuda", torch.get_autocast_dtype("cuda"))
        stack.callback(torch.set_autocast_enabled, "cuda", False)
        stack.callback(torch.clear_autocast_cache)
        torch.set_autocast_enabled("cuda", True)
        torch.set_autocast_dtype("cuda", dtype)
        yield


@needs_cuda_build
@pytest.mark.parametrize(
    ("name", "dtype", "with_cudnn"),
    [*((name, HALF, True) for name in LAYERS), ("gru", BFLOAT, False), ("lstm", BFLOAT, True)],
)
def test_a_recurrent_layer_under_autocast(name, dtype, with_cudnn):
    with FakeTensorMode(), torch.device("cuda"), without_vendor_libraries():
        layer = LAYERS[name]()
    with cuda_autocast(dtype, with_cudnn):
        (found,) = set(result_dtypes(REFERENCE.explain(layer, fake_cuda(5, 3, 8))))
    if not with_cudnn or dtype == HALF or torch.__version__ >= "2.16":
        assert found == dtype
    elif torch.__version__ < "2.15":  # cuDNN's layers ignored autocast's dtype
        assert found == HALF


@pytest.mark.parametrize("name", LAYERS)
def test_a_recurrent_layer_under_the_cpus_autocast(name):
    layer, xs = LAYERS[name](), torch.randn(5, 3, 8)
    with torch.autocast("cpu"), without_vendor_libraries():
        found, expected = (tree_leaves(f(xs)) for f in (REFERENCE.compile(layer), layer))
    for x, y in zip(found, expected, strict=True):
        assert_same(x, y, "a result", TOLERANCE[BFLOAT])


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype", [HALF, BFLOAT])
@pytest.mark.parametrize("with_cudnn", [True, False])
def test_a_recurrent_layer_under_autocast_on_a_gpu(gpu, name, dtype, with_cudnn):
    layer, xs = LAYERS[name](), torch.randn(5, 3, 8)
    with cuda_autocast(dtype, with_cudnn):
        found, expected = (tree_leaves(f(xs)) for f in (gpu.compile(layer), layer))
    for x, y in zip(found, expected, strict=True):
        assert_same(x, y, "a result")


# Long attention

LONG = 1001  # no multiple of any alignment


def holds_scores(report, batch):
    """Whether any buffer could hold a row of keys for each query of each entry of the batch."""
    steps = [s for x in report._compilation.programs.values() for s, _ in host.walk(x.lowered.body)]
    buffers = [s.buffer for s in steps if isinstance(s, host.Allocate)]
    buffers += [x for s in steps if isinstance(s, host.Call) for x in s.op.results]
    sizes = [x.type.numel for x in buffers]  # those of a split sum's parts are symbolic
    return max(size for size in sizes if isinstance(size, int)) >= batch * LONG**2


@needs_cuda_build
@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_long_attention_keeps_its_kernel(kernel, dropout):
    def fn(q, mask):
        op = getattr(aten, f"_scaled_dot_product_{kernel}_attention")
        if kernel == "flash":
            return op(q, q, q, dropout, True)[0]
        return op(q, q, q, mask.expand(3, 2, -1, -1), True, dropout)[0]

    mask = fake_cuda(LONG, LONG, dtype=HALF, requires_grad=kernel == "efficient" and not dropout)
    report = tritongrad.explain(fn, fake_cuda(3, 2, LONG, 16, dtype=HALF), mask)
    assert [name.rpartition(".")[2] for name in report.externs] == [kernel] * 2
    assert not holds_scores(report, 3)


@needs_cuda_build
@pytest.mark.parametrize("dtype", [HALF, SINGLE])
def test_a_long_transformer_layer_is_planned_as_on_a_gpu(dtype):
    with FakeTensorMode(), torch.device("cuda"):
        layer = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True, dtype=dtype)
    padding = None if dtype == HALF else fake_cuda(3, LONG, dtype=torch.bool)
    report = tritongrad.explain(layer, fake_cuda(3, LONG, 32, dtype=dtype), None, padding)
    assert len(report.externs) == 2 and not holds_scores(report, 3)


GPU_KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


def only(kernel, args, **options):
    """Attention by one kernel. The test is skipped if this GPU's cannot take the arguments."""

    def fn(*args):
        with sdpa_kernel(GPU_KERNELS.get(kernel, SDPBackend.MATH)):
            return F.scaled_dot_product_attention(*args, **options)

    if kernel in GPU_KERNELS:
        mask = args[3] if len(args) > 3 else None
        settings = options.get("dropout_p", 0.0), options.get("is_causal", False)
        call = torch.backends.cuda.SDPAParams(*args[:3], mask, *settings, "enable_gqa" in options)
        if not getattr(torch.backends.cuda, f"can_use_{kernel}_attention")(call):
            pytest.skip(f"the {kernel} kernel does not take this call on this GPU")
    return fn


@pytest.mark.parametrize("kernel", GPU_KERNELS)
@pytest.mark.parametrize("case", ["causal", "shared heads", "mask", "learned bias"])
def test_long_attention_on_a_gpu(gpu, kernel, case):
    heads = 2 if case == "shared heads" else 4
    args = [rand(2, n, LONG, 32, dtype=HALF) for n in (4, heads, heads)]
    if case == "mask":
        args.append(torch.rand(LONG, LONG) > 0.3)
    elif case == "learned bias":
        args.append(rand(1, 4, LONG, LONG, dtype=HALF))
    options = {"causal": {"is_causal": True}, "shared heads": {"enable_gqa": True}}.get(case, {})
    fn = only(kernel, args, **options)
    assert [name.rpartition(".")[2] for name in gpu.explain(fn, *args).externs] == [kernel] * 2
    gpu.agree(fn, args)
    gpu.agree(fn, args, plain=only("math", args, **options), order=2, tol=2e-2)


@pytest.mark.parametrize("kernel", GPU_KERNELS)
def test_every_derivative_of_long_attention_drops_the_same_weights_on_a_gpu(gpu, kernel):
    """The output is linear in the values. So it is their tangent, and gives their gradient's
    product with them, only if the same weights are dropped."""
    q, k, v = (rand(2, 2, 1024, 32, dtype=HALF) for _ in range(3))
    compiled = gpu.compile(only(kernel, (q, k, v), dropout_p=0.5))
    out = compiled(q, k, v)
    (gradient,) = torch.autograd.grad(out, v, out.detach())
    assert_same((gradient.float() * v).sum(), out.float().square().sum(), "backward", 1e-2)
    out, tangent = torch.func.jvp(lambda v: compiled(q, k, v), (v,), (v,))
    assert_same(tangent, out, "forward mode", 1e-2)


def test_long_attention_allocates_no_scores_on_a_gpu(gpu):
    length = 8192
    q, mask = rand(2, 4, length, 32, dtype=HALF), torch.rand(2, 1, 1, length) > 0.1
    compiled = gpu.compile(lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    compiled(q, mask).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 2 * 4 * length**2 // 2


# A build of torch with no CUDA


def test_fake_cuda_tensors_are_refused_if_torch_has_no_cuda(monkeypatch):
    """Where the build really has none, this would otherwise abort the process."""
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    with pytest.raises(tritongrad.CaptureError, match="a build of torch with CUDA"):
        tritongrad.explain(torch.sin, fake_cuda(4))
    with pytest.raises(tritongrad.CaptureError, match="a build of torch with CUDA"):
        tritongrad.explain(lambda x: x.sum() * torch.ones(3, device="cuda"), rand(4))
