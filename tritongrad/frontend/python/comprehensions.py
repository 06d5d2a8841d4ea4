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
from tritongrad.frontend.python.calls import operators
from tritongrad.frontend.python.calls.callees import callee
from tritongrad.frontend.python.control.expressions import choose, read, truth
from tritongrad.frontend.python.control.statements import Flow
from tritongrad.frontend.python.values import lists
from tritongrad.frontend.python.values.iterables import SymbolicIterable
from tritongrad.frontend.python.values.tables import SHORT
from tritongrad.frontend.python.values.unrolling import AS_A_STATEMENT, Unrolling
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar, negate
from tritongrad.frontend.trace.tracer import active, current
from tritongrad.frontend.trace.unrolled_loops import Reason


class Clause(NamedTuple):
    """The clause `for item in items` of a comprehension.

    `follows` binds the target, and returns a list of one thing: the next clause, a filter, or the
    element.
    """

    items: Any
    follows: Callable[[Any], list[Any]]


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
    """Run a comprehension from `part` on. Pass each element to `take`, while `goes_on()` holds."""
    if type(part) not in (Clause, Filter):
        take(part)
        return
    (subject, follows), flow = part, Flow()

    def iteration(item: Any) -> None:
        flow.branch(goes_on(), lambda: _run(follows(item)[0], take, goes_on, is_list), None)
        # Skipping the remaining items, rather than breaking, keeps the trip count known to the
        # host.
        if goes_on() is False or (isinstance(subject, SymbolicIterable) and subject.length is None):
            flow.branch(goes_on(), None, lambda: flow.jump("broke"))

    if type(part) is Clause:
        flow.for_loop(subject, iteration, None, follows.__code__)
    elif is_list and isinstance(subject, SymbolicScalar) and subject.sites:
        subject.concretize()  # unrolled, the list has a length that Python knows
    else:
        flow.branch(subject, lambda: _run(follows(), take, goes_on, is_list), None)


def collect(clause: Clause) -> list[Any]:
    """A list comprehension."""
    found: list[Any] = []
    _run(clause, lambda element: found.append(element), is_list=True)
    return found


def _accumulate(operator: str, clause: Clause, start: Any) -> Any:
    """`sum` or `math.prod`. From Python 3.12 on, `sum` adds floats more exactly than `+` does. So
    for as long as the elements are Python's own numbers, `sum` itself adds them.
    """
    total, depth = start, active().staging.depth
    numbers: list[Any] = []  # from the first float on, with the total until then
    is_plain = operator == "add" and type(start) in (int, float)

    def take(element: Any) -> None:
        nonlocal total, is_plain
        if active().staging.depth == depth:  # the state of a compiled loop must be only `total`
            is_plain &= type(total) in (int, float) and type(element) in (bool, int, float)
            if is_plain and not (type(total) is type(element) is int):
                numbers.extend([element] if numbers else [total, element])
                total = sum(numbers)
                return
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
    """Whether some element's truth equals `wanted`. Later elements are not evaluated."""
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
    """Iterate over `items` in Python. `explain` lists the loop as unrolled if it calls torch."""
    iterator: Iterator[Any] = iter(operators.iterated(lists.whole(items)))
    if not current():
        return iterator
    reason = Reason(f"it is in {where}", AS_A_STATEMENT)
    if type(items) in (list, tuple) and len(items) <= SHORT:  # a statement would be unrolled too
        reason = Reason(f"it runs over Python's `{type(items).__name__}`", "")
    run = Unrolling(source.caller(), reason)

    def noting() -> Iterator[Any]:
        for item in iterator:
            if type(item) is lists.ListSegment:  # the body has appended it
                lists.refuse([item])
            run.note_iteration(item)
            yield item

    return noting()
