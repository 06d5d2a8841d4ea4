"""The backward of a `torch.autograd.Function` sees what it would see eagerly."""

import pytest
import torch
from torch.autograd import Function

import tritongrad
from support.oracle import assert_same
from support.targets import Target, rand
from tritongrad import CaptureError
from tritongrad.driver import graph
from tritongrad.frontend.custom_gradients import custom_backward

REFERENCE = Target("reference")


def with_backward(backward, forward=lambda ctx, x: x.clone()):
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (Function,), members).apply


def in_a_loop(apply):
    def fn(xs):
        h = xs[0]
        for x in xs:
            h = torch.tanh(apply(h) + x)
        return h

    return fn


def stays_a_loop(fn, *args):
    report = REFERENCE.explain(fn, *args)
    return not report.unrolled and " scan " in report.stages["capture"]


@pytest.mark.parametrize("decorated", [False, True])
def test_autocast_reaches_backward_only_through_custom_bwd(decorated):
    def forward(ctx, x):
        return x.clone()

    def backward(ctx, g):
        return g * (3 if (g @ g.T).dtype == torch.bfloat16 else 2)

    if decorated:
        forward = torch.amp.custom_fwd(forward, device_type="cpu")
        backward = torch.amp.custom_bwd(backward, device_type="cpu")
    fn = in_a_loop(with_backward(backward, forward))
    REFERENCE.agree(torch.autocast("cpu")(fn), (rand(4, 2, 3, dtype=torch.float32),))


def test_backward_runs_with_gradients_off(target):
    fn = in_a_loop(with_backward(lambda ctx, g: g * (2 if torch.is_grad_enabled() else 3)))
    target.agree(fn, (rand(4, 3),))


def _square(ctx, x):
    ctx.save_for_backward(x)
    return x * x


def test_a_backward_with_a_path_for_each_mode_has_a_second_derivative():
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        return (
            2 * x * g if torch.is_grad_enabled() else torch.mul(x + x, g, out=torch.empty_like(g))
        )

    REFERENCE.agree(in_a_loop(with_backward(backward, _square)), (rand(4, 3),), order=2)


def _writes_out(ctx, g):
    return torch.mul(2 * ctx.saved_tensors[0], g, out=torch.empty_like(g))


def _asserts(ctx, g):
    assert not torch.is_grad_enabled()
    return 2 * ctx.saved_tensors[0] * g


@pytest.mark.parametrize("backward", [_writes_out, _asserts])
def test_a_backward_that_needs_gradients_off_is_listed(backward):
    fn, xs = in_a_loop(with_backward(backward, _square)), rand(4, 3)
    REFERENCE.agree(fn, (xs,))
    ((location, what),) = REFERENCE.explain(fn, xs).downgrades
    assert location.file == __file__ and "Custom.backward has no derivative" in what
    assert stays_a_loop(fn, xs)
    with pytest.raises(tritongrad.TritongradError, match="cannot be differentiated again"):
        torch.autograd.grad(REFERENCE.compile(fn)(xs).sum(), xs, create_graph=True)


def test_a_bug_of_ours_in_a_backward_is_no_downgrade(monkeypatch):
    fit = custom_backward.Application._fit

    def faulty(*args):
        if torch.is_grad_enabled():
            raise RuntimeError("planted")
        return fit(*args)

    monkeypatch.setattr(custom_backward.Application, "_fit", faulty)
    with pytest.raises(tritongrad.InternalError, match="planted"):
        REFERENCE.compile(with_backward(lambda ctx, g: g))(rand(3))


