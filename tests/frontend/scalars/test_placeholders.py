"""Any code that meets a loop's index, a symbolic size or a loop's list sees what eager shows it."""

import collections
import dataclasses
import datetime
import decimal
import functools
import json
import numbers

import numpy as np
import pytest
import torch

from support.targets import Target, rand
from tritongrad import CaptureError

REFERENCE = Target("reference")


@dataclasses.dataclass
class Box:
    held: object

    def __post_init__(self):
        self.is_int = type(self.held) is int

    @property
    def count(self):
        return len(self.held)

    def __iter__(self):
        for item in self.held:  # noqa: UP028
            yield item


def without_source(text):
    return eval(text, {"torch": torch})


def matched(x):
    match x:
        case (True, _):
            return 1
        case Box(held=[_]):
            return 2
    return 3


@functools.singledispatch
def kind(_):
    return 1


kind.register(int, lambda _: 2)
kind.register(torch.Tensor, lambda _: 3)

KEEP_A_NUMBER = {
    "an abstract class": lambda n: isinstance(n, numbers.Integral),
    "NumPy's probe": lambda n: np.isscalar(n),
    "a constructor": lambda n: Box(n).is_int,
    "its class": lambda n: len(n.__class__.__name__),
    "a tensor's attribute": lambda n: 1 + hasattr(n, "shape"),
}
NEED_A_NUMBER = {
    "text": lambda n: float(f"{n}") + len(repr([n])),
    "a key": lambda n: {1: 5, 11: 7}.get(n, 0),
    "JSON": lambda n: len(json.dumps([n])),
    "a native class": lambda n: float(decimal.Decimal(n)) + datetime.timedelta(n).days,
    "a method": lambda n: n.bit_length(),
    "a match": lambda n: matched((n > 3, 0)),
    "no source": without_source("lambda n: len(type(n).__name__)"),
}


def of_an_index(probe):
    def fn(xs):
        h = xs[0]
        for t in range(len(xs)):
            h = 0.5 * h + xs[t] * probe(t)
        return h

    return fn


@pytest.mark.parametrize("name", KEEP_A_NUMBER | NEED_A_NUMBER)
def test_an_index_and_a_size_are_ints(name):
    probe = (KEEP_A_NUMBER | NEED_A_NUMBER)[name]
    REFERENCE.agree(of_an_index(probe), (rand(6, 2),))
    REFERENCE.agree(lambda xs: xs * probe(len(xs)), *((rand(n),) for n in (9, 10, 11)))
    is_unrolled = bool(REFERENCE.explain(of_an_index(probe), rand(6, 2)).unrolled)
    assert is_unrolled == (name in NEED_A_NUMBER)


def test_a_shape_prints_as_its_numbers():
    REFERENCE.agree(lambda x: (x * 2, f"{x.shape} {x.stride()}"), (rand(2, 3),), (rand(4, 5),))


def test_an_index_as_a_bound_takes_no_share_of_the_gradient():
    def fn(xs):
        return sum(x.clamp(min=t) + x.clamp_max(t) + x.clip(-t, t) for t, x in enumerate(xs))

    REFERENCE.agree(fn, (torch.arange(12.0).double().requires_grad_(),))


OF_A_LIST = {
    "a property": lambda ys: Box(ys).count,
    "a generator": lambda ys: sum(1 for _ in Box(ys)),
    "a match": lambda ys: matched(Box(ys)),
    "a native class": lambda ys: len(collections.deque(ys, 3)),
    "no source": lambda ys, count=without_source("lambda box: len(box.held)"): count(Box(ys)),  # noqa: B008
}


@pytest.mark.parametrize("name", OF_A_LIST)
def test_a_loops_list_has_all_its_items(name):
    REFERENCE.agree(lambda xs: xs * OF_A_LIST[name]([x * 2 for x in xs]), (rand(6, 2),))


def test_a_traced_tensor_is_a_tensor():
    def fn(x):
        y = x * 2
        return y * kind(y), type(y) is torch.Tensor, y.__class__.__name__

    REFERENCE.agree(fn, (rand(3),))


def test_code_with_no_source_may_not_compare_a_tensors_class():
    with pytest.raises(CaptureError, match="the class of a placeholder"):
        REFERENCE.compile(without_source("lambda x: x * (type(x + 1) is torch.Tensor)"))(rand(3))
    harmless = "lambda x: x * 2 if isinstance(x, torch.Tensor) else type(x)"
    REFERENCE.agree(without_source(harmless), (rand(3),))
