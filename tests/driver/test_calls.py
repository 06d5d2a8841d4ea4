"""Guards, modules, autograd's habits and the cache."""

import copy
import functools
import pickle
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import tritongrad
from support import oracle
from support.targets import leaf, rand
from tritongrad.driver import call_to_programs
from tritongrad.driver.compiled import CompiledFunction
from tritongrad.options import Options
from tritongrad.targets.c import CTarget
from tritongrad.tuning import Tuning

compile = functools.partial(tritongrad.compile, target="reference", fullgraph=True)
GAIN = 2.0


@pytest.fixture
def captures(monkeypatch):
    """The list of the captures made so far."""
    made, real = [], call_to_programs.capture

    def capture(*args, **kwargs):
        made.append(real(*args, **kwargs))
        return made[-1]

    monkeypatch.setattr(call_to_programs, "capture", capture)
    return made


def test_compile_as_a_decorator():
    @tritongrad.compile
    def bare(x):
        """Doubles."""
        return x * 2

    class Holder:
        @tritongrad.compile(target="reference")
        def method(self, x, *, scale):
            return bare(x) * scale

    assert Holder().method(torch.ones(1), scale=3) == 6 == bare(torch.tensor(3))
    assert (bare.__name__, bare.__doc__) == ("bare", "Doubles.")


def test_only_a_change_recompiles(captures):
    fn = compile(lambda x, scale: x.sin() * scale)
    x = torch.randn(2, 3)
    calls = [x, x.double(), x[:1], x.T.contiguous().T, x.clone().requires_grad_()]
    for _ in range(2):
        for argument in calls:
            fn(argument, 2)
        fn(x, 2.0)
        with torch.no_grad():
            fn(x, 2)
    assert len(captures) == len(calls) + 2


def test_equal_scalars_are_different_arguments(target):
    mask = torch.tensor([True, False])
    target.agree(lambda m, s: (m * s, 1 / (m * s)), *[(mask, s) for s in (0.0, -0.0, 1, 1.0, True)])


def test_python_state_is_guarded(monkeypatch):
    class Settings:
        shift = 1.0

        def __init__(self):
            self.table = {"rates": [1.0, 2.0]}

        @property
        def rate(self):
            return self.table["rates"][-1]

    def helper(x):
        return activation(x) * GAIN

    activation, settings, array = torch.sin, Settings(), np.ones(2)
    extra = types.SimpleNamespace(bias=torch.ones(2))

    def fn(x):
        scale = getattr(settings, "scale", 1)
        return helper(x) * settings.rate * scale + settings.shift + extra.bias + torch.tensor(array)

    def rebind():
        nonlocal activation
        activation = torch.cos

    compiled, x = compile(fn), torch.randn(2)
    for change in (
        lambda: None,
        rebind,
        lambda: monkeypatch.setitem(globals(), "GAIN", 3.0),
        lambda: settings.table["rates"].append(5.0),
        lambda: setattr(Settings, "shift", 4.0),
        lambda: setattr(settings, "shift", 6.0),
        lambda: setattr(settings, "scale", 7.0),
        lambda: setattr(extra, "bias", torch.zeros(2)),
        lambda: extra.bias.add_(2),
        lambda: array.fill(8),
    ):
        change()
        oracle.assert_same(compiled(x), fn(x), "after a change")


def test_state_that_the_function_never_names_is_not_guarded(captures):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps_taken, self.layer = 0, nn.Linear(2, 2)

        def forward(self, x):
            return self.layer(x)

    net = compile(Net())
    for _ in range(3):
        net.steps_taken += 1
        net.layer.weight = nn.Parameter(torch.randn(2, 2))
        assert torch.allclose(net(torch.ones(2)), net.layer(torch.ones(2)))
    assert len(captures) == 1


def test_arguments_that_start_or_stop_being_one_tensor():
    fn, x, y = compile(lambda a, b: a * b.sin()), rand(2), rand(2)
    oracle.agree(lambda _: fn, lambda a, b: a * b.sin(), (x, x), (x, y), (y, y))


def test_module_settings_and_hooks_are_guarded():
    net, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.LeakyReLU()), torch.randn(5, 3)
    compiled = compile(net)
    for change in (
        lambda: None,
        net[1].eval,
        lambda: setattr(net[2], "negative_slope", 0.5),
        lambda: net[0].register_forward_hook(lambda module, args, y: y * 2),
        lambda: net.append(nn.Tanh()),
        lambda: net[0].requires_grad_(False),
    ):
        change()
        oracle.assert_same(compiled(x), net(x), "after a change")


def test_a_compiled_module_is_the_same_module():
    net = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    compiled = compile(net)
    assert list(compiled.state_dict()) == list(net.state_dict())
    assert list(compiled.parameters()) == list(net.parameters())
    assert not compiled.eval().training and not net.training
    x = torch.randn(4, 2)
    for twin in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        assert type(twin) is type(compiled) and twin[0].weight is not net[0].weight
        oracle.assert_same(twin(x), net(x), "a copy")


