"""`requires_grad_()` and `detach_()` in a compiled function."""

import pytest
import torch
from torch.autograd import Variable, grad

import tritongrad
from support.inner_gradients import REFERENCE, arguments, energy, lost_loops, named
from support.targets import rand


def detached_first(w, xs):
    for x in xs:
        w = w.detach().requires_grad_()
        w = w - 0.1 * grad(energy(w, x), w)[0]
    return w


def detached_last(w, xs):
    w = w.detach().clone()
    for x in xs:
        w.requires_grad = True
        w = (w - 0.1 * grad(energy(w, x), w)[0]).detach()
    return w


def made_a_leaf_last(w, xs):
    w = w.detach().requires_grad_(True)
    for x in xs:
        w = (w - 0.1 * grad(energy(w, x), w)[0]).detach().requires_grad_(True)
    return w


@torch.no_grad()
def sampler(w, xs):
    w, path = w * 1, []
    for x in xs:
        with torch.enable_grad():
            w.requires_grad_()
            (g,) = grad(energy(w, x), w)
        w = w - 0.1 * g
        path.append(w.clone())
    return torch.stack(path)


def updated_under_no_grad(w, xs):
    z = torch.zeros(3, dtype=w.dtype, requires_grad=True)
    for x in xs:
        (g,) = grad(energy(z + w, x), z)
        with torch.no_grad():
            z -= 0.1 * g
    return z


def updated_through_data(w, xs):
    z = torch.autograd.Variable(w.detach().clone(), requires_grad=True)
    for x in xs:
        z.data += grad(energy(z, x), [z], retain_graph=True)[0] * 0.1
    return z.detach()


def rows_as_leaves(w, xs):
    data, total = xs.detach(), 0
    for t in range(len(xs)):
        x = data[t].requires_grad_()
        total = total + grad(energy(w, x), x, create_graph=True)[0]
    return total


def marked_on_every_step(w, xs):
    z, total = torch.ones_like(w), 0
    for x in xs:
        z.requires_grad_()
        total = total + grad(energy(z, x * w), z, create_graph=True)[0]
    return total


def near_a_copy(w, xs):
    z = w.detach() * 1
    start = z * 0.5
    for x in xs:
        z.requires_grad_()
        z = (z - 0.1 * grad(energy(z, x) + (z * start).sum(), z)[0]).detach()
    return z


def used_before_it_is_marked(w, xs):
    z = w.detach() * 1
    for x in xs:
        scale = z.cos()
        z.requires_grad_()
        z = (z - 0.1 * grad(energy(z, x * scale), z)[0]).detach()
    return z


def kept_in_the_graph(w, xs):
    z = torch.ones_like(w)
    for x in xs:
        z = z.requires_grad_()
        z = z - 0.1 * grad(energy(z, x * w), z, create_graph=True)[0]
    return z


def switched_off_again(w, xs):
    z = w.detach() * 1
    for x in xs:
        z.requires_grad_(True)
        (g,) = grad(energy(z, x), z)
        z.requires_grad_(False)
        z = z - 0.1 * g
    return z


def truncated(w, xs):
    h, total = w * 2, 0
    for t, x in enumerate(xs):
        h = torch.tanh(h * w + x)
        total = total + h
        if t % 3 == 2:
            h.detach_()
    return total, h


def detached_on_every_step(w, xs):
    first = h = w * 2
    for x in xs:
        h.detach_()
        h = torch.tanh(h * w + x)
    return h + first


@pytest.mark.parametrize(
    **named(
        *(detached_first, detached_last, made_a_leaf_last, sampler, updated_under_no_grad),
        *(updated_through_data, rows_as_leaves, marked_on_every_step, near_a_copy),
        *(used_before_it_is_marked, kept_in_the_graph, switched_off_again, truncated),
        detached_on_every_step,
    )
)
def test_the_loop_stays_a_loop(fn):
    REFERENCE.agree(fn, arguments())
    assert not lost_loops(fn, *arguments())


@pytest.mark.slow_kernels
def test_a_sampler_is_one_kernel_with_nothing_peeled(target):
    target.agree(sampler, arguments(requires_grad=False))
    report = target.explain(sampler, *arguments(requires_grad=False))
    assert "before the loop" not in str(report)
    assert target.name == "reference" or [x.schedule for x in report.schedules] == ["resident"]


def a_view_keeps_its_history(w, xs):
    h = w * xs[0]
    head = h[:2]
    h.detach_()
    h += 1
    return h * w, head.detach() * w[:2]


