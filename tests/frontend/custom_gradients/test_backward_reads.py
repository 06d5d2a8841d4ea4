"""A custom backward reads Python's state when it runs, and not when it is applied."""

import gc
import types
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import Function

import tritongrad
from support.oracle import assert_same
from support.targets import Target, rand
from tritongrad import CaptureError
from tritongrad.driver.autograd import revisions

REFERENCE = Target("reference")


@pytest.fixture
def retraces(monkeypatch):
    made, retrace = [], revisions.retrace
    monkeypatch.setattr(revisions, "retrace", lambda *xs: made.append(xs[-1]) or retrace(*xs))
    return made


class Gate(Function):
    @staticmethod
    def forward(ctx, h, owner, step):
        ctx.save_for_backward(h, y := h.sin())
        ctx.options, ctx.shape, ctx.rows = {"owner": owner, "step": step}, h.shape, h.shape[0]
        return y

    @staticmethod
    def backward(ctx, g):
        h, y = ctx.saved_tensors
        gain = ctx.options["owner"].gain
        if gain is None:  # only this path reads the rest of the context
            return (g * y).view(ctx.shape) * ctx.options["step"] / ctx.rows, None, None
        return g * h.cos() * gain, None, None


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.gain = nn.Parameter(torch.eye(3, dtype=torch.float64)), 1.0

    def forward(self, xs):
        h = xs[0]
        for t, x in enumerate(xs):
            h = Gate.apply(h @ self.w + x, self, t) / (t + 1)
        return h


def run(cell, xs):
    return cell(xs)


def gradients(call, xs, before, after, **options):
    cell = Cell()
    cell.gain = before
    loss = call(cell, xs).square().sum()
    after(cell) if callable(after) else setattr(cell, "gain", after)
    return torch.autograd.grad(loss, (xs, cell.w), **options)


def assert_all_same(actual, expected):
    for i, pair in enumerate(zip(actual, expected, strict=True)):
        assert_same(*pair, f"gradient {i}")


@pytest.mark.parametrize("dynamic", [False, True])
def test_backward_follows_a_change_to_this_calls_object(dynamic, retraces):
    compiled = REFERENCE.compile(run, dynamic=dynamic)
    for step, gain in enumerate([1.0, 0.5, None, 0.5, rand(3).detach(), rand(3).detach()]):
        xs = rand(4, 2 + step * dynamic, 3)
        assert_all_same(*(gradients(call, xs, 1.0, gain) for call in (compiled, run)))
    assert retraces == ["cell.gain"] * 3


def test_a_revision_runs_on_each_target(target):
    xs = rand(4, 2, 3)
    assert_all_same(*(gradients(call, xs, 1.0, 0.5) for call in (target.compile(run), run)))


@pytest.mark.parametrize("change", [lambda cell: cell.gain.mul_(2), 0.5, rand(3).detach()])
def test_a_tensor_that_backward_finds_may_be_written_or_replaced(change):
    xs, calls = rand(4, 2, 3), (REFERENCE.compile(run), run)
    assert_all_same(*(gradients(f, xs, torch.ones(3).double(), change) for f in calls))


class Scales(Function):
    @staticmethod
    def forward(ctx, x, scale, in_forward):
        ctx.scale = scale
        return x * scale if in_forward else x.clone()

    @staticmethod
    def backward(ctx, g):
        return g * -ctx.scale, None, None


def test_a_tensor_in_the_context_may_be_written_unless_forward_needs_it():
    compiled, x, scale = REFERENCE.compile(lambda *xs: Scales.apply(*xs)), rand(3), torch.ones(())
    unused, used = compiled(x, scale, False), compiled(x, scale, True)
    scale.fill_(2)
    assert torch.autograd.grad(unused.sum(), x)[0].eq(-2).all()
    with pytest.raises(CaptureError, match=r"Scales.backward reads.*inplace.*\n.*Scales.apply"):
        used.sum().backward()


def with_backward(rule, in_forward=lambda ctx: None):
    class Custom(Function):
        backward = staticmethod(rule)

        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            in_forward(ctx)
            return x * 2

    return Custom


def applied(function, x):
    return REFERENCE.compile(lambda x: function.apply(x))(x).sum()


@pytest.mark.parametrize("write", [lambda t: t.data.fill_(2), lambda t: setattr(t, "data", t + 1)])
def test_backward_sees_a_write_through_data(write):
    x, scale = rand(3), torch.ones(3).double()
    loss = applied(with_backward(lambda ctx, g: g * scale.square()), x)
    write(scale)
    assert torch.autograd.grad(loss, x)[0].eq(4).all()


def test_backward_itself_may_be_replaced():
    loss = applied(function := with_backward(lambda ctx, g: g), x := rand(3))
    function.backward = staticmethod(lambda ctx, g: -g)
    assert torch.autograd.grad(loss, x)[0].eq(-1).all()


