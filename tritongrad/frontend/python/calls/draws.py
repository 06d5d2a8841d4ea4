"""Draws from Python's and NumPy's generators, which the host makes before each call.

    for t in range(n):                      scan %t in n {
        if random.random() < 0.5: ...           %coin = gather %draws[%t]
                                            }

Capture itself draws nothing. Each call of a generator's method gets a table, with one number for
each iteration of the loops around it. frontend/draw_order.py then finds the order to fill them in.

If the data decides which draws are made, the generator is read as a *stream*: all its draws come
from one table, at a cursor that the program advances.
"""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tritongrad import source
from tritongrad.compat.torch import torch_modes
from tritongrad.frontend.checks import emit
from tritongrad.frontend.python.calls import operators
from tritongrad.frontend.python.control.expressions import choose, truth
from tritongrad.frontend.python.objects import opaque_calls
from tritongrad.frontend.python.objects.attributes import called
from tritongrad.frontend.python.values import tables
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar, class_of
from tritongrad.frontend.state.host_values import NUMBERS
from tritongrad.frontend.state.paths import AccessPath
from tritongrad.frontend.state.snapshot import recording_snapshots
from tritongrad.frontend.state.value_kinds import is_value
from tritongrad.frontend.trace.draw_record import ConstantArray, Draw, DrawTable, capacity_for
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import build

# Private generators, which show the class and the shape of a draw, or the error that it raises.
_EXAMPLES: dict[type, Callable[[int], Any]] = {
    random.Random: random.Random,
    np.random.RandomState: np.random.RandomState,
    np.random.Generator: np.random.default_rng,
}
_GLOBALS = random.random.__self__, np.random.rand.__self__  # type: ignore[attr-defined]
_USE_THE_STATE = (
    *(random.seed, random.getstate, random.setstate),
    *(np.random.seed, np.random.get_state, np.random.set_state),
)
_UNIFORM = "random", "rand", "random_sample"
_METHODS = {
    *_UNIFORM,
    *("uniform", "triangular", "gauss", "normalvariate", "lognormvariate", "expovariate"),
    *("betavariate", "gammavariate", "randint", "randrange", "getrandbits", "choice"),
    *("randn", "standard_normal", "normal", "lognormal", "exponential", "integers", "binomial"),
    *("beta", "gamma", "poisson", "geometric", "laplace", "gumbel"),
}
# These shift and scale a standard draw, so their parameters need not be constants.
_SHIFTED = "uniform", "gauss", "normalvariate", "normal"


def override_of(function: Any) -> Callable[..., Any] | None:
    """What to call for `function`, if it draws from a generator that existed before the call."""
    tracer = active()
    if any(function is other for other in _USE_THE_STATE):
        tracer.draws.state_used_at = tracer.draws.state_used_at or source.caller()
    if type(function) not in _METHOD_CLASSES or function.__name__ not in _METHODS:
        return None
    generator, reads = getattr(function, "__self__", None), tracer.host.reads
    if type(generator) not in _EXAMPLES or not tracer.call.snapshot:
        return None
    if any(generator is x for x in _GLOBALS):
        reads.constant(generator, "the random generator")
    path = reads.path_of(generator)
    return functools.partial(_call, path, function.__name__) if path else None


_METHOD_CLASSES = {
    *map(type, (random.random, random.gauss, np.random.rand, np.random.default_rng(0).random))
}


def _call(generator: AccessPath, name: str, /, *args: Any, **kwargs: Any) -> Any:
    is_python = type(generator.value) is random.Random
    if name == "choice" and is_python and len(args) == 1 and not kwargs:
        index = _draw(generator, Draw(name, (range(called(len)(args[0])),), ()))
        return _picked(args[0], index)
    if name in _SHIFTED and len(args) == 2 and not kwargs and all(map(class_of, args)):
        a, b = args if is_python else map(called(float), args)
        if name == "uniform":
            return a + (b - a) * _call(generator, "random")
        if isinstance(a, SymbolicScalar) or isinstance(b, SymbolicScalar):
            return a + _call(generator, name, 0.0, 1.0) * b
    name = "random" if name in _UNIFORM and not args and not kwargs else name
    keywords = tuple((key, _constant(x)) for key, x in kwargs.items())
    return _draw(generator, Draw(name, tuple(map(_constant, args)), keywords))


