"""A refusal quotes the line that is at fault, and its remedy fits the cause."""

import random

import numpy as np
import pytest
import torch

import tritongrad
from support.targets import Target


def sorts_a_loops_list(xs):
    sums = []
    while xs.sum() > 1:
        sums.append((xs := xs / 2).sum())
    return sorted(sums, key=id)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda xs: xs[random.sample(range(3), 2)], r"Python's random.*\n.*random\.sample"),
        (lambda xs: xs[np.random.permutation(3)], r"NumPy's random.*\n.*np\.random\.permutation"),
        (lambda xs: xs.sum((xs > 0).any().long() - 1), r"\n.*xs\.sum.*\nTorch needs this argument"),
        (sorts_a_loops_list, r"calling `sorted` on a list.*\n.*return sorted"),
    ],
)
def test_the_message(fn, message):
    with pytest.raises(tritongrad.CaptureError, match=message):
        Target("reference").compile(fn)(torch.ones(3))