@pytest.mark.parametrize("gain", [1, 3])
def test_a_second_derivative_reaches_a_tensor_that_only_backward_reads(gain):
    x, w = rand(3), rand(3)
    x.gain = 1
    loss = applied(with_backward(lambda ctx, g: g * ctx.saved_tensors[0].gain * w * x), x)
    x.gain = gain
    (first,) = torch.autograd.grad(loss, x, create_graph=True)
    assert_all_same(torch.autograd.grad(first.sum(), (x, w)), (gain * w, gain * x))


def test_a_backward_that_has_come_to_raise_raises_its_own_error():
    settings = {"count": 1}
    loss = applied(with_backward(lambda ctx, g: g * (1 / settings["count"])), rand(3))
    settings["count"] = 0
    with pytest.raises(ZeroDivisionError):
        loss.backward()


def test_the_context_cannot_be_changed_from_outside():
    owner = types.SimpleNamespace(ctx=None)
    with pytest.raises(CaptureError, match="stores the `ctx`"):
        applied(with_backward(lambda ctx, g: g, lambda ctx: setattr(owner, "ctx", ctx)), rand(3))
    y = REFERENCE.compile(lambda x: Scales.apply(x, 1, True))(rand(3))
    y.grad_fn.scale = 2
    with pytest.raises(CaptureError, match=r"grad_fn\.scale"):
        y.sum().backward()


def test_a_class_that_the_call_defines_sees_this_calls_arguments():
    def fn(x, settings):
        class Local(Function):
            @staticmethod
            def forward(ctx, x):
                return x.clone()

            @staticmethod
            def backward(ctx, g):
                return g * settings.gain

        return Local.apply(x)

    compiled, x = REFERENCE.compile(fn), rand(3)
    for gain in (2, 1, 3):
        y = compiled(x, settings := types.SimpleNamespace(gain=1))
        settings.gain = gain
        assert torch.autograd.grad(y.sum(), x)[0].eq(gain).all()


def test_a_change_that_the_call_makes_after_apply_is_refused():
    def fn(x):
        y = Gate.apply(x, owner := types.SimpleNamespace(gain=1.0), 0)
        owner.gain = 2.0
        return y

    with pytest.raises(CaptureError, match=r"Gate.backward reads `.*gain`.*\n.*Gate.apply"):
        REFERENCE.compile(fn)(rand(3))


def test_a_tensor_that_the_call_stores_is_read_from_its_owner():
    def fn(cell, xs):
        cell.gain = xs[0].detach().cos()
        return cell(xs)

    xs, calls = rand(4, 2, 3), (REFERENCE.compile(fn), fn)
    assert_all_same(*(gradients(call, xs, None, lambda cell: None) for call in calls))
    assert "runs forward again" in REFERENCE.explain(fn, Cell(), xs).downgrades[0][1]


def test_a_revision_has_a_second_derivative_and_calls_no_hook_twice():
    def second(call):
        xs, seen = start.clone().requires_grad_(), []
        xs.register_hook(seen.append)
        first = gradients(call, xs, 1.0, 0.5, create_graph=True)[0]
        return *torch.autograd.grad(first.square().sum(), xs), len(seen)

    start = rand(4, 2, 3).detach()
    assert_all_same(second(REFERENCE.compile(run)), second(run))


@pytest.mark.parametrize("way", ["create_graph", "vjp"])
def test_a_derivative_that_cannot_follow_a_change_raises(way):
    compiled, cell, xs = REFERENCE.compile(run), Cell(), rand(4, 2, 3)
    if way == "vjp":
        y, pull_back = torch.func.vjp(lambda xs: compiled(cell, xs), xs)
    else:
        (y,) = torch.autograd.grad(compiled(cell, xs).sum(), xs, create_graph=True)
        pull_back = y.backward
    cell.gain = 0.5
    with pytest.raises(CaptureError, match=r"`cell.gain`.*cannot follow"):
        pull_back(torch.ones_like(y))


def test_many_revisions_warn(monkeypatch):
    monkeypatch.setattr(revisions, "_KEPT", 2)
    compiled, xs = REFERENCE.compile(run), rand(4, 2, 3)
    with pytest.warns(tritongrad.RecompileWarning, match="cell.gain"):
        for gain in (2, 3):
            gradients(compiled, xs, 1.0, gain)


def test_a_graph_keeps_no_calls_objects():
    def call():
        gradients(
            compiled, rand(4, 2, 3), 1.0, lambda cell: (found.add(cell), setattr(cell, "gain", 2))
        )

    compiled, found = REFERENCE.compile(run), weakref.WeakSet()
    call()
    gc.collect()
    assert not found
