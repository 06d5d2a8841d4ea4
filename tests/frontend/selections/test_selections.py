"""Masks and slices whose size the data decides."""

import math

import pytest
import torch
import torch.nn.functional as F

import tritongrad
from support import oracle
from support.samples.selections import MASKED, SLICED, STRAIGHT
from support.targets import Target, leaf, rand

REFERENCE = Target("reference")
PROGRAMS = MASKED | SLICED | STRAIGHT
QUICK = "linear_layer", "loops_over_a_slice", "returns_selections"


def calls(lengths=(6, 0, 1, 15, -2), steps=10, batch=3):
    return [(rand(steps, batch, 4), rand(4, 4), torch.tensor(n)) for n in lengths]


def quick_if(names, quick):
    return [x if x in quick else pytest.param(x, marks=pytest.mark.slow) for x in names]


@pytest.mark.parametrize("name", quick_if(PROGRAMS, QUICK))
def test_it_matches_eager_and_stays_a_loop(name):
    compiled = REFERENCE.compile(PROGRAMS[name])
    oracle.agree(lambda _: compiled, PROGRAMS[name], *calls())
    assert not compiled.preview(calls()[0], {})[0].unrolled


@pytest.mark.slow
@pytest.mark.parametrize("name", ["makes_nans_of_other_rows", "only_if_any", "reduces_a_slice"])
def test_second_derivatives_and_other_sizes(name):
    REFERENCE.agree(PROGRAMS[name], *calls([6]), *calls([3], steps=11, batch=5), order=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gru_cell", "mask_of_elements", "by_where", "selects_twice"])
@pytest.mark.parametrize("machine", ["cpu", "triton:sm_90"])
def test_rows_stay_independent_in_one_kernel_each_way(name, machine):
    xs, w = rand(24, 64, 32, dtype=torch.float32), rand(32, 32, dtype=torch.float32)
    report = Target(machine).explain(PROGRAMS[name], xs, w, torch.tensor(6))
    assert [x.schedule for x in report.schedules] == ["resident"] * 2 and not report.host_reads


@pytest.mark.slow
def test_what_is_in_the_other_rows_reaches_nothing(target):
    def fn(xs, w, labels):
        h, loss = xs[0].new_ones(3, 4), 0
        for x, label in zip(xs, labels, strict=True):
            on = label >= 0
            h[on] = torch.tanh(F.linear(h[on] * x[on], w, w[0]))
            loss = loss + F.cross_entropy(h[on], label[on], reduction="sum")
        return h, loss

    xs, labels = torch.randn(10, 3, 4), torch.randint(4, (10, 3))
    xs[1], xs[2, 0], xs[5:, 2] = math.nan, math.inf, math.nan
    labels[~xs[..., 0].isfinite()] = -7
    target.agree(fn, (xs.requires_grad_(), rand(4, 4, dtype=torch.float32), labels))


def test_a_selected_row_still_raises():
    compiled = REFERENCE.compile(lambda x, i: (x[i[i != 9]].sum(), x[x > 1].max()))
    assert compiled(torch.arange(3.0), torch.tensor([1, 9])) == (1, 2)
    with pytest.raises(IndexError):
        compiled(torch.arange(3.0), torch.tensor([8, 9]))
    with pytest.raises(RuntimeError, match="empty"):
        compiled(torch.zeros(3), torch.tensor([1, 9]))


def test_two_masks_are_not_lined_up():
    with pytest.raises(tritongrad.CaptureError, match="whether these shapes fit"):
        REFERENCE.compile(lambda x: x[x > 0] + x[x < 0])(leaf([1.0, -1.0]))


def test_a_mask_that_has_been_written_is_another_mask():
    def fn(x):
        on = x > 0
        first = x[on]
        on[0] = False
        return first.sum(), x[on].sum()

    REFERENCE.agree(fn, (torch.tensor([1.0, -1.0, 2.0]),))


def test_slices_of_unequal_axes_line_up_while_neither_is_cut_short():
    def fn(x, table, n):
        return (x[:n] * table[:n]).sum() + (x[n : n + 2] * table[:2]).sum()

    REFERENCE.agree(fn, *[(rand(6), rand(9), torch.tensor(n)) for n in (4, 0)])
    with pytest.raises(tritongrad.CaptureError, match="differ in length"):
        REFERENCE.compile(lambda x, y, n: x[:n] * y[:n])(rand(6), rand(9), torch.tensor(7))


def test_an_op_with_no_padded_form_is_refused_in_a_loop():
    def fn(xs):
        h = xs[0]
        while h.sum() < 100:
            h = h + 1 + h[h > 0].sort().values.sum()
        return h

    with pytest.raises(tritongrad.CaptureError, match=r"aten.sort.* cannot take a selection"):
        REFERENCE.compile(fn)(rand(2, 3))


def test_dropout_draws_for_each_selected_element():
    def fn(x, on):
        x = x.clone()
        x[on] = F.dropout(x[on], 0.5)
        return x

    y = REFERENCE.compile(fn)(torch.ones(200, 8), torch.arange(200) % 2 == 0)
    assert (y[1::2] == 1).all() and 300 < (y[::2] == 2).sum() < 500 < 7 * len(y[::2].unique(dim=0))


class Normalized(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(4).double()

    def forward(self, xs, masks):
        h = xs[0]
        for x, on in zip(xs, masks, strict=True):
            h = h.index_put((on,), self.norm(h[on] + x[on]))
        return h, self.norm.running_mean.clone(), self.norm.running_var.clone()


@pytest.mark.parametrize("shape", [(4,), pytest.param((4, 2), marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_training", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_batch_norm_sees_only_the_selected_rows(shape, is_training):
    masks = torch.tensor([[1, 1, 0, 1], [0, 0, 0, 0], [0, 1, 1, 1]] * 3) > 0
    model, args = Normalized().train(is_training), (rand(9, 4, *shape), masks)
    REFERENCE.agree(model, args, args)
    assert not REFERENCE.explain(model, *args).unrolled


def test_batch_norm_cannot_train_on_one_row():
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        REFERENCE.compile(Normalized())(rand(9, 9, 4), torch.eye(9) > 0)
