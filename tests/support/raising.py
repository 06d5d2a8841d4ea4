"""Eager PyTorch as the oracle for errors."""

import contextlib

import pytest

import ptx_run
from tritongrad.ir import check_errors

# On a GPU, a failed check is a device assertion, after which the process cannot use the device.
WITHOUT_A_GPU = pytest.mark.parametrize("target", ["reference", "cpu", "triton"], indirect=True)


@contextlib.contextmanager
def raises(error, match=None):
    """In executed PTX, a failed check is a device assertion whose text names the error."""
    with pytest.raises((error, ptx_run.FailedAssertion), match=match) as caught:
        yield
    if isinstance(caught.value, ptx_run.FailedAssertion):
        assert isinstance(check_errors.failure(str(caught.value)), error)
