"""Finds the lists and tensors that a staged loop makes longer, from the changes of each trace."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.errors import CaptureError
from tritongrad.frontend.checks import emit
from tritongrad.frontend.python.control.growth import of_tensors
from tritongrad.frontend.python.control.growth.of_lists import Growth, Part, Place
from tritongrad.frontend.python.control.growth.of_tensors import TensorGrowth
from tritongrad.frontend.python.control.inner_loop_state import LvalueFinder
from tritongrad.frontend.python.control.lvalues import Changes, Lvalue
from tritongrad.frontend.python.histories import past, warm_up
from tritongrad.frontend.python.histories.past import NeedsLayout, OwningLoop
from tritongrad.frontend.python.values import copies
from tritongrad.frontend.state.watches import WatchedObject
from tritongrad.frontend.trace.aliasing import Scope
from tritongrad.frontend.trace.tracer import active


class Growths:
    """All that one loop adds to."""

    def __init__(self, loop: OwningLoop) -> None:
        self.loop = loop
        self.by_place: dict[Place, Growth] = {}
        self._replaced: set[Lvalue] = set()  # names whose values are not simply made longer
        self.is_guess = False  # whether a trace has yet to show that a tensor grows

    def __iter__(self) -> Iterator[Growth]:
        return iter(self.by_place.values())

    def recall(self, finder: LvalueFinder, layouts: dict[Any, Any]) -> None:
        """Start with the `layouts` that an earlier visit to this loop has found."""
        for old, layout in layouts.items():
            name = _name(old)
            place = finder.lvalue(name) if isinstance(name, Lvalue) else finder.watched(name)
            if isinstance(old, Part) and isinstance(place, Lvalue):
                first = of_tensors.leaf_at(part := Part(place, old.position), place.before)
                if isinstance(first, Tensor) and first.ndim > layout.axis:
                    self.by_place[part] = TensorGrowth(part, self.loop, layout)
            elif place and (isinstance(place, WatchedObject) or _is_list(place)):
                self.by_place[place] = Growth(place, self.loop)
                self.by_place[place].layout = layout

    def adapt_to(self, need: NeedsLayout | CaptureError) -> bool:
        """Change a layout to avoid what has ended a trace, and return whether that was possible."""
        if isinstance(need, CaptureError):
            return self.recover()
        found = [x for x in self if x.marker and x.marker.past is need.past]
        for growth in found:
            growth.layout = need.layout
        return bool(found)

    def recover(self) -> bool:
        """A trace was refused. Returns whether a tensor's layout has changed to avoid that.

        Its length is a number, which cannot be the size of another tensor unless it is kept whole.
        """
        for growth in self:
            earlier, layout = growth.marker and growth.marker.past, growth.layout
            if earlier and layout and earlier.is_measured and not layout.is_whole:
                rows = past.capacity(layout, earlier.prefix, self.loop.trip_count)
                if rows is not None and not layout.is_mixed:
                    growth.layout = replace(layout, is_whole=True, is_counted=not layout.stride)
                    return True
        if self.is_guess:  # it may be a window, which soon stops growing
            warm_up.peel(self.loop.site, most=warm_up.SHORT)
        return False

    def learn(self, changes: Changes, scope: Scope) -> bool:
        """Find what a trace has made longer, and return whether any of that is news.

        The names that are found to hold such a value are removed from `changes`.
        """
        known, self.is_guess = {*self.by_place}, False
        names = [x for x in changes.assigned if x not in self._replaced and x not in self.names()]
        places = [*self.by_place, *changes.appended, *changes.prepended, *filter(_is_list, names)]
        news = False
        for place in dict.fromkeys(places):
            growth = self.by_place.get(place) or Growth(place, self.loop)
            entries = growth.contents(changes)
            at_front = None if entries is None else growth.side_of(entries)
            if at_front is not None and (growth.added or growth.marker):
                self.by_place[place] = growth
                news |= growth.learn(at_front, scope.parent)
                self.note_added(growth, scope)
            elif isinstance(place, WatchedObject):
                cause = f"this loop adds to both ends of `{place.label}`"
                emit.refuse(cause, "Use a list for each end.", self.loop.sites)
            elif growth.marker:
                self._replaced.add(_name(place))
        self._replaced |= {x for x in self.names() if not self.covers(x, changes)}
        for lvalue in (x for x in names if x not in self.names()):
            for part, layout in of_tensors.guesses(lvalue, changes).items():
                self.by_place[part], self.is_guess = TensorGrowth(part, self.loop, layout), True
        self.by_place = {k: v for k, v in self.by_place.items() if _name(k) not in self._replaced}
        self._replaced |= {*names} - self.names()
        for lvalue in self.names():
            changes.assigned.pop(lvalue, None)
        return news or known != self.by_place.keys()

    def names(self) -> set[Lvalue]:
        return {x for x in map(_name, self.by_place) if isinstance(x, Lvalue)}

    def covers(self, lvalue: Lvalue, changes: Changes) -> bool:
        """Whether all that a trace has changed in `lvalue` is known to grow."""
        if lvalue in self.by_place:
            return True
        value = changes.assigned.get(lvalue, lvalue.before)
        parts = {Part(lvalue, i): x for i, x in enumerate(pytree.tree_leaves(lvalue.before))}
        others = parts.keys() - self.by_place.keys()
        return all(of_tensors.leaf_at(part, value) is parts[part] for part in others)

    def note_added(self, growth: Growth, scope: Scope) -> None:
        items = pytree.tree_leaves(tuple(growth.added), copies.is_mutable)
        copies.watch(filter(copies.is_mutable, items), self.loop.sites)  # a carry may be one
        name, expected = _name(growth.place), active().staging.expected_to_grow
        owner = name.before if isinstance(name, Lvalue) else name.owner
        for key, (items, reader) in list(expected.items()):
            if items is owner and scope.index in reader.indices:
                del expected[key]


def _name(place: Place) -> Any:
    return place.lvalue if isinstance(place, Part) else place


def _is_list(lvalue: Lvalue) -> bool:
    return type(lvalue.before) in (list, tuple)
