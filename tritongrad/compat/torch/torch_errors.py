"""Errors that torch raises as a plain RuntimeError, so that only their text tells them apart."""

from __future__ import annotations

# Users search for these words, so our own message for the same mistake has them too.
MODIFIED_IN_PLACE = "modified by an inplace operation"


def is_modified_in_place(error: BaseException | None) -> bool:
    """Whether autograd found that a tensor it had saved was written to afterwards."""
    return MODIFIED_IN_PLACE in str(error)


def is_missing_kernel(error: BaseException | None) -> bool:
    """Whether the operator has no kernel for the device of its operands."""
    return str(error).startswith("Could not run")


def is_unsupported_dtype(error: BaseException | None) -> bool:
    """Whether the operator has a kernel for the device, but not for the dtype."""
    return "not implemented for" in str(error)


def is_scalar_overflow(error: BaseException | None) -> bool:
    """Whether a Python number does not fit the dtype that it must be converted to."""
    return "without overflow" in str(error)


def is_not_broadcastable(error: BaseException | None) -> bool:
    """Whether `sum_to_size` was given a shape that does not broadcast to the tensor's."""
    return "expandable" in str(error)


def is_read_of_fake_memory(error: BaseException | None) -> bool:
    """Whether native code went past the dispatcher, and tried to read a fake tensor's values."""
    return "its data is not allocated" in str(error)


def is_transform_under_hooks(error: BaseException | None) -> bool:
    """Whether a `torch.func` transform was started while saved-tensor hooks were set."""
    return "don't yet support saved tensor hooks" in str(error)
