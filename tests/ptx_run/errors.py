"""What executing a kernel can raise."""


class Unsupported(NotImplementedError):
    """The PTX holds something that is not modelled. This says nothing about the kernel."""


class Fault(RuntimeError):
    """The kernel did something that is wrong on a GPU."""


class OutOfBounds(Fault):
    """An access outside the argument tensors, or outside shared or local memory."""


class Misaligned(Fault):
    """An address that is not a multiple of the access's size."""


class Divergence(Fault):
    """Threads that must arrive at one barrier or warp instruction did not."""


class Hang(Fault):
    """Every resident program is spinning, or the budget of instructions ran out."""


class FailedAssertion(Fault, IndexError):
    """`tl.device_assert` failed. It is an IndexError because it is one when interpreted."""


class OrderDependence(Fault):
    """Two legal schedules gave different results: a race, or a read of something never written."""


class OutOfResources(Fault):
    """The kernel needs more shared memory, or more programs at once, than the GPU has room for."""
