"""Takes a workaround for one of Triton's faults out, so that the fuzzer can be seen to find it."""

from unittest import mock

from tritongrad.compat.triton import triton_faults


def _unchanged(text, rank=None):
    return text


def _only_for_matrices(operand, rank):
    """Or else it would hide the products of three axes too."""
    return f"opaque({operand})" if rank == 2 else operand


WORKAROUNDS = {
    "loop_start": {"loop_start": _unchanged, "wrong_carries": lambda *args: None},
    "reduced_load": {"reduced_load": _unchanged},
    "signed_dividend": {"signed_dividend": _unchanged},
    "reduced_product": {"reduced_product": _unchanged, "reduced_load": _only_for_matrices},
}


def without(name):
    return mock.patch.multiple(triton_faults, **WORKAROUNDS[name])