def _constant(x: Any) -> Any:
    if type(x) is np.ndarray and x.dtype != object:
        opaque_calls.reads(x)
        return ConstantArray(x.tobytes(), x.dtype, x.shape)
    if type(x) in (list, tuple, torch.Size):
        opaque_calls.reads(x)
        return tuple(map(_constant, x))
    if isinstance(x, SymbolicScalar | torch.SymInt):
        return x.constant() if isinstance(x, SymbolicScalar) else int(x)
    if not is_value(x) and not isinstance(x, type):
        emit.refuse(f"this draws from a {type(x).__name__}", "Draw an index, and use that.", ())
    return x


def _picked(items: Sequence[Any], index: Any, first: int = 0) -> Any:
    """`items[index]`. Among a few things that are no numbers, a branch picks."""
    if type(items) not in (list, tuple, str) or tables.is_table(items) or len(items) > tables.SHORT:
        return operators.items(items)[index]
    item = functools.partial(operators.items(items).__getitem__, first)
    if first == len(items) - 1:
        return item()
    return choose(truth(index == first), item, lambda: _picked(items, index, first + 1))


def _draw(generator: AccessPath, draw: Draw) -> Any:
    """Emit the look-up of this draw, and return its placeholder."""
    tracer, location = active(), source.caller()
    example = draw.from_(_EXAMPLES[type(generator.value)](0))()
    cls = example.dtype.type if type(example) is np.ndarray else type(example)
    if cls not in NUMBERS or not _fits(draw, example):
        emit.refuse("this draw is no number of up to 64 bits", "Draw outside the function.", ())
    if tracer.backward_reads and tracer.backward_reads.snapshot in recording_snapshots():
        emit.refuse("a custom backward draws from Python or NumPy", "Use torch.rand.", ())
    indices = tracer.scope.indices[::-1]  # the outermost first
    lengths: list[Any] = [tracer.staging.trip_counts.get(index) for index in indices]
    if not all(isinstance(n, int | torch.SymInt) for n in lengths):
        cause = "this loop draws from Python or NumPy, but has no bound on its iterations"
        emit.refuse(cause, "Use `for` over a range, with a `break`, or draw with torch.rand.", ())
    with tracer.at_user_line():
        if generator in tracer.decisions.streams:
            table = _stream(generator, draw, example)
            assert table.cursor is not None
            position = SymbolicScalar.of(cursor := tracer.fake(table.cursor))
            cursor.add_(1)
        else:
            numbers = _filled(example, capacity_for(math.prod(lengths)))
            table = DrawTable(generator, draw, *numbers, location, indices)
            tracer.draws.tables.append(table)
            position = SymbolicScalar.lift(0)
            for index, length in zip(indices, lengths, strict=True):
                scaled = position.value * SymbolicScalar.lift(length).value
                position = SymbolicScalar(scaled + index)
        fake = tracer.fake(table.numbers)
        table.uses.add(build.identity(tracer.inputs[id(table.numbers)].param))
        return tables.item_or_row(fake[position], cls, frozenset())


def _fits(draw: Draw, example: Any) -> bool:
    if draw.method == "getrandbits":
        return bool(draw.args and draw.args[0] < 64)
    return type(example) is not int or all(abs(x) < 2**63 for x in draw.args if type(x) is int)


def _stream(generator: AccessPath, draw: Draw, example: Any) -> DrawTable:
    tracer = active()
    table = next((x for x in tracer.draws.tables if x.generator is generator), None)
    if table is None:
        numbers, cursor = _filled(example, tracer.decisions.streams[generator]), _filled(0)[1]
        table = DrawTable(generator, draw, *numbers, source.caller(), [], cursor)
        tracer.draws.tables.append(table)
    if table.draw != draw:
        emit.refuse(
            f"the data decides how often the generator is drawn from, and this `{draw.method}` "
            f"differs from the draw at {table.location}",
            "Use only `random` and `uniform`, or draw before the branch, or use torch.rand.",
            (),
        )
    return table


def _filled(example: Any, *length: int) -> tuple[Any, torch.Tensor]:
    """An array of that many copies of `example`, and the same as a real tensor."""
    array = np.full((*length, *np.shape(example)), example)
    with torch_modes.without_modes(), torch_modes.without_overrides():
        return array, torch.from_numpy(array)
