"""Comprehensions and generator expressions, as the loops and branches that they abbreviate.

    sum(f(x) for x in xs if p(x))       total = 0
                                        for x in xs:
                                            if p(x):
                                                total = total + f(x)

A generator is lazy, so it is staged only where it goes straight to a function that uses it up. Any
other is run by Python, and `explain` lists it as unrolled.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tritongrad import source
from tritongrad.frontend.staging import lists, operators
from tritongrad.frontend.staging.calls import callee
from tritongrad.frontend.staging.expressions import choose, read, truth
from tritongrad.frontend.staging.numbers import Number, negate
from tritongrad.frontend.staging.statements import Flow
from tritongrad.frontend.staging.steps import Steps
from tritongrad.frontend.tracer import active, current


class Clause(NamedTuple):
    """`for item in items`. What follows it is another clause, a filter, or the element."""

    items: Any
    follows: Callable[[Any], list[Any]]  # binds the target, and gives a list of that one thing


class Filter(NamedTuple):
    """`if test`."""

    test: Any
    follows: Callable[[], Any]


def _run(
    part: Any,
    take: Callable[[Any], Any],
    goes_on: Callable[[], Any] = lambda: True,
    is_list: bool = False,
) -> None:
    """Give each element to `take`, for as long as it `goes_on`."""
    if type(part) not in (Clause, Filter):
        take(part)
        return
    (subject, follows), flow = part, Flow()

    def trip(item: Any) -> None:
        flow.branch(goes_on(), lambda: _run(follows(item)[0], take, goes_on, is_list), None)
        # A loop that only skips its last items keeps a length that the host knows.
        if goes_on() is False or (isinstance(subject, Steps) and subject.length is None):
            flow.branch(goes_on(), None, lambda: flow.jump("broke"))

    if type(part) is Clause:
        flow.for_loop(subject, trip, None, follows.__code__)
    elif is_list and isinstance(subject, Number) and subject.sites:
        subject.needed()  # unrolled, the list has a length that Python knows
    else:
        flow.branch(subject, lambda: _run(follows(), take, goes_on, is_list), None)


def collect(clause: Clause) -> list[Any]:
    """A list comprehension."""
    found: list[Any] = []
    _run(clause, lambda element: found.append(element), is_list=True)
    return found


def _accumulate(operator: str, clause: Clause, start: Any) -> Any:
    total = start

    def take(element: Any) -> None:
        nonlocal total
        total = operators.binary(operator, read(total, "total"), element)

    _run(clause, take)
    return read(total, "total")


def _extreme(function: Any, beats: str, clause: Clause) -> Any:
    best: tuple[Any, ...] = ()

    def take(element: Any) -> None:
        nonlocal best
        old, new = read(best, "best"), (element,)
        is_better = not old or truth(operators.binary(beats, element, old[0]))
        best = choose(is_better, lambda: new, lambda: old)

    _run(clause, take, is_list=True)
    return (read(best, "best") or function(()))[0]


def _is_found(wanted: bool, clause: Clause) -> Any:
    """Whether the truth of some element is `wanted`. Those after it are not evaluated."""
    is_found: Any = False

    def take(element: Any) -> None:
        nonlocal is_found
        is_found = truth(element) if wanted else negate(truth(element))

    _run(clause, take, lambda: negate(is_found))
    return is_found


def _staged(function: Any, clause: Clause, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`function(generator, *args, **kwargs)`, or NotImplemented if that call is not known."""
    starts = [*args, *kwargs.values()]
    if function is sum and kwargs.keys() <= {"start"} and len(starts) <= 1:
        start = starts[0] if starts else 0
        sum((), start)  # it refuses to add strings
        return _accumulate("add", clause, start)
    if starts:
        return NotImplemented
    if function is math.prod:
        return _accumulate("mul", clause, 1)
    if function is list or function is tuple:
        return function(collect(clause))
    if function is min or function is max:
        return _extreme(function, "lt" if function is min else "gt", clause)
    if function is any or function is all:
        return _is_found(True, clause) if function is any else negate(_is_found(False, clause))
    if type(owner := getattr(function, "__self__", None)) is list and function == owner.extend:
        return _run(clause, lambda element: callee(owner.append)(element), is_list=True)
    return NotImplemented


def consume(function: Any, clause: Clause, /, *args: Any, **kwargs: Any) -> Any:
    """A call whose first argument is a generator expression."""
    if current() and (result := _staged(function, clause, args, kwargs)) is not NotImplemented:
        return result
    return callee(function)(_generate(clause), *args, **kwargs)


def _generate(part: Any) -> Iterator[Any]:
    if type(part) is Clause:
        for item in unrolled(part.items, "a generator"):
            yield from _generate(part.follows(item)[0])
    elif type(part) is not Filter:
        yield part
    elif part.test:
        yield from _generate(part.follows())


def unrolled(items: Any, where: str) -> Iterator[Any]:
    """The items of a loop that Python itself runs. `explain` lists it if its trips call torch."""
    iterator: Iterator[Any] = iter(operators.iterated(lists.whole(items)))
    if not current():
        return iterator
    staging, location = active().staging, source.caller()

    def noting(calls: int) -> Iterator[Any]:
        for trips, item in enumerate(iterator):
            if type(item) is lists.Run:  # the body has appended it
                lists.refuse([item])
            if trips == 1 and location and staging.torch_calls > calls:
                staging.unrolled.setdefault(location, f"it is in {where}")
            yield item

    return noting(staging.torch_calls)
