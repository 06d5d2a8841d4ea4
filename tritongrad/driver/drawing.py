"""Makes a call's draws from Python's and NumPy's generators, in the order that eager code would.

A stream is filled with as many numbers as the call could use. Afterwards its generator is put back,
and advanced by those that were used, for which the host waits.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tritongrad.frontend.capture import Captured
from tritongrad.frontend.draw_order import Step


def with_draws(
    captured: Captured, fetched: Sequence[Any], count: int, run: Callable[[list[Any]], Any]
) -> Any:
    """Return `run(fetched)`, with fresh draws among the first `count`, which are the inputs.

    If it raises, no draw is consumed, so the call can be made again eagerly.
    """
    assert captured.draws
    given, (tables, steps) = list(fetched), captured.draws
    sizes: Any = captured.measure(given[:count]) if captured.measure else ()
    generators = [given[count + table.generator] for table in tables]
    rewinds = {x: _rewinder(x) for x in set(generators)}
    draws = [table.draw.from_(x) for table, x in zip(tables, generators, strict=True)]
    try:
        drawn: list[list[Any]] = [[] for _ in tables]
        for i in _flattened(steps, sizes):
            drawn[i].append(draws[i]())
        for table, numbers in zip(tables, drawn, strict=True):
            array = table.examples.copy()
            if numbers:
                array[: len(numbers)] = numbers
            given[table.position] = torch.from_numpy(array)
            if table.cursor is not None:
                given[table.cursor] = torch.from_numpy(np.zeros((), np.int64))
        result = run(given)
    except BaseException:
        for rewind in rewinds.values():
            rewind()
        raise
    for table, generator, draw in zip(tables, generators, draws, strict=True):
        if table.cursor is not None:
            rewinds[generator]()
            for _ in range(given[table.cursor]):
                draw()
    return result


def _flattened(steps: Sequence[Step], sizes: Sequence[int]) -> list[int]:
    found = []
    for step in steps:
        if isinstance(step, int):
            found.append(step)
        else:
            n = step.trip_count
            found += _flattened(step.steps, sizes) * (n if type(n) is int else sizes[n.position])
    return found


def _rewinder(generator: Any) -> Callable[[], Any]:
    """A function that puts `generator` back in its present state."""
    if isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return functools.partial(generator.set_state, generator.get_state(legacy=False))
    bits = generator.bit_generator
    return functools.partial(setattr, bits, "state", bits.state)
