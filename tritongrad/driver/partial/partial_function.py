"""The calls of one compiled function that run in Python, with their loops compiled."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from tritongrad import source
from tritongrad.driver import observers
from tritongrad.driver.partial import rehearsal, sites
from tritongrad.driver.partial.following import CallGraph, Follower
from tritongrad.driver.partial.rehearsal import Visit
from tritongrad.driver.partial.sites import Obstacle, Site
from tritongrad.frontend.breaks.outlining import Exit, Outline, Variables, caller_named
from tritongrad.frontend.state.contents import EMPTY
from tritongrad.frontend.trace import tracer
from tritongrad.ir import Location

Fn = Callable[..., Any]

_EXPLORES_EVERY = (
    64  # calls, once there have been that many. Until then it is at each power of two.
)
_MOST_LISTED = 6


class PartialFunction:
    def __init__(self, compile: sites.Compile, probes: bool = False) -> None:
        self.compile = compile
        self.sites: dict[Hashable, Site] = {}
        self.graph = CallGraph(probes)
        self._explorer = Hooks(self, None)
        self._follower = Hooks(self, self._explorer)
        self.warnings: deque[tuple[type[Warning], str]] = deque(maxlen=64)  # to give after the call
        self.rehearsing: set[Site] = set()
        self._calls = 0
        self._obstacles: set[Obstacle | None] = set()

    def callee(self, fn: Fn, obstacle: Obstacle | None) -> Fn:
        """What to call in the place of `fn`, for one call that `obstacle` keeps in Python."""
        if obstacle not in self._obstacles:  # so the call may take a new path
            self._obstacles.add(obstacle)
            self._calls = 0
            self.graph.note_refusal(obstacle and obstacle.location)
        calls = self._calls = self._calls + 1
        if calls & (calls - 1) and calls % _EXPLORES_EVERY:
            return self._follower.callee(fn)  # type: ignore[no-any-return]
        for site in [*self.sites.values()]:
            site.wake()
        return self._explorer.callee(fn)  # type: ignore[no-any-return]

    def end_call(self, has_succeeded: bool) -> None:
        while self.rehearsing:
            self.rehearsing.pop().end_rehearsals(has_succeeded)

    def add_site(self, key: Hashable, fn: Fn, location: Location | None) -> Site:
        return self.sites.setdefault(key, Site(self.compile(fn), location, self.warnings.append))

    @property
    def has_graphs(self) -> bool:
        return any(site.has_graphs for site in [*self.sites.values()])

    def summary(self) -> str:
        """The end of the warning: what has been compiled in spite of the refusal."""
        return "\n".join(self._summary())

    def _summary(self) -> Iterator[str]:
        every = [*self.sites.values()]
        if compiled := [*dict.fromkeys(x.location for x in every if x.has_graphs)]:
            yield "tritongrad runs this call in Python, but has compiled these loops:"
            yield from (
                f"    {source.citation(x) if x else '(no source)'}" for x in compiled[:_MOST_LISTED]
            )
            yield from [f"    and {len(compiled) - _MOST_LISTED} more"][
                : len(compiled) > _MOST_LISTED
            ]
        else:
            yield "tritongrad runs this call eagerly."
        for site in (x for x in every if x.location not in compiled):
            if site.location and site.obstacle and site.obstacle.is_a_loss:
                yield f"The loop at {site.location} is not compiled. `explain` lists every break."
                break


class Hooks(Follower):
    """What the code from frontend/breaks/break_syntax.py calls."""

    def __init__(self, owner: PartialFunction, explorer: Hooks | None) -> None:
        super().__init__(owner.graph, explorer)
        self.owner = owner

    def loop(self, outline: Outline, closure: Fn) -> Exit | Visit | None:
        """Run a loop compiled, and assign its variables. If it is false, Python must run it."""
        if outline.follows and not outline.follows.is_header_refused:
            return None
        if not (site := self.owner.sites.get(outline)):
            site = self.owner.add_site(
                outline, caller_named(outline.code.co_name), outline.location
            )
        if site.is_resting or _needs_python():
            return None
        variables = Variables(closure)
        if kind := sites.python_iterable(outline, variables):
            site.miss(Obstacle(None, f"it runs over Python's `{kind.__name__}`", is_refusal=False))
            return None
        arguments = outline.arguments(variables)
        function = outline.function(
            variables, [*arguments], site.pass_sizes(arguments, outline.bounds)
        )
        returned = self.run(site, [function], arguments, (outline, variables))
        if type(returned) is Visit:
            self.owner.rehearsing.add(site)
            return returned if outline.is_statement else returned.run()
        return None if returned is EMPTY else outline.assign_results(variables, returned)

    def whole_call(self, function: Fn, otherwise: Fn, /, *args: Any, **kwargs: Any) -> Any:
        key = function, (location := source.caller())
        site = self.owner.sites.get(key) or self.owner.add_site(key, function, location)
        result = EMPTY if site.is_resting or _needs_python() else self.run(site, args, kwargs)
        return otherwise(*args, **kwargs) if result is EMPTY else result

    def run(self, site: Site, args: Any, kwargs: Any, loop: Any = None) -> Any:
        graph = self.owner.graph
        result = site.run(args, kwargs, graph.asks_for_gradients, loop)
        if (site.has_graphs or type(result) is Visit) and not self._explorer:
            graph.note_loop()
        return result


def _needs_python() -> bool:
    """The call itself may have started a tracer or a mode, or left a generator for a capture."""
    return bool(tracer.current()) or observers.needs_original() or rehearsal.is_running()
