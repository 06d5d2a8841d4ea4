"""Peels the iterations in which a window is still filling up.

recent = deque(maxlen=3)        three iterations run before the loop, and from then on `recent`
for x in xs:                    always has three items, which are three carries
    recent.append(f(recent, x))
"""

from __future__ import annotations

from dataclasses import replace

from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.tracer import active

SHORT = 4  # so few iterations are worth peeling even where a buffer would do
_MOST_ITERATIONS = 16


def peel(site: LoopSite, iterations: int | None = None, most: int = _MOST_ITERATIONS) -> None:
    """Capture again with this many more `iterations` peeled from the loop at `site`.

    If their number is not known, twice as many as before are peeled. This returns only if there
    would be more than `most`.
    """
    tracer = active()
    if site in tracer.decisions.unrolled:
        return
    done = tracer.decisions.peeled_iterations(site)
    if (total := done + (iterations or done or 1)) <= most:
        peeled = {**tracer.decisions.peeled, site: (total, "a list is still filling up")}
        tracer.reconsider(replace(tracer.decisions, peeled=peeled))
