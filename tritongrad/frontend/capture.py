"""Capture one call: its IR, its inputs, and how to rebuild what it returns and writes."""

from __future__ import annotations

import pickle
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritongrad import source, torch_internals
from tritongrad.errors import CaptureError
from tritongrad.frontend.gradient_requests import refuse_across_trips
from tritongrad.frontend.interception import recording
from tritongrad.frontend.memory import Storage
from tritongrad.frontend.python_state import PLAIN, Snapshot
from tritongrad.frontend.sizes import depends_on_data
from tritongrad.frontend.staging import lists
from tritongrad.frontend.staging.numbers import Number
from tritongrad.frontend.tracer import Site, Tracer
from tritongrad.ir import Function, Value, build
from tritongrad.torch_internals import pytree

_RETRIED_TRIPS = 512  # a longer loop is not unrolled on a mere suspicion


class View(NamedTuple):
    """How a returned tensor lies in memory that it shares with an input or another result."""

    base_strides: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    is_detached: bool


class Returned(NamedTuple):
    """A tensor that the call returns: an input or a result of the IR, or a view of one."""

    is_input: bool
    position: int
    view: View | tuple[int, ...] | None  # a tuple permutes the axes
    device: torch.device


class Unwrapped(NamedTuple):
    """A Python value that the call returns, and the tensors that it is made from."""

    parts: Sequence[Returned]
    make: Callable[..., Any]


@dataclass(frozen=True)
class Captured:
    function: Function  # (inputs, seed if random) -> (returned tensors, new values of `written`)
    inputs: Sequence[Tensor]
    is_random: bool
    device: torch.device
    leaves: Sequence[Returned | Any]
    structure: Any
    written: Sequence[int]  # the inputs that the call writes in place
    marked: Sequence[int]  # the inputs that it calls requires_grad_() on
    is_transformed: bool  # whether it runs under torch.func or forward-mode autograd


def capture(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    state: Snapshot,
    checkpoint: str | int,
    is_transformed: bool = False,
) -> Captured:
    """`state` was taken of `fn` and its arguments. Capture leaves it as it was."""
    if state.hidden_state:
        cause = (
            f"`{state.hidden_state}` is an iterator or a random generator, whose state is hidden"
        )
        raise CaptureError(cause, "Draw from it outside the function, and pass the result in.")
    unrolled: set[Site] = set()
    while True:
        tracer = Tracer(checkpoint, is_transformed)
        tracer.staging.unrolled = unrolled
        try:
            return _attempt(tracer, fn, args, kwargs, state)
        except Exception as error:
            if not (suspects := _suspects(tracer, error) - unrolled):
                raise
            unrolled |= suspects


def _suspects(tracer: Tracer, error: Exception) -> set[Site]:
    """The loops that were staged by choice, and that `error` may be due to."""
    if sites := tracer.staging.blamed.get(error):
        return set(sites)
    staged = tracer.staging.speculated.items()
    return {site for site, trips in staged if type(trips) is not int or trips <= _RETRIED_TRIPS}


def _attempt(
    tracer: Tracer,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    state: Snapshot,
) -> Captured:
    is_grad_enabled = torch.is_grad_enabled()
    generators = _generator_states()
    try:
        with (
            torch_internals.without_modes(),
            torch.inference_mode(False),
            torch.set_grad_enabled(is_grad_enabled),
            build.block() as ops,
            recording(tracer),
        ):
            for leaf in pytree.tree_leaves((args, kwargs)):
                if isinstance(leaf, Tensor):
                    tracer.fake(leaf)
            modes = _modes()
            result = tracer.fakes(tracer.callee(fn)(*args, **kwargs))
            if _modes() != modes:
                cause = "the function leaves grad mode or autocast switched"
                raise CaptureError(cause, "Switch it in a `with` block.")
            tracer.name_variables()
            with torch.enable_grad(), torch_internals.plain_calls():
                outputs = _Outputs(tracer, result)
        if tracer.refusal:
            raise tracer.refusal
        state.refuse_changes("the function")
    except torch_internals.UNDECIDABLE as error:
        raise depends_on_data("what torch does here", source.location_in(error)) from None
    except RuntimeError as error:
        if "don't yet support saved tensor hooks" not in str(error):  # ours, from `recording`
            raise
        cause = "torch.func is not supported inside a compiled function"
        raise CaptureError(
            cause, "Use tritongrad.gradients, or transform the compiled function."
        ) from None
    finally:
        state.undo_changes()
        drew = pickle.dumps(generators) != pickle.dumps(_generator_states())
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        with torch_internals.without_modes():
            torch.set_rng_state(torch.from_numpy(generators[2]))
    if drew:
        cause = "the function seeds a random generator, or draws from Python's or NumPy's"
        raise CaptureError(cause, "Seed outside. Use torch.rand and its kin, or pass draws in.")

    refuse_across_trips(ops)
    inputs = list(tracer.inputs.values())
    labels = {id(fact.expected): fact.label for fact in state.facts if fact.test == "tensor"}
    for real, _, param in inputs:
        param.name = _identifier(labels[id(real)]) if id(real) in labels else param.name
    params = [x.param for x in inputs] + ([tracer.seed] if tracer.seed else [])
    name = getattr(fn, "__name__", type(fn).__name__)
    return Captured(
        Function(params, ops, outputs.values, _identifier(name)),
        [x.real for x in inputs],
        tracer.seed is not None,
        _device(
            [x.real.device for x in inputs]
            + [x.device for x in outputs.leaves if isinstance(x, Returned)]
        ),
        outputs.leaves,
        outputs.structure,
        outputs.written,
        [i for i, x in enumerate(inputs) if any(x.fake is leaf for leaf in tracer.new_leaves)],
        tracer.tracks_all,
    )


