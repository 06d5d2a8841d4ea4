"""The way from a call to its compiled programs. `compile_call` takes these steps, in order.

    1. take_snapshot   start to record which Python objects and tensors the call reads
    2. capture_call    trace the function into tensor IR
    3. build_graph     optimise that IR, and split it into forward and a linear part
    4. usual_programs  transpose the linear part; plan, lower and print forward and backward
    5. load            build the machine code that is still missing, and load it

Step 4 already has Triton compile each kernel, since the result decides whether a loop keeps its
plan. C is built in step 5. `explain` takes the same steps, but stops after step 4.

A call has had no effect until step 5 is done, so if any step fails it can still run eagerly. All of
them run inside `critical_section.compiling`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad import targets
from tritongrad.compat.cpython import python_features
from tritongrad.compat.torch import torch_fakes
from tritongrad.driver.autograd import saving
from tritongrad.driver.autograd.composable import Composable
from tritongrad.driver.autograd.differentiable import Differentiable
from tritongrad.driver.autograd.feedback import refuse_feedback
from tritongrad.driver.dump import Dump
from tritongrad.driver.graph import Graph
from tritongrad.driver.program_store import Compiler, Stored
from tritongrad.driver.shape_history import ShapeHistory
from tritongrad.frontend.capture import Captured, capture
from tritongrad.frontend.state.snapshot import Snapshot
from tritongrad.ir import Value, host
from tritongrad.ir.host import ArgumentKind
from tritongrad.options import Options
from tritongrad.runtime.program import CompiledProgram
from tritongrad.targets import Target
from tritongrad.tuning import Tuning


def compile_call(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    state: Snapshot,
    options: Options,
    tuning: Tuning,
    shapes: ShapeHistory,
    is_transformed: bool,
    build: Callable[[Captured, Target, Dump | None], Graph],
) -> tuple[Captured, Graph | None]:
    """Steps 2 to 5. The caller takes step 1, since it needs `state` to guard a failure too.

    `build` takes step 3. It is `build_graph`, or the autotuner's, which tries several graphs.
    There is no graph if the inputs are fake tensors, which have no values to compute with.
    """
    captured = capture_call(fn, args, kwargs, state, options, shapes, is_transformed)
    if any(isinstance(x, torch_fakes.FakeTensor) for x in captured.inputs):
        return captured, None
    target = targets.choose(options.target, captured.device, tuning, options.chosen_mode)
    graph = build(captured, target, Dump.from_environment(captured.function.name))
    load(graph, captured.inputs)  # it takes step 4 first
    graph.move_literals(captured.inputs)
    return captured, graph


def roots(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, ...]:
    """The objects from which everything that a call reads is reached."""
    return fn, len(args), tuple(kwargs), *args, *kwargs.values()


def take_snapshot(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Snapshot:
    """Step 1. The `roots` are named as in the function's signature, for guards and errors."""
    called = fn.forward if isinstance(fn, torch.nn.Module) else fn
    try:
        parameters = list(python_features.signature(called).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][: len(args)]
    names += [f"args[{i}]" for i in range(len(names), len(args))]
    labels = ["self", "the number of arguments", "the keywords", *names, *kwargs]
    return Snapshot(list(zip(labels, roots(fn, args, kwargs), strict=True)))


def capture_call(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    state: Snapshot,
    options: Options,
    shapes: ShapeHistory,
    is_transformed: bool = False,
) -> Captured:
    """Step 2. A size or a number is symbolic if `shapes` has seen it change."""
    # The inputs of a `torch.func` transform are all tensors, so it has no place for sizes.
    varying = None if is_transformed else shapes.varying(state)
    captured = capture(
        *(fn, args, kwargs, state, options.checkpoint, is_transformed, varying, shapes.tuning),
        may_break=not options.fullgraph,
    )
    if captured.measure:
        assert not isinstance(captured.measure(captured.inputs), str), "it fails its own guard"
    if not options.fullgraph:
        refuse_feedback(captured)
    return captured


def build_graph(captured: Captured, target: Target, dump: Dump | None) -> Graph:
    """Step 3. Under a `torch.func` transform, derivatives are made only when it asks for them."""
    compiler = Compiler(captured.function, target, captured.device, dump)
    if captured.is_transformed:
        return Graph(captured, Composable(captured.function, compiler, is_user_function=True))
    wrt, volatile = [], []
    # The call owns its literals, and clones what it writes. A custom backward must see a write.
    kept = captured.backward_reads.kept if captured.backward_reads else ()
    never_copied = {*captured.literals, *captured.host_made, *captured.written, *kept}
    never_copied.update(x.position for x in (captured.draws.tables if captured.draws else ()))
    for i, x in enumerate(captured.inputs):
        if x.requires_grad or i in captured.new_leaves:
            wrt.append(captured.size_count + i)
        # The caller may write to an input before backward, but an optimizer steps only after it.
        if i not in never_copied and not (x.requires_grad and x.is_leaf):
            volatile.append(captured.size_count + i)
    return Graph(captured, Differentiable(captured.function, wrt, compiler, volatile))


def usual_programs(
    differentiable: Differentiable, kinds: Sequence[ArgumentKind], sizes: Sequence[int]
) -> dict[str, Stored]:
    """Step 4: "forward", and if a result requires grad, the "backward" of all such results.

    `kinds` and `sizes` are from `Graph.signature`. Any other backward, such as one from only some
    of the results, is compiled when autograd asks for it.
    """
    backward = differentiable.usual_backward()
    forward = differentiable.forward.program(kinds, sizes)
    if backward is None:
        return {"forward": forward}
    saved_kinds, saved_sizes = _residuals(differentiable, forward.program, sizes)
    cotangents: list[ArgumentKind] = ["dense"] * len(backward.seeded)
    program = backward.executable.program(saved_kinds + cotangents, saved_sizes)
    return {"forward": forward, "backward": program}


def _residuals(
    differentiable: Differentiable, forward: CompiledProgram, sizes: Sequence[int]
) -> tuple[list[ArgumentKind], list[int | None]]:
    """The kind of each value that forward saves for backward, and the value of each known size."""
    first = len(differentiable.tracked)
    values = forward.function.results[first:]
    argument_kinds = dict(zip(forward.function.params, forward.signature.kinds, strict=True))
    integers = {j for j, x in enumerate(forward.lowered.results) if not isinstance(x, host.Layout)}
    known: dict[Value, int] = dict(zip(forward.function.params, sizes, strict=False))
    kinds: list[ArgumentKind] = []
    for k, x in enumerate(values):
        kind = "int" if first + k in integers else argument_kinds.get(x, "dense")
        is_copied = k in differentiable.volatile_residuals and saving.is_small(x.type.nbytes)
        kinds.append("dense" if is_copied and kind != "int" else kind)
    return kinds, [known.get(x) for x in values]


def load(graph: Graph, inputs: Sequence[Tensor]) -> None:
    """Step 5, after step 4 for these inputs. The call and its usual backward then compile nothing.

    Under a transform it does nothing, since the transform decides what the kernels are given.
    """
    if isinstance(graph.compiled, Differentiable):
        while True:  # more than once only if the C compiler fails on a kernel
            programs = [*usual_programs(graph.compiled, *graph.signature(inputs)).values()]
            if graph.compiled.compiler.load(programs):
                break
        graph.has_size_limits |= any(x.has_limits or x.program.signature.sizes for x in programs)
