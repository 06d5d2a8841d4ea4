"""Every op of the catalogue, against eager PyTorch and finite differences."""

import pytest
import torch

import tritongrad
from support.catalogue import CATALOGUE, sample


def arguments(name, dtype):
    fn, *kinds = CATALOGUE[name]
    return fn, [sample(kind, dtype) for kind in kinds]


@pytest.mark.parametrize("name", CATALOGUE)
def test_values_and_gradients(target, name):
    fn, args = arguments(name, torch.float64)
    target.agree(fn, args)
    target.gradcheck(fn, *args)


@pytest.mark.parametrize("name", CATALOGUE)
def test_nothing_is_left_to_torch(name):
    fn, args = arguments(name, torch.float32)
    report = tritongrad.explain(fn, *args)
    assert not report.externs
    assert report.launches or report.library_calls
