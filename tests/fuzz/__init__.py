"""Differential fuzzing: random programs, compiled and compared with eager PyTorch."""

from fuzz import programs, refusable


def write_module(random):
    """`random` is Python's generator, or Hypothesis's stand-in for it."""
    return random.choice([programs] * 4 + [*refusable.KINDS]).write_module(random)
