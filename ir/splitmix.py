"""SplitMix64 (Steele, Lea and Flood, 2014): the `hash` op, from which all random numbers come."""

from __future__ import annotations

from torch import Tensor

# As signed integers: the generator's increment, and the (shift, multiplier) of each mixing round.
HASH_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
HASH_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


def hash_tensors(key: Tensor, counter: Tensor) -> Tensor:
    state = key + (counter + 1) * HASH_INCREMENT
    for shift, multiplier in HASH_ROUNDS:
        state = (state ^ ((state >> shift) & (2 ** (64 - shift) - 1))) * multiplier
    return state


def hash_integers(key: int, counter: int) -> int:
    """The same hash on Python's integers, which do not wrap around by themselves."""
    state = (key + (counter + 1) * HASH_INCREMENT) % 2**64
    for shift, multiplier in HASH_ROUNDS:
        state = (state ^ (state >> shift)) * multiplier % 2**64
    return state - 2**64 if state >= 2**63 else state
