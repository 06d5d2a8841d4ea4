"""Capture of `scan` and `while_loop`.

    h, ys = scan(step, h0, xs)          %h, %ys = scan carry(%h0) xs(%xs) { ...traced step... }

The body is traced once, unless that trace shows that the loop has more state than its carries. An
outer tensor that the body writes in place becomes a hidden carry, and a carry that starts as a
Python number takes the type that the body gives it. Then the body is traced again.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.errors import InputError
from tritongrad.frontend.phis import building
from tritongrad.frontend.regions import branches, structure_checks
from tritongrad.frontend.regions.branches import as_predicate, call_body
from tritongrad.frontend.regions.loop_writes import CarriedMemory
from tritongrad.frontend.regions.nested_loops import BodyTraces, TraceAgain
from tritongrad.frontend.regions.structure_checks import CARRIES, NUMBER
from tritongrad.frontend.trace.aliasing import Storage
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.phi_record import Broadcasted, PhiLoops, PhiSource
from tritongrad.frontend.trace.tracer import Tracer
from tritongrad.ir import Value, build
from tritongrad.ir.rewrite import Rewriter

_CPU = torch.device("cpu")
Policy = str | int | None  # a checkpoint policy
StepFunction = Callable[[Any, Any], tuple[Any, Any]]


def scan(
    tracer: Tracer,
    step: Callable[..., Any],
    init: Any,
    xs: Any,
    length: int,
    reverse: bool,
    policy: Policy,
    site: LoopSite | None = None,
) -> tuple[Any, Any]:
    """Capture a scan. If it has a `site`, capture may peel its first iterations off the loop."""

    def checked_step(carry: Any, x: Any) -> tuple[Any, Any]:
        return step_result(call_body(tracer, "the loop's body", step, carry, x))

    carry, peeled = init, list[Any]()
    while site and length > len(peeled) and tracer.must_peel(site, len(peeled)):
        x = _rows(xs, -1 - len(peeled) if reverse else len(peeled))
        carry, y = checked_step(_as_tensors(carry, xs), x)
        peeled.append(pytree.tree_map_only(Tensor, lambda y: y[None].clone(), _as_tensors(y)))
    if peeled:
        xs = _rows(xs, slice(-len(peeled)) if reverse else slice(len(peeled), None))
    length -= len(peeled)
    loops = PhiLoops(to_peel=frozenset([site] if site and length > 0 else []))
    capture = LoopCapture(tracer, checked_step, init, xs, length, reverse, policy, None, loops)
    if peeled:
        capture.start_from(_as_tensors(carry, xs))
    carry, ys = capture.run()
    parts = [ys, *peeled[::-1]] if reverse else [*peeled, ys]
    return carry, pytree.tree_map(_joined, *parts) if peeled else ys


def _rows(xs: Any, index: int | slice) -> Any:
    return pytree.tree_map_only(Tensor, operator.itemgetter(index), xs)


def _joined(*parts: Any) -> Any:
    return None if parts[0] is None else torch.cat(parts)


def _as_tensors(tree: Any, xs: Any = None) -> Any:
    """Turn each Python number in `tree` into a 0-d tensor, as the eager `scan` does."""
    return pytree.tree_map_only(
        NUMBER,
        lambda x: torch.full((), x, dtype=structure_checks.number_dtype(x, (tree, xs))),
        tree,
    )


def step_result(result: Any) -> tuple[Any, Any]:
    """Check that a scan's step returned `(carry, y)`."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        cause = (
            f"a scan's step must return (carry, y), but returned {structure_checks.outline(result)}"
        )
        raise InputError(cause, "Return (carry, None) if there is no output per step.")
    return result[0], result[1]


def next_carries(result: Any, carries: Sequence[Any]) -> tuple[Any, ...]:
    """What a while_loop's body returned, as a tuple. A single carry may come back bare."""
    if not isinstance(result, tuple | list):
        return (result,)
    is_nested = len(carries) == 1 and isinstance(carries[0], tuple | list)
    is_bare = is_nested and pytree.tree_structure(result) == pytree.tree_structure(carries[0])
    return (result,) if is_bare else tuple(result)