class Reverse(Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return -Reverse.apply(g)


def test_a_backward_may_apply_its_own_function():
    REFERENCE.agree(lambda x: Reverse.apply(x).sin(), (rand(3),), order=3)


def test_a_function_that_is_named_is_compiled_once(monkeypatch):
    graphs, make = [], graph.Graph.__init__
    monkeypatch.setattr(graph.Graph, "__init__", lambda *args: graphs.append(make(*args)))
    REFERENCE.agree(lambda x: Reverse.apply(x), (rand(3),), (rand(3),))
    assert len(graphs) == 1


def test_a_backward_may_drop_what_the_context_holds():
    def forward(ctx, x):
        ctx.factor = x.cos()
        return x.sin()

    def backward(ctx, g):
        factor = ctx.factor
        del ctx.factor
        return g * factor

    REFERENCE.agree(in_a_loop(with_backward(backward, forward)), (rand(4, 3),))


def test_what_a_backward_raises_reaches_no_handler_in_forward():
    def backward(ctx, g):
        raise ValueError("not differentiable")

    apply = with_backward(backward)

    def fn(x):
        try:
            return apply(x)
        except ValueError:
            return -x

    with pytest.raises(CaptureError, match=r'raises ValueError.*\n.*raise ValueError\("not'):
        REFERENCE.compile(fn)(rand(3))


NOTES, TOTAL = [], torch.zeros(3, dtype=torch.float64)
EFFECTS = {
    "changes `NOTES`": lambda ctx, g: NOTES.append(g) or g,
    "writes in place": lambda ctx, g: TOTAL.add_(g) * 0 + g,
    "`print`": lambda ctx, g: print("backward") or g,
}


@pytest.mark.parametrize("cause", EFFECTS)
def test_a_side_effect_of_backward_is_refused(cause):
    with pytest.raises(CaptureError, match=cause) as refusal:
        REFERENCE.compile(in_a_loop(with_backward(EFFECTS[cause])))(rand(4, 3))
    assert refusal.value.location.file == __file__ and not NOTES and not TOTAL.any()


@pytest.mark.parametrize("nothing", [lambda g: None, torch.zeros_like])
def test_a_gradient_of_none_stays_none(nothing):
    apply = with_backward(lambda ctx, g: (g, nothing(g)), lambda ctx, x, w: x + w)
    REFERENCE.agree(lambda xs, w: in_a_loop(lambda h: apply(h, w))(xs), (rand(4, 3), rand(3)))


class Pair(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        first, second, flag = x.sin(), x.exp(), x > 0
        ctx.save_for_backward(x, second)
        return first, second, flag

    @staticmethod
    def backward(ctx, first, second, flag):
        assert flag is None
        x, exp = ctx.saved_tensors
        if first is None:
            return 3 * second * exp
        return first * x.cos() * (5 if second is None else second * exp)


@pytest.mark.parametrize("used", [[0], [1], [0, 1]])
def test_an_unused_output_gets_none(used):
    def fn(x):
        outputs = Pair.apply(x)
        return [outputs[i].square() for i in used]

    REFERENCE.agree(fn, (rand(3),), order=2)


def test_the_caller_decides_which_output_gets_none():
    x, compiled = rand(3), REFERENCE.compile(lambda x: Pair.apply(x))
    for i in (0, 1):
        actual, expected = (
            torch.autograd.grad(f(x)[i].sum(), x)[0] for f in (compiled, Pair.apply)
        )
        assert_same(actual, expected, f"output {i}")


def test_an_output_gets_none_on_some_trips(target):
    def fn(xs):
        h = c = xs[0]
        for x in xs:
            h, c, _ = Pair.apply(h + c.tanh() if x.sum() > 0 else h + x)
        return h

    xs = (rand(5, 3).detach().abs() * torch.tensor([1, -1, 1, 1, -1])[:, None]).requires_grad_()
    target.agree(fn, (xs,))
    assert stays_a_loop(fn, xs)


def test_a_backward_that_cannot_take_none_raises_only_if_it_gets_it():
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x.clone(), x.clone()

    apply, x = with_backward(lambda ctx, a, b: a + b, forward), rand(3)
    REFERENCE.agree(lambda x: apply(x), (x,))
    first = REFERENCE.compile(lambda x: apply(x))(x)[0]
    with pytest.raises(TypeError, match="None"):
        first.sum().backward()
