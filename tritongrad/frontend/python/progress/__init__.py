"""Progress bars: objects that wrap an iterable, and hand its items through unchanged.

    for t in Bar(range(n)):             for t in range(n):       and the host makes the real `Bar`,
        h = step(h)                         h = step(h)          and advances it `n` times

A bar reads clocks and writes to a terminal, so it cannot be captured. But the loop does not depend
on it. `recognition.py` finds that out from its source, and `bars.py` stands in for it.
"""
