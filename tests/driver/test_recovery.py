"""Failures that must lose nothing: failed compiles, stale tensors, bad indices, and leaks."""

import gc
import random
import sys
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import ptx_run
import tritongrad
from support import kernel_audit
from support.targets import TRITON, Target, rand
from tritongrad import CaptureError, TensorArray, TritongradError, cond, scan, while_loop
from tritongrad.passes.manager import PassManager
from tritongrad.runtime import cache, toolchain
from tritongrad.targets import triton


def global_state():
    return {
        "generators": repr((random.getstate(), np.random.get_state()[1].tolist())),
        "torch's generator": torch.get_rng_state().tolist(),
        "grad mode": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autocast": (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")),
        "autocast's cache": torch.is_autocast_cache_enabled(),
        "defaults": (torch.get_default_dtype(), torch.get_default_device()),
        "debugging": (torch.are_deterministic_algorithms_enabled(), torch.is_anomaly_enabled()),
        "vendors": (torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled),
        "modes": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        "patches": sorted(vars(type(torch.autograd.Function))),
        "python": (sys.getrecursionlimit(), sys.gettrace(), list(warnings.filters)),
    }


class Restless(nn.Module):
    """Has every effect that a compiled call replays, and then calls `last`."""

    def __init__(self, last):
        super().__init__()
        self.norm, self.last, self.previous = nn.BatchNorm1d(3), last, None

    def forward(self, x, marked):
        self.previous = y = F.dropout(self.norm(x.mul_(2))) * marked.requires_grad_()
        return self.last(y)


def assert_fails_cleanly(error, last=torch.sin, name="cpu"):
    net, x, marked = Restless(last), torch.ones(4, 3), torch.ones(3)
    weights, before = {k: v.clone() for k, v in net.state_dict().items()}, global_state()
    with pytest.raises(error):
        Target(name).compile(net)(x, marked)
    assert global_state() == before
    torch.testing.assert_close(net.state_dict(), weights)
    assert net.previous is None and x.eq(1).all() and x._version == 0
    assert not marked.requires_grad


def interrupted(y):
    raise KeyboardInterrupt


def switches_everything(y):
    random.random(), np.random.rand(), torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    torch.use_deterministic_algorithms(True)
    torch.set_grad_enabled(False)
    torch.set_autocast_enabled("cpu", True)
    torch.set_autocast_dtype("cpu", torch.float16)
    torch.set_default_device("meta")
    return y.tolist()


@pytest.mark.parametrize(
    ("error", "last"),
    [
        (CaptureError, lambda y: scan(lambda c, row: (c.sum(), row), y[0], y)),
        (CaptureError, switches_everything),
        (CaptureError, lambda y: (y, torch.set_default_dtype(torch.float64))),
        (ZeroDivisionError, lambda y: cond(y[0, 0] > 0, lambda: y, lambda: 1 / 0)),
        (KeyboardInterrupt, interrupted),
    ],
)
def test_a_failed_capture_changes_nothing(error, last):
    assert_fails_cleanly(error, last)


@pytest.mark.parametrize(
    ("name", "owner", "step"),
    [
        ("reference", PassManager, "differentiate"),
        ("triton", triton, "print_kernel"),
        ("cpu", cache, "library"),
    ],
)
def test_a_failure_after_capture_changes_nothing(monkeypatch, name, owner, step):
    def fail(*_):
        raise TritongradError

    toolchain.find()
    monkeypatch.setattr(owner, step, fail)
    assert_fails_cleanly(TritongradError, name=name)


def recurrence(x):
    return scan(lambda h, row: ((h * row).tanh(),) * 2, x[0], x)[1]


@pytest.mark.parametrize(
    "fn",
    [
        torch.exp,
        recurrence,
        tritongrad.recompute(recurrence),
        lambda x: (x @ x.T).tanh().T,
        lambda x: (x.T * x).softmax(1)[1:],
        lambda x: x.cholesky_inverse(),
    ],
)
@pytest.mark.parametrize("name", ["reference", "cpu", "triton"])
def test_a_change_before_backward_raises_or_does_not_matter(name, fn):
    def gradient(fn, change):
        x = leaf * 1
        y = fn(x)
        loss = (y * weights[: len(y)]).sum()
        with torch.no_grad():
            change(x, y).mul_(3)
        return torch.autograd.grad(loss, leaf)

    compiled, leaf, weights = Target(name).compile(fn), rand(3, 3), torch.randn(3, 3)
    for change in (lambda x, y: x, lambda x, y: y, lambda x, y: y.detach()[0]):
        try:
            found = gradient(compiled, change)
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
        else:
            torch.testing.assert_close(found, gradient(fn, lambda x, y: torch.ones(())))


def test_an_optimizer_step_or_a_compiled_write_before_backward_raises(target):
    w, x = rand(3), torch.randn(3).double()
    w.grad = torch.ones_like(w)
    for change in (torch.optim.SGD([w]).step, lambda: target.compile(torch.Tensor.neg_)(x)):
        y = target.compile(lambda w, x: (w * x).sin().sum())(w, x)
        change()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.backward()


