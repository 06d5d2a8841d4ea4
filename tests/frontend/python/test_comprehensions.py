"""Comprehensions and generator expressions are loops, or else `explain` says that they are not."""

import functools
import itertools
import math
import runpy

import pytest
import torch

from support.targets import Target, rand

REFERENCE = Target("reference")


def extended(xs):
    ys = [xs[0]]
    ys.extend(torch.tanh(ys[-1] + x) for x in xs)
    return torch.stack(ys)


def counted_until_found(xs):
    seen = torch.zeros(())
    return any(seen.add_(1) > 3 + x[0] for x in xs), seen


LOOPS = {
    "sum": lambda xs: sum(x.sin() for x in xs),
    "a start": lambda xs: sum((x * t for t, x in enumerate(xs) if t % 2), start=xs[0]),
    "a tensor's filter": lambda xs: sum(x.sin() for x in xs if x[0] > 0),
    "two clauses": lambda xs: sum(xs[i] * xs[j] for i in range(len(xs)) for j in range(i)),
    "nested": lambda xs: sum(sum(a * b for b in xs).sin() for a in xs),
    "product": lambda xs: math.prod(x.cos() for x in xs),
    "extremes": lambda xs: max(x.sum() for x in xs) - min(x[0] for x in xs),
    "all": lambda xs: (all(x[0] > -9 for x in xs), all(x[0] > 0 for x in xs)),
    "any stops before the end": lambda xs: any(xs[t, 0] != 0 for t in range(len(xs) + 5)),
    "any has no more effects": counted_until_found,
    "any with no end": lambda xs: any(xs[0, 0] + t > 9 for t in itertools.count()),
    "tuple": lambda xs: torch.stack(tuple(x * 2 for x in xs)),
    "extend": extended,
    "a filtered list": lambda xs: torch.stack([x * 2 for x in xs if x[0] > xs[:, 0].min()]),
    "a sum of lists": lambda xs: sum(([x * 2] for x in xs), [])[3],  # noqa: RUF017
    "a list of pairs": lambda xs: torch.stack([a * b for a in xs for b in xs]),
}


@pytest.mark.parametrize("name", LOOPS)
def test_it_is_a_loop(name):
    REFERENCE.agree(LOOPS[name], (rand(12, 2),), (rand(13, 2),))
    report = REFERENCE.explain(LOOPS[name], rand(12, 2))
    assert not report.unrolled
    assert "scan %" in report.stages["capture"] or "while %" in report.stages["capture"]


def doubled(xs):
    for x in xs:
        yield x * 2


def with_another_sum(xs, sum=next):
    return sum(x for x in xs if x.ndim) + min((x[0] * 2 for x in xs), default=0, key=torch.numel)


UNROLLED = {
    "a dict": lambda xs: {t: x * 2 for t, x in enumerate(xs)}[2],
    "a generator function": lambda xs: sum(doubled(xs)),
    "map": lambda xs: sum(map(torch.sin, xs)),
    "reduce": lambda xs: functools.reduce(torch.add, xs),
    "an index's filter": lambda xs: torch.stack([x * 2 for t, x in enumerate(xs) if t % 2]),
    "closures share their variable": lambda xs: [(lambda: x, x * 2) for x in xs][0][0](),  # noqa: B023, RUF015
    "an unknown call stays lazy": with_another_sum,
}


@pytest.mark.parametrize("name", UNROLLED)
def test_explain_lists_what_is_unrolled(name):
    REFERENCE.agree(UNROLLED[name], (rand(12, 2),))
    ((location, _),) = REFERENCE.explain(UNROLLED[name], rand(12, 2)).unrolled
    assert location.file == __file__


def test_any_and_all_take_no_more_from_an_iterator():
    def fn(xs):
        seen = torch.zeros(())
        is_late = map(lambda x: seen.add_(1) > 3 + x[0], xs)  # noqa: C417
        is_early = (seen.add_(1) < 8 + x[0] for x in xs)
        return any(is_late), all(is_early), any(iter(xs[:, 0] > 9)), seen

    REFERENCE.agree(fn, (rand(12, 2),))


SOURCE = "def fn(xs):\n    h = xs[0]\n    for é in xs:\n        h = h.sin() + é\n    return h\n"


def test_a_latin_1_file_keeps_its_loops(tmp_path):
    (path := tmp_path / "model.py").write_text(f"# coding: latin-1\n{SOURCE}", encoding="latin-1")
    report = REFERENCE.explain(runpy.run_path(str(path))["fn"], rand(12, 2))
    assert "scan %" in report.stages["capture"] and not report.downgrades


def test_explain_lists_a_function_with_no_source():
    exec(SOURCE, scope := {})
    REFERENCE.agree(scope["fn"], (rand(12, 2),))
    ((_, what),) = REFERENCE.explain(scope["fn"], rand(12, 2)).downgrades
    assert "`fn` has no source" in what