def _generator_states() -> tuple[Any, Any, Any]:
    with torch_internals.without_modes():
        return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()


def _modes() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cpu", "cuda"))


def _identifier(label: str) -> str:
    words = "".join(c if c.isalnum() else " " for c in label.removeprefix("self")).split()
    return "_".join(words[-3:])


def _device(devices: Sequence[torch.device]) -> torch.device:
    """Where the program runs. CPU tensors that eager accepts beside others are moved there."""
    others = list(dict.fromkeys(device for device in devices if device.type != "cpu"))
    if len(others) > 1:
        cause = f"the function uses tensors on both {others[0]} and {others[1]}"
        raise CaptureError(cause, "Compile the part on each device separately.")
    return others[0] if others else torch.device("cpu")


class _Outputs:
    def __init__(self, tracer: Tracer, result: Any) -> None:
        self.tracer = tracer
        self.values: list[Value] = []
        self.inputs = {
            tracer.alias(x.fake).storage: i for i, x in enumerate(tracer.inputs.values())
        }
        leaves, self.structure = pytree.tree_flatten(result, lists.has_runs)
        leaves = [*map(self.unwrapped, leaves)]
        tensors = {id(x): x for x in leaves if isinstance(x, Tensor)}
        self.sharers = Counter(tracer.alias(x).storage for x in tensors.values())
        self.bases: dict[Storage, int] = {}
        returned = {key: self.returned(x) for key, x in tensors.items()}
        self.leaves = [returned.get(id(x), x) for x in leaves]
        for leaf in self.leaves:
            if not isinstance(leaf, (Returned, Unwrapped, *PLAIN)):
                raise CaptureError(
                    f"the function returns a {type(leaf).__name__}, which cannot be rebuilt",
                    "Return tensors in tuples, lists or dicts, or register the class as a pytree.",
                )
        self.written = [i for storage, i in self.inputs.items() if storage.is_written]
        self.values += [storage.value for storage in self.inputs if storage.is_written]

    def unwrapped(self, leaf: Any) -> Any:
        if isinstance(leaf, Number):
            return Unwrapped([self.laid_out(leaf.tensor())], Tensor.item)
        if not lists.has_runs(leaf):
            return leaf
        run = lists.dense(leaf)
        return Unwrapped(
            [*map(self.laid_out, run.rows)], partial(lists.unpack, type(leaf), run.form)
        )

    def add(self, value: Value) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def returned(self, tensor: Tensor) -> Returned:
        alias = self.tracer.alias(tensor)
        storage, steps = alias.storage, {op.name for op in alias.chain}
        if not storage.is_input and any(tensor is leaf for leaf in self.tracer.new_leaves):
            cause = "the function returns a tensor that it made require grad"
            raise CaptureError(cause, "Return it detached, or make it outside and pass it in.")
        is_shared = storage.is_input or self.sharers[storage] > 1
        is_known = all(
            map(
                self.tracer.sizes.is_known,
                (*tensor.shape, *storage.strides, tensor.storage_offset()),
            )
        )
        if not is_shared or not is_known or steps & {"gather", "extern"}:
            return self.laid_out(tensor)
        if not storage.is_input and storage not in self.bases:
            self.bases[storage] = self.add(storage.value)
        offset = int(tensor.storage_offset())
        view = View(
            storage.strides, tensor.shape, tensor.stride(), offset, "stop_gradient" in steps
        )
        position = (self.inputs if storage.is_input else self.bases)[storage]
        return Returned(storage.is_input, position, view if steps else None, tensor.device)

    def laid_out(self, tensor: Tensor) -> Returned:
        """A result of its own, computed in the order that it has in memory when run eagerly."""
        value, order = self.tracer.alias(tensor).read(), range(tensor.ndim)
        is_known = all(map(self.tracer.sizes.is_known, (*tensor.shape, *tensor.stride())))
        if not is_known or tensor.is_contiguous() or 0 in tensor.stride():
            return Returned(False, self.add(value), None, tensor.device)
        by_stride = sorted(order, key=lambda axis: -tensor.stride()[axis])
        position = self.add(build.transpose(value, by_stride))
        return Returned(False, position, tuple(map(by_stride.index, order)), tensor.device)
