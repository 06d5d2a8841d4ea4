"""The time of Triton kernels on an H100, estimated from their sm_90 machine code, with no GPU.

    print(h100.launch(kernel, programs, *args, num_warps=4))  # any @triton.jit function
    print(h100.record(step))  # all that step() would run; give it `torch.empty` CPU tensors

This is a model, not a measurement. Use it to compare two kernels, and to see what one waits for.
Instructions, barriers, shuffles and registers are counted in the code. Waits, cycles and times are
estimated. It uses nothing of tritongrad's. docs/gpu-speed.md gives its error.

One warp is walked through each loop, in order, until it is steady. An instruction waits for the
scoreboards that it names, and then for its encoded stall count. The warps of a program move in step
and share their multiprocessor's units. Programs on one multiprocessor overlap perfectly. A launch
takes the longest of its latency, its busiest unit's work, its traffic and the starting of its
programs. A *trip* is one iteration of a loop. The model assumes that:

- Every program makes the trips that program 0 makes. A `while`, or a loop whose bound is loaded,
  makes `while_trips`.
- Both sides of a branch run, as when lanes diverge. Slow paths (a division's, an assertion's) do
  not.
- A load goes to an idle DRAM, or to L2 if its buffer is under 4 MB or one program reads it twice
  over. No store is waited for.
- There are no bank conflicts, uncoalesced accesses, or misses of the TLB or the instruction cache.
  A spill hits in L1. TMA and clusters are not modelled.
- A spin on an atomic is one wait for the grid.
"""

from h100.launch_cost import Estimate, launch
from h100.timeline import Timeline, record

__all__ = ["Estimate", "Timeline", "launch", "record"]
