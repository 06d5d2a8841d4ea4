"""From a function to a host program whose kernels the target accepts.

    repeat:
        rewrite each loop for its current plan
        build the host program and its kernels      a loop that does not fit takes its next plan
        have the target compile the kernels         so does the first loop that is rejected

Each loop's list of plans ends in a host loop, so this ends. Usually it goes round once.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

from tritongrad.ir import Function, host, verify
from tritongrad.ir.host import ArgumentKind
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.lower.host.cpu_matmul import own_matmuls
from tritongrad.passes.lower.host.host_program import HostBuilder
from tritongrad.passes.lower.host.joint_reads import read_with_counts
from tritongrad.passes.lower.host.memory_plan import plan_memory
from tritongrad.passes.lower.host.replayed_loops import replay_loops
from tritongrad.passes.lower.machine.cpu import Cpu
from tritongrad.passes.lower.machine.gpu import Gpu
from tritongrad.passes.lower.machine.model import Machine
from tritongrad.passes.lower.pipelining.pipeliner import pipeline_loops
from tritongrad.passes.lower.scheduling.plan import Rejection
from tritongrad.passes.lower.scheduling.search import PlanSearch, untagged
from tritongrad.passes.lower.scheduling.straight_line import TileFallbacks


def lower(
    function: Function,
    kinds: Sequence[ArgumentKind],
    machine: Machine,
    after: Callable[[str, Function], Function],
    may_not_end: bool = True,
    read: Collection[int] = (),
    check: Callable[[host.Program], Iterable[Rejection]] = lambda program: (),
    ranks: Sequence[int] = (),
) -> host.Program:
    """Lower `function` for arguments of these `kinds`. Raises `NoPlanLeft` if that is impossible.

    function: the output of `pipeline.LEGALIZE`.
    after: verifies and records the function with its loops rewritten for their plans.
    may_not_end: whether a `while` may be endless, so that Ctrl-C must be able to stop its kernel.
    read: the positions of integer results that the caller will read. They may come as Python ints.
    check: yields the rejections of a finished program's kernels. It is read only as far as needed.
    ranks: see `PlanSearch`.
    """
    search, fallbacks = PlanSearch(function, machine, ranks), TileFallbacks(machine)

    def attempt(planned: Function) -> host.Program | None:
        """None if a loop or a kernel has gone on to another plan."""
        own_copy = Rewriter().function(planned)  # the builder takes ops apart
        builder = HostBuilder(own_copy, kinds, machine, fallbacks, may_not_end)
        built = builder.build()
        untagged(own_copy)
        if built is None:
            return None
        program = _finish(built, machine, read)
        for rejection in check(program):
            if choice := builder.owners.get(rejection.kernel):
                choice.reject(rejection.defect, rejection.reason)
                fallbacks.forget()
                return None
            if fallbacks.reject(rejection):
                return None
        return program

    planned = search.apply()
    try:
        while (program := attempt(planned)) is None:
            verify(planned)  # or else a bug in a rewrite could pass for a kernel that does not fit
            planned = search.apply()
    finally:  # dumps show the attempt that succeeded, or that raised
        after(f"{function.name}.restructure", untagged(planned))
    return program


def _finish(program: host.Program, machine: Machine, read: Collection[int]) -> host.Program:
    if isinstance(machine, Gpu):
        for kernel in program.kernels:
            pipeline_loops(kernel, machine)
    if machine.is_asynchronous:
        program = read_with_counts(program, read)
    if isinstance(machine, Gpu) and machine.mode.allows_cuda_graphs:
        program = replay_loops(program, machine)
    if isinstance(machine, Cpu):
        program = plan_memory(own_matmuls(program, machine), machine.tuning.cpu_max_loop_statements)
    else:
        program = plan_memory(program)
    host.verify(program)
    return program