def test_strided_inputs_and_cotangents(target):
    def fn(x, w):
        return torch.tanh(x * w) + x.sum(1, keepdim=True)

    layouts = [torch.randn(6, 4).T, torch.randn(5, 13)[1:, 1::2], torch.randn(()).expand(4, 6)]
    compiled, w = target.compile(fn), rand(6, dtype=torch.float32)
    for x in layouts:
        for cotangent in layouts:
            x = x.detach().requires_grad_()
            gradients = [torch.autograd.grad(f(x, w), (x, w), cotangent) for f in (compiled, fn)]
            torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("compiles", [True, False])
def test_a_large_broadcast_cotangent_is_copied_only_if_its_program_fails(compiles, monkeypatch):
    tuning = Tuning(min_broadcast_cotangent_bytes=64)
    compiled = CompiledFunction(lambda x, z: (x.sin(), z.exp()), Options(target="cpu"), tuning)
    x, z, copied, attempts = rand(4, 5), rand(3), [], []
    ys = compiled(x, z)
    dense_copy, compile = CTarget.dense_copy, CTarget.compile

    def counted_copy(self, x):
        copied.append(x.shape)
        return dense_copy(self, x)

    def counted_compile(self, programs):
        attempts.append(programs)
        if not compiles:
            raise tritongrad.TritongradError("planted")
        return compile(self, programs)

    monkeypatch.setattr(CTarget, "dense_copy", counted_copy)
    monkeypatch.setattr(CTarget, "compile", counted_compile)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            found = torch.autograd.grad(3 * ys[0].sum() + ys[1].sum(), (x, z), retain_graph=True)
            torch.testing.assert_close(found, (3 * x.cos(), z.exp()))
    assert copied == 2 * ([z.shape] if compiles else [z.shape, x.shape]) and len(attempts) == 1
    assert ["planted" in str(x.message) for x in caught] == ([] if compiles else [True])


def test_an_unused_result_leaks_no_nan(target):
    x = leaf([0.0, 1.0])
    _, y = target.compile(lambda x: (x.sqrt(), x * 2))(x)
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [2, 2]


def test_gradients_are_none_or_zeros_as_in_eager(target):
    a, b, c = rand(2), rand(2), rand(2)
    y, n = target.compile(lambda a, b, c: (a + b.floor() + c.detach(), c.detach() * 2))(a, b, c)
    y.sum().backward()
    assert b.grad.eq(0).all() and c.grad is None and not n.requires_grad


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(target, mode):
    net, x = nn.Linear(3, 2), torch.randn(4, 3)
    with mode():
        y = target.compile(net)(x)
    assert not y.requires_grad
    oracle.assert_same(y, net(x), "output")


def test_changing_a_saved_input_before_backward_raises(target):
    x = rand(2) * 1
    y, z = target.compile(torch.sin)(x), target.compile(torch.neg)(x)
    x.add_(1)
    z.sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_threads_share_a_compiled_function():
    fn, xs = (
        tritongrad.compile(lambda x: x.sin().sum(0)),
        [torch.randn(3, n % 2 + 1) for n in range(8)],
    )
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(fn, xs)), [x.sin().sum(0) for x in xs])


def test_many_recompiles_warn_and_name_the_cause():
    fn = compile(lambda x, count: x.repeat(count))
    with pytest.warns(tritongrad.RecompileWarning, match="`count`"):
        for step in range(16):
            fn(torch.ones(1), step)


def test_source_is_cached_by_content_and_a_damaged_file_is_rewritten(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITONGRAD_CACHE_DIR", str(tmp_path))

    def fn(x):
        return x * 1.25

    tritongrad.compile(fn, target="triton")(torch.ones(7))
    files = {path: path.read_text() for path in tmp_path.iterdir()}
    assert sorted("@triton.jit" in text for text in files.values()) == [False, True]
    for path, text in files.items():
        if "@triton.jit" not in text:
            path.write_text("raise SystemExit")
    assert tritongrad.compile(fn, target="triton")(torch.ones(7)).sum() == 8.75
    assert {path: path.read_text() for path in tmp_path.iterdir()} == files


def test_an_unusable_cache_folder(target, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITONGRAD_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert target.compile(lambda x: x * 1.75)(torch.ones(4)).sum() == 7


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_kernels_launch_on_the_current_stream():
    """Capturing a CUDA graph records only what is launched on its stream."""
    fn, x = tritongrad.compile(lambda x: x * 2), torch.ones(4, device="cuda")
    fn(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fn(x)
    x.fill_(3)
    graph.replay()
    assert y.eq(6).all()
