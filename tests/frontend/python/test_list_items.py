"""The items of a loop's list are rows of one tensor. That must not show in what they do."""

import pytest
import torch

from support.targets import Target, rand

REFERENCE = Target("reference")
LENGTH = 12


def states(xs, w):
    return [x * w + 1 for x in xs]


def written_through_the_reverse(xs, w):
    hs = states(xs, w)
    list(reversed(hs))[1].add_(1)
    return torch.stack(hs)


def one_tensor_twice(xs, w):
    hs = []
    for x in xs:
        h = x + w
        hs += [h, h]
    hs[0].add_(1)
    return torch.stack(hs)


def an_outer_tensor_on_each_trip(xs, w):
    outer, total, hs = w + 1, w, []
    for x in xs:
        total = total + x
        hs.append(outer)
    hs[0].add_(1)
    return torch.stack(hs) * total


def layout_of_an_item(xs, w):
    hs = [torch.outer(x, w).t() for x in xs]
    return torch.stack(hs) * (2 if hs[1].is_contiguous() else 3)


def history_of_an_item(xs, w):
    hs = [w.detach()]
    for x in xs:
        hs.append(x * w)
    return torch.stack(hs) * (2 if hs[0].requires_grad else 3) * (5 if hs[1].requires_grad else 7)


def history_of_each_other_item(xs, w):
    hs = []
    for x in xs:
        hs += [x * w, x.detach()]
    return torch.stack(hs) * (2 if hs[1].requires_grad else 3)


PROGRAMS = [written_through_the_reverse, one_tensor_twice, an_outer_tensor_on_each_trip]
PROGRAMS += [layout_of_an_item, history_of_an_item, history_of_each_other_item]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_an_item_is_the_tensor_that_was_appended(program):
    REFERENCE.agree(program, (rand(LENGTH, 3), rand(3)), order=1)


def test_a_write_to_an_item_that_its_trip_made_keeps_the_loop():
    def fn(xs, w):
        hs = states(xs, w)
        hs[3].add_(1)
        return torch.stack(hs)

    args = rand(LENGTH, 3), rand(3)
    REFERENCE.agree(fn, args, order=1)
    assert not REFERENCE.explain(fn, *args).unrolled


def test_autocast_does_not_apply_to_storing_an_item():
    def fn(xs, h):
        with torch.autocast("cpu", torch.bfloat16):
            hs = [h]
            for x in xs:
                hs.append(hs[-1] + x)
            return hs[5], hs[-1]

    args = torch.ones(LENGTH, 3).half(), torch.ones(3).half()
    torch.testing.assert_close(REFERENCE.compile(fn)(*args), fn(*args), rtol=0, atol=0)
    assert not REFERENCE.explain(fn, *args).unrolled
