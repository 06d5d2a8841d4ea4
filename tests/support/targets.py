"""One compile target, with the checks that most tests make on it."""

import contextlib
from dataclasses import dataclass

import pytest
import torch

import tritongrad
from support import oracle
from tritongrad.tuning import Tuning

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
NEEDS_TORCHSCRIPT = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has removed jit.script and jit.trace"
)


@dataclass(frozen=True)
class Target:
    name: str

    def compile(self, fn, **options):
        return tritongrad.compile(fn, target=self.name, fullgraph=True, **options)

    def explain(self, fn, *args, **kwargs):
        return tritongrad.explain(self.compile(fn), *args, **kwargs)

    def agree(self, fn, *calls, plain=None, **options):
        """`fn`, compiled, matches eager PyTorch running `plain`, or else `fn` itself."""
        compile = self.compile if plain is None else lambda _: self.compile(fn)
        oracle.agree(compile, plain or fn, *calls, **options)

    def gradcheck(self, fn, *args):
        """The whole Jacobian on the reference target, and a random projection elsewhere."""
        fast = self.name != "reference"
        assert torch.autograd.gradcheck(self.compile(fn), args, fast_mode=fast, nondet_tol=1e-12)


TRITON = Target("triton")
# With this, a loop of few rows gets the tiles that many rows would, and no layout by thread.
NOT_BY_THREAD = Tuning(gpu_min_thread_matrix_lanes=2**30)


@contextlib.contextmanager
def allowing_tf32(is_allowed=True):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if is_allowed else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def rand(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def leaf(values, dtype=torch.float64):
    return torch.tensor(values, dtype=dtype, requires_grad=True)
