"""Python runs no op to store an item or to fetch it, so grad mode does not change its history."""

import pytest
import torch

from support.targets import Target, rand

REFERENCE = Target("reference")
LENGTH = 12


def states(xs, w):
    return [(x * w).sin() for x in xs]


def indexed(xs, w):
    hs = states(xs, w)
    with torch.no_grad():
        picked = hs[3], hs[-1], hs[2:][1]
    return sum(picked)


def chosen_by_the_data(xs, w):
    hs = states(xs, w)
    with torch.no_grad():
        return hs[torch.stack(hs).sum(1).argmax()]


def chosen_in_a_loop(xs, w):
    hs = states(xs, w)
    best = hs[0]
    with torch.no_grad():
        for h in hs:
            if h.sum() > best.sum():
                best = h
    return best


def filtered(xs, w):
    hs = states(xs, w)
    with torch.no_grad():
        hs = [h for h in reversed(hs) if h.sum() > 0]
    return torch.stack(hs)


def appended(xs, w):
    h, hs = w, []
    with torch.no_grad():
        for x in xs:
            with torch.enable_grad():
                h = (h + x).sin()
            hs += [h, h * 2]
    return torch.stack(hs)


def rows_made_with_gradients(xs, w):
    total, rows = w, xs.unbind()
    with torch.no_grad():
        for x in rows:
            with torch.enable_grad():
                total = total + x * w
    return total


def rows_made_without(xs, w):
    total, last = w, None
    with torch.no_grad():
        for x in xs:
            if last is None:
                torch.set_grad_enabled(True)
            total, last = total + x * w, x
    return total


PROGRAMS = [indexed, chosen_by_the_data, chosen_in_a_loop, filtered, appended]
PROGRAMS += [rows_made_with_gradients, rows_made_without]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_an_item_keeps_its_history(program):
    args = rand(LENGTH, 3), rand(3)
    REFERENCE.agree(program, args, order=1)
    assert not REFERENCE.explain(program, *args).unrolled


def test_a_returned_list_starts_with_the_very_argument():
    def fn(xs, h):
        hs = [h]
        for x in xs:
            hs.append((hs[-1] + x).sin())
        return hs

    xs, h = rand(LENGTH, 3), rand(3)
    REFERENCE.agree(fn, (xs, h), order=1)
    with torch.no_grad():
        first, *others = REFERENCE.compile(fn)(xs, h)
    assert first is h and len(others) == LENGTH and not any(x.requires_grad for x in others)
