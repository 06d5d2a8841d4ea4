"""A variable that is None until a tensor decides otherwise."""

import pytest
import torch
from fuzz.captures import watching
from torch import nn

import tritongrad
from support.oracle import agree


def calls():
    """Something is found in the first call, and nothing in the second."""
    w = nn.Parameter(torch.rand(3) + 0.5)
    return [(torch.randn(12, 3) + shift, w) for shift in (0, -9)]


def returned(xs, w):
    best, place = 0.0, None
    for i, x in enumerate(xs):
        if (score := (x * w).sum()) > best:
            best, place = score, (i, x * w)
    return best * w, place


def checked_after_the_loop(xs, w):
    found = None
    for x in xs:
        if x.sum() > 0:
            found = x * w, x.max()
    if found is not None:
        return torch.mul(*found)
    return w * 2


def checked_in_the_loop(xs, w):
    last, total = None, w * 0
    for x in xs:
        if last is not None and last.sum() > 0:
            total = total + torch.tanh(last)
        if x[0] > 0:
            last = x * w
        elif x[1] > 1:
            last = None
    return total


def checked_for_truth(xs, w):
    position = None
    for i, x in enumerate(xs):
        if x[0] > 0:
            position = i
    return xs[position] * w if position else -w


def returns_early_if_none(xs, w):
    found = None
    for x in xs:
        if x.sum() > 0:
            found = x, x * w
    if found is None:
        return w * 3
    first, second = found
    return first * second + found[0]


def set_by_a_while(xs, w):
    h, change = xs[0] * w, None
    while h.max() > 0.01:
        h, change = h / 2, h.sum()
    return h, change


def first_item_starts_the_search(xs, w):
    best = None
    for x in xs:
        if x[0] < 0:
            continue
        if best is None or (x * w).sum() > best[0]:
            best = (x * w).sum(), x
    return w * 1, best


@pytest.mark.parametrize(
    "fn",
    [
        *(returned, checked_after_the_loop, checked_in_the_loop, checked_for_truth),
        *(returns_early_if_none, set_by_a_while, first_item_starts_the_search),
    ],
)
def test_the_loop_carries_whether_it_is_none(target, fn):
    with watching() as seen:
        agree(target.compile, fn, *calls())
    assert all(seen.loops) and not seen.unrolled


def compiled(fn):
    return tritongrad.compile(fn, target="reference", fullgraph=True)


class Search(nn.Module):
    def forward(self, xs, w):
        found = None
        for x in xs:
            if x.sum() > 0:
                found = x * w
        return found


def test_a_module_returns_none():
    some, none = calls()
    search = compiled(Search())
    torch.testing.assert_close(search(*some), Search()(*some))
    assert search(*none) is None


@pytest.mark.parametrize("error", [TypeError, AttributeError])
def test_using_none_raises_as_it_does_eagerly(error):
    def fn(xs, w):
        found = None
        for x in xs:
            if x.sum() > 0:
                found = x * w
        return found[0] if error is TypeError else found.sum()

    some, none = calls()
    agree(compiled, fn, some)
    for run in (fn, compiled(fn)):
        with pytest.raises(error):
            run(*none)


def passed_on(xs, w):
    found = None
    for x in xs:
        if x.sum() > 0:
            found = x
    return nn.functional.linear(xs, w.expand(3, 3), found)


def returned_to_a_caller(xs, w):
    return [Search()(xs, w)].count(None) * w


@pytest.mark.parametrize("fn", [passed_on, returned_to_a_caller])
def test_code_that_could_take_either_is_refused(fn):
    with pytest.raises(tritongrad.CaptureError, match="`found` is None or"):
        compiled(fn)(*calls()[0])
