"""Puts a placeholder in the place of each Python number that has changed between calls.

    def f(x):                   first call:   `self.rate` is 0.1, under a guard on that value
        return x * self.rate    second call:  it is 0.2, so the program reads a `SymbolicScalar`

The hooks for arguments, attributes, items and variables read through `passed_on`. Any other read of
the same number, such as a library's, sees its real value and so specializes it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.state.host_values import MAY_VARY, HostValues
from tritongrad.frontend.state.paths import AccessPath, GuardTest
from tritongrad.frontend.state.snapshot import read, recording_snapshots
from tritongrad.frontend.trace.tracer import active, current

_MOST_APART = 8  # the numbers of a longer tuple vary together, as a table


def host_values() -> HostValues | None:
    """The host values of this capture, if a number that is read now may vary."""
    tracer = current()
    if not tracer or not tracer.host.history or tracer.decisions.has_constant_numbers:
        return None
    # A custom backward runs later than the guard, and would read the number then.
    late = tracer.backward_reads and tracer.backward_reads.snapshot
    return None if late in recording_snapshots() else tracer.host


def passed_on(value: Any, note: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Report a read, as `read(note, *args)` does, and return what the program gets for `value`."""
    is_assigned = type(value) is SymbolicScalar  # by the call, so the old value is not seen
    if not ((is_assigned or _may_hold_numbers(value)) and (host := host_values())):
        read(note, *args, **kwargs)
        return value
    with host.reads.tentatively() as paths:
        read(note, *args, **kwargs)
    if is_assigned:
        return value
    own = paths.pop() if paths and paths[-1].value is value else None
    if own in host.reads.hidden:  # the call has assigned a constant that equals the old value
        return value
    for path in (x for x in paths if x not in host.reads.hidden):
        host.reads.specialize(path)
    return at(own) if own else value


def at(path: AccessPath) -> Any:
    """What the program gets for the value of `path`, which has been read only tentatively."""
    host, placeholders = host_values(), active().scalars.placeholders
    if not host or path in host.reads.specialized or not _may_hold_numbers(path.value):
        active().host.reads.specialize(path)  # an earlier attempt may have let it vary
        return path.value
    if path not in placeholders:
        varying = _varying_parts(host, path, path.value, ())
        placeholders[path] = _placeholder(host, path, varying, ()) if varying else path.value
    return placeholders[path]


def _may_hold_numbers(value: Any) -> bool:
    is_named = issubclass(type(value), tuple) and hasattr(type(value), "_make")
    return type(value) in MAY_VARY or type(value) is tuple or is_named


def _varying_parts(
    host: HostValues, path: AccessPath, value: Any, part: tuple[int, ...]
) -> set[tuple[int, ...]]:
    """The positions of the numbers that vary in `value`, and of the tuples around them."""
    if type(value) in MAY_VARY:
        return {part} if host.varies(path, value, part) else set()
    if not _may_hold_numbers(value):
        return set()
    items = [((*part, i), x) for i, x in enumerate(tuple.__iter__(value))]
    if len(items) > _MOST_APART and all(type(x) in MAY_VARY for _, x in items):
        found = {at for at, _ in items} if host.varies(path, value, part) else set()
    else:
        found = {inner for at, x in items for inner in _varying_parts(host, path, x, at)}
    return found and found | {part}


def _placeholder(
    host: HostValues, path: AccessPath, varying: set[tuple[int, ...]], part: tuple[int, ...]
) -> Any:
    if part not in varying or path in host.reads.specialized or getattr(path.value, "__dict__", {}):
        return path.value
    if path.test is GuardTest.EQUAL:
        path.test = GuardTest.CLASS
    if type(path.value) in MAY_VARY:
        return SymbolicScalar.on_host(path)
    items = enumerate(host.reads.unpack(path))
    made = (_placeholder(host, item, varying, (*part, i)) for i, item in items)
    return tuple.__new__(type(path.value), made)
