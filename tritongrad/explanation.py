"""Compile a call without running it, and report what came out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tritongrad.frontend.capture import capture
from tritongrad.ir import Op, dims, host
from tritongrad.ir.nodes import walk
from tritongrad.options import Options
from tritongrad.passes.lower.architecture import count_programs
from tritongrad.passes.lower.plan import ArgumentKind
from tritongrad.report import Launch, Report, Schedule
from tritongrad.runtime.compiled import take_snapshot
from tritongrad.runtime.differentiable import Differentiable
from tritongrad.runtime.dump import Dump
from tritongrad.runtime.executable import Compiler, Executable, argument_kind, compiling
from tritongrad.runtime.graph import Graph
from tritongrad.runtime.module import unwrap


def explain(fn_or_module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Report on the call `fn_or_module(*args, **kwargs)`. It runs no kernel and needs no GPU.

    Given the result of `compile`, it uses that one's options.
    """
    fn, options = unwrap(fn_or_module)
    options = options or Options()
    with compiling():
        captured = capture(fn, args, kwargs, take_snapshot(fn, args, kwargs), options.checkpoint)
        dump = Dump.from_environment(captured.function.name) or Dump()
        compiler = Compiler(options.target, captured.device, dump)
        differentiable = Graph(captured, compiler).compiled
        assert isinstance(differentiable, Differentiable)
        executables = {"forward": differentiable.forward}
        if differentiable.linearized:
            executables["backward"] = differentiable.backward(
                tuple(differentiable.tracked)
            ).executable
    kinds = [*map(argument_kind, captured.inputs), *["dense"] * captured.is_random]
    programs = (
        _plan(executables, kinds, len(differentiable.tracked)) if compiler.architecture else {}
    )

    sources = {way: compiler.sources(program) for way, program in programs.items()}
    steps = [(way, *step) for way, program in programs.items() for step in host.walk(program.body)]
    calls = [s.op for _, s, _ in steps if isinstance(s, host.Call)]
    if not programs:
        calls = [
            op
            for e in executables.values()
            for op in walk(e.function.ops)
            if op.name in ("dot", "extern")
        ]
    return Report(
        name=captured.function.name,
        target=compiler.target,
        stages={
            name.removesuffix(".ir"): text
            for name, text in dump.texts.items()
            if name.endswith(".ir")
        },
        host={way: text for way, (text, _) in sources.items()},
        launches=[
            Launch(
                s.kernel.name,
                (count_programs(s.kernel.grid),),
                in_loop,
                sources[way][1][s.kernel.name],
                way,
            )
            for way, s, in_loop in steps
            if isinstance(s, host.Launch | host.TapedLaunch)
        ],
        schedules=[
            Schedule(*s, way) for way, program in programs.items() for s in program.schedules
        ],
        library_calls=[op.attrs.get("target", "aten.matmul") for op in calls if _is_library(op)],
        externs=[op.attrs["target"] for op in calls if not _is_library(op)],
        host_reads=sum(
            isinstance(s, host.Read | host.TapedLaunch | host.While | host.If) for _, s, _ in steps
        ),
        saved_bytes=_saved_bytes(differentiable),
    )


def _plan(
    executables: dict[str, Executable], kinds: Sequence[Any], outputs: int
) -> dict[str, host.Program]:
    programs = {"forward": executables["forward"].plan(kinds)}
    if backward := executables.get("backward"):
        forward = programs["forward"]
        passed_on = dict(zip(forward.params, kinds, strict=True))
        saved: list[ArgumentKind] = [
            passed_on.get(x, "dense" if isinstance(x, host.Layout) else "int")
            for x in forward.results[outputs:]
        ]
        cotangents: list[ArgumentKind] = ["dense"] * (len(backward.function.params) - len(saved))
        programs["backward"] = backward.plan(saved + cotangents)
    return programs


def _is_library(op: Op) -> bool:
    return op.name == "dot" or "convolution" in op.attrs["target"]


def _saved_bytes(differentiable: Differentiable) -> int:
    if differentiable.linearized is None:
        return 0
    params = differentiable.linearized.forward.params
    saved = [x for x in differentiable.linearized.residuals if x not in params]
    return sum(dims.evaluate(x.type.nbytes, lambda _: 1) for x in saved)
