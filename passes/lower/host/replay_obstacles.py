"""Whether a host loop can be replayed as a CUDA graph, and whether that pays.

A graph is a fixed list of launches. So every iteration must make the same ones, on grids and
buffers of the same sizes, and the host must have nothing to wait for or to decide in between.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tritongrad.ir import Dim, Value, dims, extern, host
from tritongrad.ir.host import Layout, Statement
from tritongrad.passes.lower.analysis.host_integers import sizes_in
from tritongrad.passes.lower.machine.gpu import Gpu

# These never wait for the device. Many other operators do, if only to check for an error.
_CAPTURABLE_OPERATORS = "aten.convolution.", "aten.convolution_backward.", "aten.mm.", "aten.bmm."
_WAITS = "the host waits for {} in every iteration"


def obstacle(loop: host.For | host.While, gpu: Gpu) -> str | None:
    """Why `loop` is not to be replayed, for the user."""
    if isinstance(loop, host.While):
        return _WAITS.format("its condition")
    if gpu.facts.is_amd:  # its buffer instructions cannot reach from one allocation to another
        return "only NVIDIA's GPUs replay loops"
    statements = [s for s, _ in host.walk(loop.body)]
    if reason := next(filter(None, map(_in_statement, statements)), None):
        return reason
    if any(loop.index in fixed_numbers(s) for s in statements):
        return "the host needs the iteration's number, for a size or for a branch"
    tuning, launches = gpu.tuning, count_launches(loop.body)
    if launches > tuning.gpu_max_graph_launches:
        return f"one iteration has {launches:,} launches"
    is_short = isinstance(loop.length, int) and (
        loop.length * launches < tuning.gpu_min_graph_launches
    )
    if is_short or not launches:
        return "it has too few launches to gain"
    if isinstance(nbytes := step_bytes(loop), int) and nbytes > tuning.gpu_max_graph_bytes:
        return f"its graph would hold {nbytes:,} bytes"
    return None


def _in_statement(s: Statement) -> str | None:
    match s:
        case host.Allocate() | host.Bind() | host.Define() | host.If(Value()):
            return None
        case host.Launch():
            return _WAITS.format("the end of a while") if s.kernel.stop_flag else None
        case host.For():
            return None if isinstance(s.length, int) else "it holds a host loop of varying length"
        case host.Call(op) if extern.is_random(op):
            return f"the host seeds {op.attrs['target']} in every iteration"
        case host.Call(op):
            if op.name == "extern" and not op.attrs["target"].startswith(_CAPTURABLE_OPERATORS):
                return f"{op.attrs['target']} may wait for the device"
            is_complex = any(x.dtype.is_complex for x in op.operands)
            return "kernels cannot copy its complex operands" if is_complex else None
        case host.Read():
            return _WAITS.format(s.what)
        case host.TapedLaunch():
            return _WAITS.format("a trip count")
        case host.If() | host.While():
            return _WAITS.format("a condition")
    raise AssertionError(f"a loop whose memory is not planned holds {s}")


def fixed_numbers(s: Statement) -> list[Value]:
    """The numbers whose values a graph of this statement is built for."""
    match s:
        case host.Allocate():
            return [*dims.symbols(*s.buffer.shape)]
        case host.Launch():
            return [*dims.symbols(*(extent for extent, _ in s.kernel.grid))]
        case host.Call():
            return [x for value in (*s.op.operands, *s.op.results) for x in value.type.symbols]
        case host.Bind():
            return [x for value in s.targets for x in value.type.symbols]
        case host.Define():
            return sizes_in(s.expression)
        case host.If(Value() as condition):
            return [condition]
    return []


def views_taken(s: Statement) -> Sequence[Layout]:
    """The views that the host makes for a statement. A graph keeps their addresses."""
    if isinstance(s, host.Call):
        return s.operands
    return s.sources if isinstance(s, host.Bind) else []


def count_launches(body: Sequence[Statement]) -> int:
    """At most how many kernels and library calls one run of `body` makes."""

    def counts() -> Iterator[int]:
        for s in body:
            inner = max(map(count_launches, host.blocks(s)), default=0)
            trips = dims.estimate(s.length) if isinstance(s, host.For) else 1
            yield 1 if isinstance(s, host.Launch | host.Call) else trips * inner

    return sum(counts())


def step_bytes(loop: host.For) -> Dim:
    """At most how much memory a graph holds: the carries, the buffers of one iteration, and the
    operands of its library calls."""
    held = dict.fromkeys(host.last_binding(loop.body).targets)
    for s, _ in host.walk(loop.body):
        if isinstance(s, host.Allocate | host.Call):
            held |= dict.fromkeys(host.tensors_defined(s))
        if isinstance(s, host.Call):
            held |= dict.fromkeys(s.op.operands)
    return sum(x.type.nbytes for x in held)
