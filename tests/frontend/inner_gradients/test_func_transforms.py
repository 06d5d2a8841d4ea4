"""`torch.func.grad`, `grad_and_value`, `vjp` and `jvp` inside a compiled function."""

import pytest
import torch
from torch.func import functional_call, grad, grad_and_value, jvp, vjp

import tritongrad
from support.inner_gradients import REFERENCE, STEPS, arguments, energy, lost_loops, named
from support.targets import rand

force = grad(energy)


def descent(w, xs):
    for x in xs:
        w = w - 0.1 * grad(lambda w, x=x: energy(w, x))(w)
    return w


def made_outside(w, xs):
    for x in xs:
        w = w - 0.1 * force(w, x=x)
    return w


def partial_derivatives(q, xs):
    """Unlike `torch.autograd.grad`, this does not follow `p` back to `q`."""
    p = q * 2
    for x in xs:
        dq, dp = grad(lambda x, q, p: energy(q, x * p), argnums=(1, -1))(x, q, p)
        q = q + 0.1 * dp
        p = p - 0.1 * dq * q
    return p


def trees_and_aux(w, xs):
    def loss(params, x):
        y = params["w"] * x + params["b"][0]
        return y.sin().sum(), {"y": y}

    params, ys = {"w": w, "b": (xs[0], xs[1])}, []
    for x in xs:
        g, (value, aux) = grad_and_value(loss, has_aux=True)(params, x)
        params = {"w": params["w"] - 0.1 * g["w"], "b": (g["b"][0], params["b"][1] + g["b"][1])}
        ys.append(aux["y"] * value + grad(loss, 1, True)(params, x)[0])
    return torch.stack(ys), params


def pulled_back(w, xs):
    for x in xs:
        y, back = vjp(lambda a, b: torch.tanh(a * b), w, x)
        w = y + 0.1 * back(x)[0] + 0.1 * back(y, create_graph=False)[1]
    return w


def pulled_back_in_a_loop(w, xs):
    _, back = vjp(torch.tanh, w)
    h = xs[0]
    for x in xs:
        h = back(h)[0] + x
    return h


def pushed_forward(w, xs):
    def step(h):
        with torch.no_grad():  # forward mode goes through this
            scale = h.detach().cos() + 1
        return (torch.tanh(h * scale), xs[0]), h.sum()

    v = xs[0]
    for x in xs:
        (w, _), (v, zeros), aux = jvp(step, (w + x,), (v,), has_aux=True)
        v = v + zeros + 0.1 * aux
    return w, v


def hessian_times_a_vector(w, xs):
    for x in xs:
        w = w + 0.1 * jvp(lambda w, x=x: force(w, x), (w,), (x,))[1]
        w = w + 0.1 * grad(lambda w, x=x: force(w, x).square().sum())(w)
    return w


def of_a_loop(w, xs):
    def last(w):
        h = torch.zeros_like(w)
        for x in xs:
            h = torch.tanh(h * w + x)
        return h

    return grad(lambda w: last(w).sum())(w), jvp(last, (w,), (xs[0],))


def under_no_grad(w, xs):
    h = w
    for x in xs:
        with torch.no_grad():
            g, value = grad_and_value(energy)(h, x)
            y, tangent = jvp(torch.sin, (h,), (x,))
        h = h - 0.1 * g * value + y * tangent
    return h, g, value, y, tangent


def forward_mode_passes_no_grad(w, xs):
    return jvp(torch.no_grad()(torch.sin), (w.detach(),), (xs[0].detach(),))[1] * w


def through_an_extern(w, xs):
    return jvp(torch.special.i0, (w,), (xs[0],)), grad(lambda w: torch.special.i0(w).sum())(w)


class Doubled(torch.autograd.Function):
    """The identity, with other derivatives."""

    @staticmethod
    def forward(x):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, g):
        return 2 * g

    @staticmethod
    def jvp(ctx, t):
        return 3 * t


def through_a_custom_function(w, xs):
    w = w.detach()
    return jvp(Doubled.apply, (w,), (xs[0].detach(),))[1] * xs[1] + vjp(Doubled.apply, w)[1](w)[0]


@pytest.mark.parametrize(
    **named(
        *(made_outside, partial_derivatives, trees_and_aux, pulled_back, pulled_back_in_a_loop),
        *(pushed_forward, hessian_times_a_vector, of_a_loop, under_no_grad),
        *(forward_mode_passes_no_grad, through_an_extern, through_a_custom_function),
    )
)
def test_the_loop_stays_a_loop(fn):
    REFERENCE.agree(fn, arguments())
    assert not lost_loops(fn, *arguments())


@pytest.mark.slow_kernels
def test_descent_in_kernels(target):
    target.agree(descent, arguments())


def test_a_transformed_function_compiles_and_is_guarded():
    scale = [2.0]
    slope = grad(lambda x: (scale[0] * x.sin()).sum())
    compiled, x = REFERENCE.compile(slope), rand(3).detach()
    for scale[0] in (2.0, 3.0):
        torch.testing.assert_close(compiled(x), slope(x))
    pick = REFERENCE.compile(lambda f, x: f(x))
    for f in (slope, grad(lambda x: x.cos().sum()), grad(torch.sum)):
        torch.testing.assert_close(pick(f, x), f(x))


class Learner(torch.nn.Module):
    def __init__(self, uses_func):
        super().__init__()
        layers = torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 3)
        self.net, self.uses_func = torch.nn.Sequential(*layers).double(), uses_func

    def loss(self, params, x):
        return (functional_call(self.net, params, (x,)) - x).square().mean()

    def forward(self, x):
        params = dict(self.net.named_parameters())
        for _ in range(STEPS):
            if self.uses_func:
                grads = grad(self.loss)(params, x).values()
            else:
                loss = self.loss(params, x)
                grads = torch.autograd.grad(loss, list(params.values()), create_graph=True)
            params = {k: p - 0.1 * g for (k, p), g in zip(params.items(), grads, strict=True)}
        return self.loss(params, x) + self.net(x).sum()


@pytest.mark.slow
@pytest.mark.parametrize("uses_func", [True, False])
def test_maml_with_functional_call(uses_func):
    REFERENCE.agree(Learner(uses_func), [rand(5, 3)])
    assert not lost_loops(Learner(uses_func), rand(5, 3))


@pytest.mark.slow
def test_functional_call_sees_inside_the_module():
    class Recurrent(torch.nn.Linear):
        def forward(self, xs):
            h = xs[0]
            for x in xs:
                h = super().forward(h + x).tanh()
            return h if h.sum() > 0 else -h

    net = Recurrent(3, 3).double()

    def fn(w, xs):
        return functional_call(net, {"bias": w}, xs)

    weight, bias = net.parameters()
    REFERENCE.agree(fn, arguments(), arguments())
    assert net.weight is weight and net.bias is bias


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.jacrev, torch.func.jacfwd])
def test_another_transform_is_refused_at_its_line(transform):
    with pytest.raises(tritongrad.CaptureError, match=r"(?s)other than grad.*torch.sin\)\(x\)"):
        REFERENCE.compile(lambda x: transform(torch.sin)(x))(rand(3))


def test_a_pullback_cannot_be_returned():
    with pytest.raises(tritongrad.CaptureError, match="vjp"):
        REFERENCE.compile(lambda x: vjp(torch.sin, x))(rand(3))