def a_view_outlives_the_history(w, xs):
    h = w * xs[0]
    head = h[:2]
    return h.detach_() * w, head * 2


def an_item_is_detached_too(w, xs):
    h, hs = w * 1, []
    for x in xs[:3]:
        h.detach_()
        h = torch.tanh(h * w + x)
        hs.append(h)
    return torch.stack(hs)


def the_last_item_is_detached_too(w, xs):
    hs = []
    for x in xs[:3]:
        w = torch.tanh(w + x)
        hs.append(w)
    w.detach_()
    return torch.stack(hs)


def earlier_uses_have_no_history(w, xs):
    z = w.detach() * 2
    before, head = z.sin(), z[:1]
    z.requires_grad_()
    return grad((before * z * head.detach()).sum(), z)


def frozen_for_a_while(w, xs):
    w.requires_grad = False
    y = w * xs[0]
    w.requires_grad = True
    return y, w * xs[1]


@pytest.mark.parametrize(
    **named(
        *(a_view_keeps_its_history, a_view_outlives_the_history, an_item_is_detached_too),
        *(the_last_item_is_detached_too, earlier_uses_have_no_history, frozen_for_a_while),
    )
)
def test_other_names_see_what_they_do_eagerly(fn):
    REFERENCE.agree(fn, arguments())


def marks_an_input(x, w):
    before = x * w
    x.requires_grad_()
    return before * x


def marks_an_input_in_a_loop(x, w):
    for _ in range(10):
        x.requires_grad_()
        x = x - 0.1 * grad(energy(x, w), x, create_graph=True)[0]
    return x


def marks_an_input_for_a_while(x, w):
    (g,) = grad(energy(x.requires_grad_(), w), x)
    return x.detach_() * g * w


def detaches_an_input(x, w):
    before = w * 3
    w.detach_()
    return before * w + x


def detaches_an_input_in_a_loop(x, w):
    scale = w * 0.3
    for _ in range(10):
        w.detach_()
        w = torch.tanh(w * scale + x)
    return w


@pytest.mark.parametrize(
    **named(
        *(marks_an_input, marks_an_input_in_a_loop, marks_an_input_for_a_while),
        *(detaches_an_input, detaches_an_input_in_a_loop),
    )
)
def test_the_caller_sees_the_change(fn):
    def observed(fn):
        x, source = torch.arange(3.0), torch.linspace(1, 2, 3).requires_grad_()
        fn(x, w := source * 2).sum().backward()
        return x.requires_grad, x.grad, w.requires_grad, source.grad

    compiled = REFERENCE.compile(fn)
    for _ in range(2):
        torch.testing.assert_close(observed(compiled), observed(fn))


@pytest.mark.slow
def test_a_returned_leaf_is_a_leaf():
    z = REFERENCE.compile(updated_under_no_grad)(*arguments())
    z.sum().backward()
    assert z.is_leaf and z.grad.tolist() == [1, 1, 1]


@pytest.mark.parametrize("make", [Variable, torch.nn.Parameter])
def test_a_leaf_from_a_constructor(make):
    def fn(w, xs):
        z = make(w, requires_grad=True)
        (z * xs[0].detach()).sin().sum().backward()
        new = make(xs[1], requires_grad=True), make(w, requires_grad=False)
        return z.grad, make(torch.ones(3), requires_grad=True) * 2, *new

    args = arguments()
    for found, expected in zip(REFERENCE.compile(fn)(*args), fn(*args), strict=True):
        torch.testing.assert_close(found, expected)
        assert type(found) is type(expected)
        assert (found.requires_grad, found.is_leaf) == (expected.requires_grad, expected.is_leaf)


def test_a_leaf_that_another_result_depends_on_is_refused():
    def fn(x):
        z = (x * 2).requires_grad_()
        return z, z.sin()

    with pytest.raises(tritongrad.CaptureError, match="made require grad"):
        REFERENCE.compile(fn)(rand(3).detach())


@pytest.mark.slow
def test_a_write_that_a_later_gradient_would_see_is_refused():
    def fn(w, xs):
        z = xs[0].detach().clone()
        y, total = (z * w).sum(), 0
        for _ in xs:
            total = total + grad(y, w, retain_graph=True)[0]
            z.data += 1
        return total

    with pytest.raises(tritongrad.CaptureError, match=r"through \.data"):
        REFERENCE.compile(fn)(*arguments(3))
