"""`.backward()` and `.grad`, for a leaf that the compiled function has made."""

import pytest
import torch

import tritongrad
from support.inner_gradients import REFERENCE, arguments, energy, lost_loops, named


def a_new_leaf_on_each_step(w, xs):
    for x in xs:
        w = w.detach().requires_grad_()
        energy(w, x).backward()
        torch.autograd.backward([w.sin()], [x])
        w = w - 0.1 * w.grad
    return w


def zeroed(w, xs):
    z = w.clone().requires_grad_()
    for x in xs:
        energy(z, x).backward()
        with torch.no_grad():
            z -= 0.1 * z.grad
        z.grad.zero_()
    return z.detach()


def set_to_none(w, xs):
    z, slopes = w.clone().requires_grad_(), []
    for x in xs:
        (z * x).sin().backward(gradient=x, inputs=[z])
        z.data.add_(z.grad, alpha=-0.1)
        slopes.append(z.grad)
        z.grad = None
    return z, torch.stack(slopes)


def summed_over_the_loop(w, xs):
    z, total = w.clone().requires_grad_(), 0
    for x in xs:
        energy(z, x).backward()
        total = total + z.grad
    return z.grad, total


def summed_in_a_scan(w, xs):
    def step(total, x):
        energy(z, x).backward()
        return total + z.grad, None

    z = w.clone().requires_grad_()
    z.grad = torch.ones_like(w)
    return tritongrad.scan(step, w, xs)[0]


@pytest.mark.parametrize(
    **named(a_new_leaf_on_each_step, zeroed, set_to_none, summed_over_the_loop, summed_in_a_scan)
)
def test_the_loop_stays_a_loop(fn):
    REFERENCE.agree(fn, arguments(requires_grad=False))
    assert not lost_loops(fn, *arguments(requires_grad=False))


def only_read_afterwards(w, xs):
    z = w.clone().requires_grad_()
    for x in xs:
        energy(z, x).backward()
    return z.grad


def reaches_an_earlier_leaf(w, xs):
    first = w.clone().requires_grad_()
    h, total = first * 2, 0
    for x in xs:
        z = x.clone().requires_grad_()
        (h + z).sum().backward(retain_graph=True)
        h, total = h + 1, total + z.grad
    return total, first.grad


@pytest.mark.parametrize(**named(reaches_an_earlier_leaf, only_read_afterwards))
def test_what_a_loop_leaves_behind_is_not_lost(fn):
    REFERENCE.agree(fn, arguments(4, requires_grad=False))


def reaches_a_parameter(w, xs):
    z = xs[0].detach().requires_grad_()
    energy(w, z).backward()
    return z.grad


def in_one_branch(w, xs):
    z = w.detach().requires_grad_()
    if xs.sum() < 1e9:
        z.sin().sum().backward()
    return z.grad


def returns_the_leaf(w, xs):
    z = w.detach().requires_grad_()
    z.sin().sum().backward()
    return z


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (reaches_a_parameter, r"(?s)\.backward\(\) is not supported.*torch.autograd.grad"),
        (lambda w, xs: w.grad, r"reading \.grad"),
        (in_one_branch, "differs between iterations or branches"),
        (returns_the_leaf, r"gives a \.grad"),
    ],
)
def test_what_the_caller_could_tell_is_refused(fn, message):
    with pytest.raises(tritongrad.CaptureError, match=message):
        REFERENCE.compile(fn)(*arguments())
