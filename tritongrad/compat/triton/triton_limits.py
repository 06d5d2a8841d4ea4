"""Which loads Triton's pipeliner issues ahead, from 3.6 to 3.9. It leaves the others in silence.

tests/compat/test_triton_limits.py checks each answer against the compiler. This module does not
import Triton.
"""

from __future__ import annotations

from tritongrad.ir import kernel

_LEAST_COPY_BYTES = 4  # of `cp.async`


def pipelines_loop(loop: kernel.Repeat) -> bool:
    """Triton 3.6 does pipeline a loop with an assertion, but every version gets one kernel."""
    obstacles = kernel.Barrier | kernel.Assert | kernel.Repeat
    return not any(isinstance(s, obstacles) for s in kernel.walk(loop.body))


def pipelines_load(load: kernel.Load, threads: int) -> bool:
    """Narrow elements are copied only if a thread has several neighbours, which are aligned."""
    address, tile = load.address, load.result
    needed = _LEAST_COPY_BYTES // tile.dtype.itemsize
    if needed <= 1:
        return True
    along_rows = [x for x, stride in address.terms if stride == 1]
    if len(along_rows) != 1 or len(along_rows[0].axes) != 1 or tile.size < needed * threads:
        return False
    (axis,), strides = along_rows[0].axes, (x for _, x in address.terms if x != 1)
    return all(n % needed == 0 for n in (axis.block, axis.extent or 1, address.offset, *strides))