def while_loop(
    tracer: Tracer,
    cond_fn: Callable[..., Any],
    body_fn: Callable[..., Any],
    carries: tuple[Any, ...],
    max_iterations: int | Tensor | None,
    policy: Policy,
) -> Any:
    def condition(state: Sequence[Any], done: Value) -> Tensor:
        def evaluate() -> Tensor:
            return as_predicate(
                tracer, call_body(tracer, "the loop's condition", cond_fn, *state), "while_loop"
            )

        if max_iterations is None:
            return evaluate()
        # Past the limit the condition is not evaluated: it may index with the trip count.
        within = tracer.wrap(done, _CPU) < max_iterations
        stopped: Tensor = branches.cond(tracer, within, evaluate, lambda: torch.full((), False), ())
        return stopped

    def step(state: Any, _: None) -> tuple[Any, None]:
        return next_carries(call_body(tracer, "the loop's body", body_fn, *state), state), None

    return LoopCapture(tracer, step, carries, None, None, False, policy, condition).run()[0]


class LoopCapture:
    """Traces the body of one loop until its state is known, and emits the loop.

    A scan has a `length`. A `while` has a `condition` in its place, which takes the carries and the
    number of iterations done.
    """

    def __init__(
        self,
        tracer: Tracer,
        step: StepFunction,
        init: Any,
        xs: Any,
        length: int | None,
        reverse: bool,
        policy: Policy,
        condition: Callable[[Any, Value], Tensor] | None = None,
        loops: PhiLoops | None = None,
        traces: BodyTraces | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        self.loops, self.traces = loops or PhiLoops(), traces or BodyTraces(tracer)
        self.tracer, self.step, self.condition = tracer, step, condition
        self.init, self.xs = init, tracer.fakes(xs)
        self.length, self.reverse, self.policy = length, reverse, policy
        self.given, self.spec = pytree.tree_flatten(tracer.fakes(init))

        paths = [path for path, _ in pytree.tree_flatten_with_path(init)[0]]
        self.names = names or [f"`carry{pytree.keystr(path)}`" for path in paths]  # for messages
        self.starts = [
            torch.full((), x, dtype=structure_checks.number_dtype(x, (init, xs)))
            if isinstance(x, NUMBER)
            else x
            for x in self.given
        ]
        # For each carry, how an iteration's value for it may be smaller than the carry's type.
        self.broadcasted: dict[int | Storage, Broadcasted] = {}
        # The carries that require grad after an iteration, although they start without.
        self.with_history: set[int] = set()
        self.is_resumed = False
        self.y: Any = None  # of the latest trace
        # These leaves are the same object on every iteration, so they need no carry of their own.
        # The body may still update such a tensor in place.
        self.pinned = {i for i, x in enumerate(self.starts) if not isinstance(x, Tensor)}

    def start_from(self, carry: Any) -> None:
        """Start from `carry`, the result of some peeled iterations.

        A carry that began as a Python number may still be given a wider type.
        """
        self.starts, self.is_resumed = (
            structure_checks.matching_leaves(CARRIES, self.init, carry),
            True,
        )

    def run(self) -> tuple[Any, Any]:
        return self.traces.run(functools.partial(self.attempt, self.first_condition()))

    def first_condition(self) -> Value | None:
        """The condition of a `while` before its first iteration, or None for a scan."""
        state = self.spec.unflatten(self.starts)
        return self.condition and self.tracer.read(self.condition(state, build.size(0)))

    def attempt(self, go: Value | None) -> tuple[Any, Any]:
        """Trace the body once. Then either emit the loop, or raise `TraceAgain`."""
        tracer = self.tracer
        if self.length is not None and isinstance(self.policy, int):  # Revolve plans for a length
            self.length = tracer.sizes.constant(tracer.sizes.dim(self.length))
        length = None if self.length is None else tracer.sizes.dim(self.length)
        loop = build.LoopBuilder(length, self.reverse)
        guard = go and loop.carry(go, "go")
        free = [i for i in range(len(self.starts)) if i not in self.pinned]
        carries = {i: self.carry(loop, i, building.passed_on(tracer, self.starts[i])) for i in free}
        hidden = {x: self.carry(loop, x, PhiSource(x.value)) for x in self.traces.learned.written}
        scanned = [x for x in pytree.tree_leaves(self.xs) if x is not None]
        items = {id(x): building.scanned(tracer, loop, x, self.loops) for x in scanned}

        with tracer.region(loop.ops, loop.index) as scope:
            for storage, carried in hidden.items():
                scope.before[storage], storage.value = storage.value, carried.current
            state = list(self.starts)
            for i in free:
                state[i] = building.fake(
                    tracer, carries[i].current, state[i].device, i in self.with_history
                )
            slices = {id(x): tracer.wrap(items[id(x)], x.device) for x in scanned}
            x = pytree.tree_map_only(Tensor, lambda whole: slices[id(whole)], self.xs)
            step = self.stub if self.traces.needs_stub else self.step
            carry, y = step(self.spec.unflatten(state), x)
            nexts = structure_checks.matching_leaves(CARRIES, self.init, carry)
            for i in free:
                if isinstance(nexts[i], NUMBER):
                    like = self.starts[i]
                    nexts[i] = torch.full((), nexts[i], dtype=torch.result_type(like, nexts[i]))
            stop = self.condition and tracer.read(
                self.condition(self.spec.unflatten(nexts), loop.index + 1)
            )
            y = pytree.tree_map_only((bool, int, float), lambda n: torch.full((), n), y)
            tensors = [x for x in pytree.tree_leaves(y) if isinstance(x, Tensor)]
            with self.stacking(tensors):
                outputs = {id(x): tracer.read(x) for x in tensors}
            own = {i: tracer.storage(state[i]) for i in free}
            returned = {
                i: tracer.alias(nexts[i]).storage for i in free if isinstance(nexts[i], Tensor)
            }
            for i in returned:
                carries[i].advance(building.passed_on(tracer, nexts[i]))
            for storage, carried in hidden.items():
                carried.advance(PhiSource(storage.value))
            wrote_xs = any(tracer.alias(x).storage.is_written for x in slices.values())

        self.y = y
        written = [x for x in scope.after if x not in hidden or hidden[x].is_changed]
        has_new_writes = not self.traces.needs_stub and self.traces.note_writes(written)
        if self.learn(state, nexts, own) or has_new_writes:
            raise TraceAgain
        self.traces.require_no_stubs()
        structure_checks.check_leaves(CARRIES, self.init, self.starts, nexts)
        is_real = not (self.traces.holds_stub or self.traces.needs_stub)
        if is_real and self.learn_from_phis({**carries, **hidden}, state, nexts):
            raise TraceAgain
        starts = {i: tracer.alias(self.starts[i]).storage for i in free}
        memory = CarriedMemory(scope, self.names, starts, own, returned)
        memory.check([tracer.alias(x).storage for x in scanned], wrote_xs)

        if guard and stop:
            loop.advance(guard, stop)
        stacks = {key: loop.stack(value) for key, value in outputs.items()}
        # If the body writes to a carry in place and then replaces it, only the first iteration's
        # write reaches the caller's tensor.
        first_writes = {
            i: self.keep_first(loop, carries[i].start.value, own[i].value)
            for i in free
            if own[i].is_written
        }
        after = self.finish(loop)

        is_counted = tracer.sizes.is_known(self.length)
        loop_runs = is_counted and bool(self.length) if go is None else go.constant is True
        for storage, carried in hidden.items():
            tracer.assign(storage, carried.result(after, loop_runs))
        for item, stack in zip(outputs.values(), stacks.values(), strict=True):
            building.inherit(tracer, after[stack], item, self.loops)
        for i, value in first_writes.items():
            tracer.write(self.starts[i], after[value])
        tracer.invalidate([*scope.invalidated, *memory.written_later()])
        results, sources = list(self.starts), []
        for i in free:
            value = carries[i].result(after, loop_runs)
            if isinstance(self.given[i], NUMBER) and not self.loops.to_peel:
                # The carry has the type that the body gives it, even after no iterations.
                tracer.phis.broadcasted.pop(value, None)
            results[i] = building.fake(tracer, value, nexts[i].device)
            sources.append((results[i], memory.origins(i, loop_runs)))
        branches.link_results(tracer, sources)
        with self.stacking(tensors):
            ys = pytree.tree_map_only(
                Tensor, lambda item: tracer.wrap(after[stacks[id(item)]], item.device), y
            )
        # Dicts come out in the order that the body gave them, as they would eagerly.
        order = pytree.tree_structure(carry)
        return order.unflatten(order.flatten_up_to(self.spec.unflatten(results))), ys

    def stacking(self, items: list[Tensor]) -> AbstractContextManager[Any]:
        """The grad mode in which to stack `items`, the outputs of the iterations.

        `scan` stacks in the caller's mode. The items of a Python list keep their autograd history.
        """
        with self.tracer.paused():
            has_history = bool(self.loops.to_peel) and any(x.requires_grad for x in items)
        return torch.enable_grad() if has_history else nullcontext()

    def stub(self, state: Any, _: Any) -> tuple[Any, Any]:
        """A step that only makes values of the right types. See nested_loops.py."""
        carries, spec = pytree.tree_flatten(state)
        nexts = [x if i in self.pinned else torch.zeros_like(x) for i, x in enumerate(carries)]
        return spec.unflatten(nexts), pytree.tree_map_only(
            Tensor, lambda y: torch.zeros(y.shape, dtype=y.dtype, device=y.device), self.y
        )

    def carry(
        self, loop: build.LoopBuilder, key: int | Storage, start: PhiSource
    ) -> building.CarryPhis:
        return building.CarryPhis(self.tracer, loop, start, self.loops, self.broadcasted.get(key))

    def finish(self, loop: build.LoopBuilder) -> Rewriter:
        """Emit the loop. If it has a checkpoint policy, wrap it in a `checkpoint` op.

        Returns the map from the loop's results to the values that later code must use.
        """
        if self.policy is None:
            loop.finish()
            return Rewriter()
        region = build.region(lambda: loop.finish().results[self.length is None :])
        types = [x.type for x in region.results]
        marked = build.emit("checkpoint", [], types, {"policy": self.policy}, [region])
        return Rewriter(dict(zip(region.results, marked, strict=True)))

    def learn(self, state: list[Any], nexts: list[Any], own: dict[int, Storage]) -> bool:
        """Pin or widen carries as this trace requires, and return whether anything changed."""
        pinned = {i for i in own if nexts[i] is state[i] and own[i].is_written}
        self.pinned |= pinned
        widened = False
        for i, (number, start, new) in enumerate(zip(self.given, self.starts, nexts, strict=True)):
            if isinstance(number, NUMBER) and isinstance(new, Tensor) and i not in self.pinned:
                is_default = start.dtype == structure_checks.number_dtype(
                    number, (self.init, self.xs)
                )
                dtype = (
                    new.dtype
                    if is_default and torch.can_cast(start.dtype, new.dtype)
                    else start.dtype
                )
                shape = start.shape or new.shape
                if (dtype, shape) != (start.dtype, start.shape):
                    self.starts[i] = (
                        start.to(new.device, dtype).expand(shape).clone()
                        if self.is_resumed
                        else torch.full(shape, number, dtype=dtype, device=new.device)
                    )
                    if shape != start.shape:
                        self.broadcasted[i] = Broadcasted(missing=frozenset(range(-len(shape), 0)))
                    widened = True
        return bool(pinned or widened)

    def learn_from_phis(
        self, carries: dict[Any, building.CarryPhis], state: list[Any], nexts: list[Any]
    ) -> bool:
        """Return whether later iterations see other carries than the body was traced with.

        A carry may have been broadcast from a smaller value, or may have come to require grad.
        """
        newly_broadcasted = {
            key: found for key, x in carries.items() if (found := x.newly_broadcasted())
        }
        with self.tracer.paused():
            pairs = {i: (state[i], nexts[i]) for i in carries if isinstance(i, int)}
            gained = {i for i, (old, new) in pairs.items() if new.requires_grad > old.requires_grad}
        gained -= self.with_history  # the body may have detached the carry in place
        self.broadcasted |= newly_broadcasted
        self.with_history |= gained
        return bool(newly_broadcasted or gained)

    def keep_first(self, loop: build.LoopBuilder, init: Value, value: Value) -> Value:
        """Add a carry that keeps what `value` was on the first iteration, or else `init`."""
        kept = loop.carry(init)
        with build.block(loop.ops):
            first = build.equal(loop.index, build.size(loop.trips - 1 if self.reverse else 0))
            return loop.advance(
                kept, build.select(build.broadcast(first, kept.shape, ()), value, kept)
            )