def written(x, i):
    x = x.clone()
    x[i[1]] = 0
    return x


INDEXED = {
    "select": lambda x, i: x[i[1]],
    "embedding": lambda x, i: F.embedding(i, x),
    "index_select": lambda x, i: x.index_select(1, i),
    "gather": lambda x, i: x.gather(0, i[None]),
    "take": lambda x, i: x.take(i * 4),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i),
    "setitem": written,
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "scatter": lambda x, i: x.scatter(0, i[None], 1.0),
    "in a scan": lambda x, i: scan(lambda h, j: (h * x[j], None), x[0], i)[0],
    "in a while": lambda x, i: while_loop(
        lambda n, h: (n <= i[1]) & (n < 9), lambda n, h: (n + 1, h * x[n]), (0, x[0])
    )[1],
    "in a branch": lambda x, i: cond(i[0] == 0, lambda: x[i[1]], lambda: x[0]),
    "array": lambda x, i: TensorArray.unstack(x).write(i[1], x[0]).stack(),
}


@pytest.mark.parametrize("name", ["reference", "cpu", "triton"])
@pytest.mark.parametrize("form", INDEXED)
def test_every_way_to_index_is_checked(name, form):
    fn, x = Target(name).compile(INDEXED[form]), rand(3, 3)
    for bad in (3, 2**32 + 1, *[-4] * (form != "in a while")):
        with pytest.raises(IndexError):
            fn(x, torch.tensor([0, bad]))
    torch.testing.assert_close(fn(x, good := torch.tensor([0, 2])), INDEXED[form](x, good))


@pytest.mark.parametrize("form", INDEXED)
def test_a_gpu_asserts_and_touches_no_other_memory(form, monkeypatch):
    """A device assertion does not stop the other lanes, so here it stops nothing."""
    failed = []
    monkeypatch.setattr(
        "tritongrad.compat.triton.triton_interpreter._device_assert",
        lambda holds, message: holds.handle.data.all() or failed.append(message),
    )
    with kernel_audit.interpreting():
        fn = TRITON.compile(INDEXED[form])
        fn(rand(3, 3), torch.tensor([0, 2**32 + 1])).sum().backward()
    assert failed and all(f"at {__file__}" in message for message in failed)


@pytest.mark.parametrize("form", INDEXED)
def test_the_compiled_kernel_holds_the_assertion(form, audit):
    with pytest.raises(ptx_run.FailedAssertion, match=f"at {__file__}"):
        TRITON.compile(INDEXED[form])(rand(3, 3), torch.tensor([0, 2**32 + 1]))


class Learner(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.state = nn.Parameter(torch.rand(2)), torch.zeros(2)
        self.register_buffer("mean", torch.zeros(2))

    def forward(self, x, trips):
        def step(n, h):
            return n + 1, (h * self.weight + x).sin()

        h = while_loop(lambda n, _: n < trips, step, (0, self.state))[1]
        self.state = h.detach()
        self.mean.lerp_(h.detach(), 0.1)
        return {"loss": h.sum(), "unused": h.exp()}


@pytest.fixture
def without_gc():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(("name", "steps"), [("cpu", 10_000), ("reference", 500), ("triton", 40)])
@pytest.mark.slow
def test_training_leaks_nothing(name, steps, without_gc):
    """With no collector, a reference cycle is a leak too."""
    net = Target(name).compile(Learner())
    optimizer = torch.optim.SGD(net.parameters())

    def train(steps):
        for step in range(steps):
            x = torch.randn(2, requires_grad=True)
            loss = net(x, torch.tensor(step % 3))["loss"]
            if step % 4 and step % 3:  # a dropped graph must go too. No iterations, no graph.
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            batch, _ = weakref.ref(x), (x := None, loss := None)
            assert batch() is None or steps == warm_up
        sys._clear_type_cache()
        return gc.collect(), sys.getallocatedblocks()

    _, before = train(warm_up := 30)
    gc.freeze()  # what earlier tests left can take more than one collection to go
    cycles, after = train(steps)
    assert after - before < 100
    assert cycles == 0 or name == "triton"  # its interpreter makes some, which hold no tensor


@pytest.mark.parametrize("has_history", [False, True])
def test_a_result_that_is_added_to_its_own_input_is_freed(has_history, without_gc):
    w, fn = rand(3), Target("reference").compile(lambda h, w: h * 2 + w)
    for _ in range(2):  # the first call compiles
        h = w * 2 if has_history else torch.zeros_like(w)
        h += fn(h, w)
        memory, h = StorageWeakRef(h.untyped_storage()), None
    assert memory.expired()


def test_a_failed_capture_puts_a_gpus_generator_back(monkeypatch):
    monkeypatch.setattr(torch.cuda, "default_generators", (generator := torch.Generator(),))
    before = generator.get_state()
    assert_fails_cleanly(
        CaptureError, lambda y: (y, torch.cuda.default_generators[0].manual_seed(1))[0]
    )
    assert torch.equal(generator.get_state(), before)
