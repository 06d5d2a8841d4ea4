"""Forward mode and torch.func, applied to a compiled function from outside."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import tritongrad
from support.samples import programs
from support.targets import rand

STEPS = torch.tensor(3)


def mixed(x):
    """A while, a scan, a branch, a recomputed region and an extern."""

    def step(h, v):
        return tritongrad.cond(v > 1, lambda: (h * v).sin(), lambda: h.i0() * v), None

    root = tritongrad.recompute(programs.newton)(x, STEPS)
    return tritongrad.scan(step, root, x.square() + torch.arange(3) - 1)[0]


TRANSFORMS = {
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),)),
    "grad": lambda f, x: func.grad(lambda x: f(x).square().sum())(x),
    "vjp": lambda f, x: func.vjp(f, x)[1](x.cos()),
    "grad_of_grad": lambda f, x: func.grad(
        lambda x: func.grad(lambda x: f(x).sum())(x).square().sum()
    )(x),
    "jvp_of_grad": lambda f, x: func.jvp(func.grad(lambda x: f(x).sum()), (x,), (x.cos(),)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform(target, name):
    x = rand(3).detach()
    torch.testing.assert_close(
        TRANSFORMS[name](target.compile(mixed), x), TRANSFORMS[name](mixed, x)
    )


def test_jacobians(target):
    x, f = rand(3).detach(), target.compile(mixed)
    expected = torch.autograd.functional.jacobian(mixed, x)
    torch.testing.assert_close([func.jacrev(f)(x), func.jacfwd(f)(x)], [expected] * 2)


def test_dual_tensors(target):
    def fn(x, w):
        with torch.no_grad():  # which does not stop a tangent
            scale = w.exp()
        return mixed(x) * scale, x > 0, w.detach() * 2

    def tangent(f):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(
                f(forward_ad.make_dual(x, w), forward_ad.make_dual(w, x))[0]
            )

    x, w = rand(3).detach(), rand(3).detach()
    torch.testing.assert_close(tangent(target.compile(fn)), tangent(fn))


def test_forward_mode_against_finite_differences(target):
    f = target.compile(lambda x: programs.newton(x, STEPS))
    assert torch.autograd.gradcheck(f, (rand(2),), check_forward_ad=True)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0]


class WithJvp(Doubled):
    @staticmethod
    def jvp(ctx, t):
        return 3 * t * ctx.saved_tensors[0]


def test_forward_mode_uses_a_functions_own_jvp_or_names_it(target):
    x = rand(3).detach()
    _, tangent = func.jvp(target.compile(lambda x: WithJvp.apply(x)), (x,), (x,))
    torch.testing.assert_close(tangent, 3 * x * x)
    with pytest.raises(tritongrad.TritongradError, match="jvp method on Doubled"):
        func.jvp(target.compile(lambda x: Doubled.apply(x)), (x,), (x,))
