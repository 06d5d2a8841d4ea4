"""Differential fuzzing: random programs, compiled and compared with eager PyTorch."""

from fuzz import aliasing, programs


def write_module(random):
    """`random` is Python's generator, or Hypothesis's stand-in for it."""
    return random.choice([programs] * 3 + [aliasing]).write_module(random)
