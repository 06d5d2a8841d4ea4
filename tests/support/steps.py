"""A loop body whose forward evaluations can be counted on the reference target."""

import contextlib

from torch.profiler import ProfilerActivity, profile


def counted_sine(h):
    """Its derivative is a cosine, so each sine that runs is one step of the loop."""
    return h.sin()


@contextlib.contextmanager
def counting_steps():
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        yield lambda: sum(event.name == "aten::sin" for event in profiler.events())
