"""After a graph break, a loop stays in Python if the call could tell its results from eager's."""

import pytest
import torch
from torch import nn

import tritongrad
from support import oracle
from support.samples.broken_programs import cell, note
from support.targets import rand
from tritongrad.driver.graph import Graph

pytestmark = pytest.mark.filterwarnings("ignore::tritongrad.FallbackWarning")


def states(xs):
    h, hs = xs[0], []
    for x in xs:
        h = cell(h, x)
        hs.append(h)
    return h, hs


def gated(xs):
    h = c = xs[0]
    for x in xs:
        c = 0.5 * c + h * x
        h = c.tanh()
    return h, c


def clear(x):
    x.zero_()


@tritongrad.disable
def gradient(y, x):
    return torch.autograd.grad(y.sum(), x, retain_graph=True)[0]


def first_two(x):
    return x[:2]


def clip(x):
    x.register_hook(lambda g: g.clamp(-0.1, 0.1))


def keep(x):
    x.retain_grad()


def write_in_the_caller(xs):
    h, hs = states(xs.detach())
    return nn.ReLU(inplace=True)(h), torch.stack(hs)


def write_in_inference_mode(xs):
    with torch.inference_mode():
        return write_in_the_caller(-xs.abs())[1].tolist()


def write_before_the_stack(xs):
    h, hs = xs[0].detach(), []
    for x in xs.detach():
        h = cell(h, x)
        hs.append(h)
    clear(h)
    return torch.stack(hs)


def write_to_what_a_result_views(xs):
    xs, total = xs.detach().clone(), 0
    for x in xs:
        total = total + x
    clear(xs)
    return total + x


def write_after_no_iteration(xs):
    h = first = xs[0].detach().clone()
    while h.sum() > 1000:
        h = h / 2
    h += 1
    return first


def write_by_numpy(xs):
    h, hs = states(xs.detach())
    h.numpy()[0] = 0
    return hs[-1]


def write_to_an_item_of_a_comprehension(xs):
    xs = xs.detach().clone()
    rows = [first_two(x) for x in xs]
    clear(rows[2])
    return xs


class Remembers(nn.Module):
    def forward(self, xs):
        h = xs[0]
        for x in xs:
            self.h = h = cell(h, x)
        return h


def write_that_reaches_an_attribute(xs):
    clear((module := Remembers())(xs.detach()))
    return module.h


def gradient_by_a_state(xs):
    h, hs = states(xs)
    return gradient(h + hs[2], hs[2])


def gradient_by_the_other_carry(xs):
    h, c = gated(xs)
    return gradient(h + c, c)


def hooks_on_states(xs):
    h, hs = states(xs)
    [*map(clip, hs)]
    return h


def retained_gradient(xs):
    h, hs = states(xs.detach().requires_grad_())
    keep(hs[2])
    (h + hs[2]).sum().backward()
    return hs[2].grad


def backward_for_each_result(xs):
    xs, losses = xs.detach().requires_grad_(), []
    for t in range(len(xs)):
        losses.append(xs[t].sin().sum())
    [*map(torch.Tensor.backward, losses)]
    return xs.grad


def list_of_new_leaves(xs):
    weights = [x.detach().clone().requires_grad_() for x in xs]
    (weights[1] * weights[2]).sum().backward()
    return weights[2].grad, weights[0].grad is None


def after_a_break(fn):
    def call(xs):
        note()
        return fn(xs)

    return call


QUICK = write_in_the_caller, gradient_by_a_state
SLOW = (
    *(write_in_inference_mode, write_before_the_stack, write_to_what_a_result_views),
    *(write_after_no_iteration, write_that_reaches_an_attribute, gradient_by_the_other_carry),
    *(write_by_numpy, write_to_an_item_of_a_comprehension),
    *(hooks_on_states, retained_gradient, backward_for_each_result, list_of_new_leaves),
)


@pytest.mark.parametrize("fn", [*QUICK, *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW)])
def test_a_use_that_the_source_does_not_show_agrees_with_eager(fn):
    compiled = tritongrad.compile(fn := after_a_break(fn), target="reference")
    oracle.agree(lambda _: compiled, fn, *([rand(6, 3)] for _ in range(3)))
    assert not compiled.has_compiled_loops


@pytest.mark.slow
def test_explain_says_why():
    report = tritongrad.explain(after_a_break(write_in_the_caller), rand(6, 3))
    assert not report.schedules and "writes in place" in report.unrolled[0][1]


@pytest.fixture
def runs(monkeypatch):
    found, run = [], Graph.__call__
    monkeypatch.setattr(Graph, "__call__", lambda *args: found.append(1) or run(*args))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("visits, counts", [(1, [0, 1]), (10, [2, 12])])
def test_a_training_step_is_compiled_after_its_rehearsal(runs, visits, counts):
    def step(xs):
        for _ in range(visits):
            note()
            h, hs = states(xs)
            (h + hs[2]).sum().backward()

    compiled, xs, seen = tritongrad.compile(step, target="reference"), rand(6, 3), []
    for _ in counts:
        compiled(xs)
        seen.append(len(runs))
    assert seen == counts


@pytest.mark.slow
def test_a_seed_gives_the_first_call_the_same_draws_as_the_second():
    def noisy(xs):
        h = c = xs[0]
        for x in xs:
            c = c + torch.randn_like(x)
            h = cell(h, c)
        return h, c

    compiled, xs = tritongrad.compile(after_a_break(noisy), target="reference"), rand(6, 3)
    first, second = ((torch.manual_seed(0), compiled(xs))[1] for _ in range(2))
    torch.testing.assert_close(first, second)
    assert compiled.has_compiled_loops
