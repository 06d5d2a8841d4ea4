"""Fake CUDA tensors, which let a test capture and plan for a GPU where there is none."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

_REASON = "fake CUDA tensors need a build of torch with CUDA"
needs_cuda_build = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason=_REASON)


def skip_without_cuda_build():
    """For a helper that many tests call."""
    if not torch.backends.cuda.is_built():
        pytest.skip(_REASON)


def fake_cuda(*shape, dtype=torch.float32, requires_grad=True):
    with FakeTensorMode():
        x = torch.empty(shape, dtype=dtype, device="cuda")
    return x.requires_grad_(requires_grad and dtype.is_floating_point)
