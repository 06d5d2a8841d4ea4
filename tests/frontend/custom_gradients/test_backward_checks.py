"""An `assert` or a `raise` that a tensor decides, inside a custom backward."""

import pytest
import torch

import tritongrad


class Checked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        assert gradient.isfinite().all(), "the gradient is not finite"
        if gradient.max() > 10:
            raise ValueError(f"the gradient is {gradient.max().item():.1f}")
        return 2 * gradient


@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_backward_raises_only_if_its_check_fails(name):
    fn = tritongrad.compile(lambda x: Checked.apply(x), target=name, fullgraph=True)
    x = torch.ones(3, requires_grad=True)
    assert torch.autograd.grad(fn(x), x, torch.ones(3))[0].tolist() == [2, 2, 2]
    with pytest.raises(AssertionError, match="the gradient is not finite"):
        fn(x).backward(torch.full((3,), torch.nan))
    with pytest.raises(ValueError, match="a check in a custom backward"):
        fn(x).backward(torch.full((3,), 11.0))
