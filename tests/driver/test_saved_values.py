"""Writes that autograd does not see, to memory that backward reads."""

import gc
import weakref

import pytest
import torch
from torch import nn

from support.targets import Target, rand
from tritongrad import CaptureError

REFERENCE = Target("reference")


def keeps_its_loop(fn, *args):
    REFERENCE.agree(fn, args)
    report = REFERENCE.explain(fn, *args)
    assert not report.unrolled and " scan " in report.stages["capture"]


@pytest.mark.parametrize("op", [torch.tanh, torch.sigmoid, torch.exp, torch.sqrt, torch.relu])
def test_an_op_that_saves_its_result_sees_the_write(op):
    def fn(xs, w):
        h = torch.ones_like(xs[0])
        for x in xs:
            h = op((h @ w + x).abs() + 0.1)
            h.data.clamp_(max=0.7)
            h.data[0].sub_(0.65)
        return h

    keeps_its_loop(fn, rand(4, 2, 3), rand(3, 3))


def test_a_write_to_the_last_trips_result_is_unrolled():
    def fn(x, w):
        x = x.clone()
        for _ in range(10):
            x.data.clamp_(-0.5, 0.5)
            x = (x + w).tanh()
        return x

    REFERENCE.agree(fn, args := (rand(3), rand(3)))
    assert "through .data" in REFERENCE.explain(fn, *args).unrolled[0][1]


def test_capture_leaves_nothing_with_autograd():
    def call(x):
        REFERENCE.compile(torch.sin)(x)
        return weakref.ref(x)

    reference = call(rand(3))
    gc.collect()
    assert reference() is None


def _an_operand(x, w):
    y = x * w
    w.data.mul_(2)
    return y


def _through_a_view_of_data(x, w):
    y = x * w[:2].sum() * w
    w.data.detach()[1:].zero_()
    return y


def _after_a_use(x, w):
    y = x.tanh()
    z = y + w
    y.data.mul_(2)
    return y + z


def _in_a_branch(x, w):
    y = (x + w).tanh()
    if x.sum() > 0:
        y.data.mul_(2)
    return y


class Saves(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, in_attribute):
        y = x * w
        ctx.w = w if in_attribute else None
        ctx.save_for_backward(None if in_attribute else y)
        return y

    @staticmethod
    def backward(ctx, g):
        return g * (ctx.saved_tensors[0] if ctx.w is None else ctx.w), None, None


def _of_a_custom_function(x, w):
    y = Saves.apply(x, w.detach(), False)
    y.data.mul_(2)
    return y


def _an_attribute_of_the_context(x, w):
    scale, total = w.detach().clone(), 0 * x
    for _ in range(10):
        scale.mul_(2)
        total = total + Saves.apply(x, scale, True)
    return total


@pytest.mark.parametrize(
    "fn",
    [
        *(_an_operand, _through_a_view_of_data, _after_a_use, _in_a_branch),
        *(_of_a_custom_function, _an_attribute_of_the_context),
    ],
)
def test_any_other_write_to_what_backward_reads_is_refused(fn):
    with pytest.raises(CaptureError, match=r"changes a tensor that an earlier.*\n.*_\("):
        REFERENCE.compile(fn)(rand(3), rand(3))


def test_a_weight_may_be_clamped_on_every_trip():
    def fn(xs, w):
        h = xs[0]
        for x in xs:
            w.data.clamp_(-0.5, 0.5)
            h = torch.tanh(h @ w.T + x)
        return h

    keeps_its_loop(fn, rand(4, 2, 3), rand(3, 3))


class Quantizer(nn.Module):
    """The distances save the codebook, but no gradient passes through them."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(5, 3, dtype=torch.float64))

    def forward(self, xs):
        ys = []
        for x in xs:
            nearest = nn.functional.embedding((x @ self.codes.T).argmax(1), self.codes)
            self.codes.data.mul_(0.9).add_(x.mean(0), alpha=0.1)
            ys.append(x + (nearest - x).detach())
        (out := torch.stack(ys)).data.clamp_(-1, 1)
        return out


def test_a_save_that_no_gradient_needs_is_no_obstacle():
    def hebbian(xs, w):
        h = xs[0]
        for x in xs:
            h = torch.tanh(w @ h + x)
            w.data.add_(0.1 * h.outer(h))
        return h

    keeps_its_loop(Quantizer(), rand(4, 2, 3))
    keeps_its_loop(hebbian, rand(4, 3).detach(), rand(3, 3).detach())


@pytest.mark.parametrize("axis", [0, 1])
def test_a_write_may_go_beside_what_is_saved(axis):
    def fill(w, back):
        history, total = torch.ones(4, 4, dtype=w.dtype), 0 * w
        for t in range(1, 4):
            total = total + history.select(axis, t - 1) * w
            history.data.select(axis, t - back).copy_(total)
        return total

    REFERENCE.agree(fill, (rand(4), 0))
    with pytest.raises(CaptureError, match=r"through \.data"):
        REFERENCE.compile(fill)(rand(4), 2)
